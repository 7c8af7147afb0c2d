from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, register_operator

from .fields import HEADS, LOGITS


@register_operator(
    fields=("batch", "seq_len", "seq_len_kv", *HEADS, *LOGITS, "v_from_k", "top_k", "tree"),
    dtypes=["fp8"],
    defaults={"batch": 4, "n_heads": 48, "d_head": 64, "seq_len": [2**n for n in range(7, 15)]},
    cpu_defaults={"batch": 1, "n_heads": 4, "seq_len": 128},
)
def fp8_attention(**fields: Any) -> Iterator[Case]:
    """Dense attention on e4m3 inputs with scales; forward only."""
    yield Case.of(dtype="fp8", **fields)
