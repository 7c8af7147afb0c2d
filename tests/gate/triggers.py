"""Random calls, and conditions on their raw parameters. Nothing here knows the gate's factors."""

from types import SimpleNamespace

import torch

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common import memory_layouts
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.trials.flex_functions import source

# Each number of a call, and the ways in which a condition may test it. `c` is what `facts` gives.
NUMBERS = {
    "c.dim": ("exact", "exact", "range", "remainder"),
    "c.dim_v": ("exact", "range"),
    "c.group": ("exact", "exact", "range", "remainder"),
    "c.kv_heads": ("exact", "range"),
    "c.page": ("exact", "exact", "range"),
    "c.batch": ("exact", "range"),
    "c.queries": ("exact", "range", "remainder"),
    "c.keys": ("range", "remainder"),
    "c.left": ("range", "remainder"),
    "c.queries * c.group": ("range", "remainder"),
    "c.batch * c.heads": ("range", "remainder"),
    "c.queries * c.keys": ("range",),
}
# Conditions that need no number. A trigger takes at most one of each line.
SWITCHES = [
    ["c.is_fp16", "c.is_bf16", "c.is_fp8"],
    ["c.causal", "not c.causal"],
    ["not c.has_window", "c.left >= 0 > c.right", "c.left < 0 <= c.right", "c.right > 0"],
    ["c.has_cache", "c.has_packed_keys", "c.has_packed_queries"],
    ["c.queries == c.keys", "c.queries > c.keys", "c.queries < c.keys"],
    ["c.dim != c.dim_v"],
    ["c.has_gradients", "not c.has_gradients"],
    ["not c.is_q_contiguous", "not c.is_k_contiguous"],
    ["c.has_bias", "c.has_narrow_bias"],
    *(
        [f"c.has_{name}"]
        for name in ("mask", "lse", "dropout", "scale", "softcap", "alibi", "sinks")
    ),
]
_ROUND_NUMBERS = sorted({factor * 2**n for factor in (1, 3) for n in range(24)})
_MOST_PAIRS = 6e6


def facts(call):
    """Describes a call of `Complete` in plain numbers and switches."""
    queries, keys = map(max, zip(*call.lengths, strict=True))
    left, right = call.window or (-1, -1)
    q, k, bias = call.q, call.k, call.bias
    return SimpleNamespace(
        dim=q.shape[3],
        dim_v=call.v.shape[3],
        heads=q.shape[1],
        kv_heads=k.shape[1],
        group=q.shape[1] // k.shape[1],
        page=0 if call.page_table is None else k.shape[2],
        batch=len(call.lengths),
        queries=queries,
        keys=keys,
        left=left,
        right=right,
        is_fp16=q.dtype == torch.float16,
        is_bf16=q.dtype == torch.bfloat16,
        is_fp8=call.q_descale is not None,
        causal=call.causal,
        has_window=call.window is not None,
        has_cache=call.kv_lens is not None,
        has_packed_keys=call.cu_seqlens_k is not None,
        has_packed_queries=call.cu_seqlens_q is not None,
        has_gradients=q.requires_grad,
        is_q_contiguous=q.is_contiguous(),
        is_k_contiguous=k.is_contiguous(),
        has_bias=bias is not None,
        has_narrow_bias=bias is not None and bias.shape[:2] != q.shape[:2],
        has_mask=call.mask is not None,
        has_lse=call.return_lse,
        has_dropout=call.dropout_p > 0,
        has_scale=call.scale is not None,
        has_softcap=call.softcap is not None,
        has_alibi=call.alibi_slopes is not None,
        has_sinks=call.sinks is not None,
    )


def holds(condition, c):
    return bool(eval(condition, {"c": c}))


def conditions_true_of(c, rng, numbers=NUMBERS, switches=SWITCHES):
    """Draws one condition that holds for the call, for each number and each line of switches."""
    for number, ways in numbers.items():
        value = eval(number, {"c": c})
        if value > 0:
            yield _about(number, value, rng.choice(ways), rng)
    for line in switches:
        if true := [condition for condition in line if holds(condition, c)]:
            yield rng.choice(true)


def _about(number, value, way, rng):
    if way == "exact":
        return f"{number} == {value}"
    if way == "remainder":
        modulus = rng.choice((2, 4, 8, 16, 32, 64, 128))
        remainder = value % modulus
        if remainder and rng.random() < 0.5:
            return f"{number} > 0 and {number} % {modulus} != 0"
        return f"{number} > 0 and {number} % {modulus} == {remainder}"
    below = [0, *(n for n in _ROUND_NUMBERS if n < value)]
    above = [n for n in _ROUND_NUMBERS if n >= value]
    low, high = rng.choice(below[-2:]), rng.choice(above[:2])
    return rng.choice(
        (f"{number} > {low}", f"0 < {number} <= {high}", f"{low} < {number} <= {high}")
    )


def random_call(rng):
    """Returns a function that makes one and the same random call of any backend."""
    case = None
    while (
        case is None
        or case.batch * case.n_heads * (case.seq_len + 8) * case.seq_len_kv > _MOST_PAIRS
    ):
        try:
            case = _random_case(rng)
        except UsageError:
            case = None
    inputs = make_inputs(case, "cpu")
    if case.bias:
        narrow = inputs.tensors["bias"][: rng.choice((1, None)), : rng.choice((1, None))]
        inputs = inputs.with_tensors(bias=narrow)
    for name in ("q", "k", "v"):
        if rng.random() < 0.3:
            inputs = inputs.with_tensors(**{name: memory_layouts.transposed(inputs.tensors[name])})
    learnable, lse = inputs.learnable * rng.randint(0, 1), rng.random() < 0.4

    def call(backend):
        torch.manual_seed(0)
        return Binding(backend, inputs, learnable, return_lse=lse).run(backward=bool(learnable))

    return call


def _random_case(rng):
    def length(most):
        size = round(most ** rng.random())
        return rng.choice((size, size, size, -(-size // 128) * 128, size // 64 * 64 + 1))

    def sometimes(value):
        return value if rng.random() < 0.35 else None

    def head_dim():
        return rng.choice((16, 32, 64, 64, 80, 96, 128, 128, 192, 256, 8 * rng.randint(2, 32)))

    batch, kv_heads = rng.choice((1, 2, 3, 4, rng.randint(1, 40))), rng.choice((1, 1, 2, 4, 8))
    group = rng.choice(
        (1, 1, 2, 4, 8, rng.randint(1, 16), rng.randint(1, 16), 2 ** rng.randint(4, 7))
    )
    queries, dim = length(2000), head_dim()
    keys = rng.choice((queries, length(4000), length(70000), length(70000)))
    layout = rng.choice(("dense", "dense", "cache", "packed", "mixed", "paged", "paged"))
    q_lens = (queries, *(rng.randint(1, queries) for _ in range(batch - 1)))
    kv_lens = (keys, *(rng.randint(1, keys) for _ in range(batch - 1)))
    return Case(
        batch,
        kv_heads * group,
        kv_heads,
        queries,
        keys,
        dim,
        rng.choice((dim, dim, dim, head_dim())),
        dtype=rng.choice(("bf16", "fp16", "fp8")),
        causal=rng.random() < 0.5,
        window=rng.choice(
            (None, None, (length(5000), -1), (-1, length(99)), (length(5000), length(99) - 1))
        ),
        softcap=sometimes(30.0),
        scale=sometimes(0.1),
        alibi=bool(sometimes(True)),
        sinks=bool(sometimes(True)),
        bias=sometimes("full"),
        mask_mod=sometimes(source("stripes")),
        dropout=sometimes(0.1) or 0.0,
        q_lens=q_lens if layout in ("packed", "mixed") else None,
        kv_lens=None if layout == "dense" else kv_lens,
        packed_kv=layout == "packed",
        page_size=2 ** rng.randint(0, 9) if layout == "paged" else None,
    )
