"""For --plugin: the real Python of flash-attn 2 and 3 and of varlen_attn, over stand-in kernels."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from folders import folder_of, use
from stand_in import StandIn, unread

from tritonbench_attn_operators.backends import flash_v2, flash_v3, torch_varlen


class Flash2:
    """The functions of flash_attn_2_cuda."""

    @staticmethod
    def fwd(q, k, v, out, slopes, dropout, scale, causal, left, right, softcap, *_):
        kernel = StandIn(scale, causal, left, right, softcap, dropout, slopes)
        return kernel.forward(q, k, v), unread(1), unread(1), unread(1)

    @staticmethod
    def bwd(dout, q, k, v, out, lse, dq, dk, dv, slopes, dropout, *rest):
        StandIn(*rest[:5], dropout, slopes).write_gradients(dout, (q, k, v), (dq, dk, dv))
        return dq, dk, dv, unread(1)

    @staticmethod
    def varlen_fwd(q, k, v, out, cu_q, cu_k, counts, leftpad, pages, slopes, *rest):
        max_q, max_k, dropout, scale, _, *masks = rest
        lengths = cu_q, cu_k, counts, pages
        kernel = StandIn(scale, *masks[:4], dropout, slopes, *lengths, longest=(max_q, max_k))
        return kernel.forward(q, k, v), unread(1), unread(1), unread(1)

    @staticmethod
    def varlen_bwd(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, slopes, *rest):
        _, _, dropout, scale, _, *masks = rest
        kernel = StandIn(scale, *masks[:4], dropout, slopes, cu_q, cu_k)
        kernel.write_gradients(dout, (q, k, v), (dq, dk, dv))
        return dq, dk, dv, unread(1)

    @staticmethod
    def fwd_kvcache(q, k, v, new_k, new_v, counts, cos, sin, index, leftpad, pages, slopes, *rest):
        kernel = StandIn(*rest[1:6], slopes=slopes, key_counts=counts, pages=pages)
        return kernel.forward(q, k, v).detach(), unread(1)


class Flash3:
    """The operators of flash_attn_3._C."""

    @staticmethod
    def get_scheduler_metadata(*arguments):
        """It stands for a schedule by the arguments that the real one depends on."""
        *sizes, dtype, used_k, cu_q = arguments[:10]
        page_size, _, *masks = arguments[14:21]
        schedule = torch.zeros(1, dtype=torch.int32, device="cuda")
        schedule.made_for = (*sizes, dtype, _values(used_k), _values(cu_q), page_size, *masks)
        return schedule

    @staticmethod
    def fwd(q, k, v, new_k, new_v, qv, out, cu_q, cu_k, cu_new, used_q, used_k, *rest):
        longest, pages, descales = rest[:2], rest[2], rest[8:11]
        scale, causal, left, right, chunk_size, softcap = rest[11:17]
        lengths = cu_q, cu_k, used_k, pages
        kernel = StandIn(scale, causal, left, right, softcap, 0, None, *lengths, descales, longest)
        kernel.chunk_size = chunk_size
        assert cu_q is None or longest[0] is not None
        if used_k is not None:  # without a schedule, it would launch a kernel to make one
            page_size = None if pages is None else k.shape[1]
            capacity = k.shape[1] if pages is None else pages.shape[1] * page_size
            queries = q.shape[1] if cu_q is None else longest[0]
            sizes = len(used_k), queries, capacity, q.shape[-2], k.shape[-2], q.shape[-1]
            tensors = v.shape[-1], q.dtype, _values(used_k), _values(cu_q), page_size
            masks = causal, left, right, chunk_size, softcap > 0
            assert rest[18].made_for == (*sizes, *tensors, *masks)
        assert q.dtype == k.dtype == v.dtype and q.shape[-1] <= 256
        if qv is not None:  # the logits are q @ k + qv @ v
            assert q.shape[-1] <= 64 and qv.shape[-1] == v.shape[-1] >= 256
            q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
        return kernel.forward(q, k, v).detach(), unread(1)

    @staticmethod
    def bwd(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, *rest):
        kernel = StandIn(*rest[:5], query_starts=cu_q, key_starts=cu_k)
        kernel.write_gradients(dout, (q, k, v), (dq, dk, dv))
        return dq, dk, dv, unread(1)


def _values(tensor):
    return None if tensor is None else tensor.tolist()


def _torch_kernel(cu_q, cu_k, max_q, max_k, dropout, causal, options):
    window = options["window_size_left"], options["window_size_right"]
    lengths = {"query_starts": cu_q, "key_starts": cu_k, "longest": (max_q, max_k)}
    return StandIn(options.get("scale"), causal, *window, dropout=dropout, **lengths)


def _torch_forward(q, k, v, *rest, **options):
    out = _torch_kernel(*rest[:6], options).forward(q, k, v)
    return out, unread(1), unread(1), unread(1), unread(1)


def _torch_backward(grad_out, q, k, v, out, lse, *rest, **options):
    return tuple(_torch_kernel(*rest[:6], options).gradients(grad_out, q, k, v))


use("flash_v2")
sys.modules["flash_attn_2_cuda"] = Flash2

sys.path.append(str(folder_of("flash_v2") / "hopper"))
sys.modules["flash_attn_3"] = SimpleNamespace(_C=None)
sys.modules["flash_attn_3._C"] = ModuleType("flash_attn_3._C")
flash_v3.LIBRARY.load().flash_attn_3_cuda = Flash3

aten = torch.library.Library("aten", "IMPL")
aten.impl("_flash_attention_forward", _torch_forward, "CUDA", allow_override=True)
aten.impl("_flash_attention_backward", _torch_backward, "CUDA", allow_override=True)

for adapter in (flash_v2, flash_v3, torch_varlen):
    adapter.LIBRARY.is_machine_code = False
