from collections.abc import Iterator
from typing import Any

from tritonbench_attn import LinearCase, register_operator

from .fields import HEADS


@register_operator(
    headline="gbps",
    fields=(*HEADS, "scale", "q_lens", "initial_state", "pool_size", "padding", "deterministic"),
    dtypes=("bf16", "fp16", "fp32"),
    defaults={
        "variant": "gdn",
        "batch": 2,
        "n_heads": 32,
        "d_head": 128,
        "seq_len": [2**n for n in range(9, 14)],
    },
    cpu_defaults={"batch": 1, "n_heads": 2, "d_head": 64, "seq_len": [128, 256]},
)
def linear_attention(
    *, variant: str, batch: int, seq_len: int, **fields: Any
) -> Iterator[LinearCase]:
    """Gated delta rules, GLA and Mamba-2: a prefill, or decoding from a pool of states."""
    yield LinearCase.of(variant=variant, batch=batch, seq_len=seq_len, **fields)
