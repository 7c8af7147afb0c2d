"""For --plugin: the real Python of xformers' CUTLASS kernel over a stand-in."""

from stand_in import StandIn, unread

from tritonbench_attn_operators.backends import xformers

CAUSAL_FROM_BOTTOM_RIGHT = 2


def _kernel(cu_seqlens_q, cu_seqlens_k, custom_mask_type, window_size, scale, dropout_p, **_):
    assert custom_mask_type in (0, CAUSAL_FROM_BOTTOM_RIGHT)
    left = -1 if window_size is None else window_size - 1
    starts = {"query_starts": cu_seqlens_q, "key_starts": cu_seqlens_k}
    return StandIn(scale, bool(custom_mask_type), left, dropout=dropout_p, **starts)


def _forward(query, key, value, bias, **options):
    kernel = _kernel(**options)
    is_packed = kernel.query_starts is not None
    out = kernel.forward(*(x[0] if is_packed else x for x in (query, key, value)), bias)
    batch = len(kernel.query_starts) - 1 if is_packed else len(query)
    lse = unread(batch, query.shape[2], options["max_seqlen_q"] if is_packed else query.shape[1])
    return out[None] if is_packed else out, lse, None, None, None, None


def _backward(grad_out, *qkv, bias, **options):
    kernel = _kernel(**options)
    if kernel.query_starts is not None:
        return *(g[None] for g in kernel.gradients(grad_out[0], *(x[0] for x in qkv))), None
    if bias is None:
        return *kernel.gradients(grad_out, *qkv), None
    return kernel.gradients(grad_out, *qkv, bias)


xformers.CUTLASS.is_machine_code = False
cutlass = xformers.CUTLASS.load().fmha.cutlass
cutlass.FwOp.OPERATOR, cutlass.BwOp.OPERATOR = _forward, _backward
