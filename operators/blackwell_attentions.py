from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, UsageError, register_operator

from .fields import HEADS, LOGITS


@register_operator(
    fields=("batch", *HEADS, "seq_len", "seq_len_kv", *LOGITS, "deterministic"),
    defaults={"batch": 4, "n_heads": 48, "d_head": 128, "seq_len": [2**n for n in range(7, 15)]},
    cpu_defaults={"batch": 1, "n_heads": 4, "seq_len": [128, 256]},
)
def blackwell_attentions(**fields: Any) -> Iterator[Case]:
    """Dense attention at tritonbench's shapes for Blackwell; it runs on any device."""
    case = Case.of(**fields)
    if case.causal and case.window and case.window[1] != 0:
        raise UsageError(
            "tritonbench drops --causal beside a window, and other operators apply both: "
            f"leave --causal out, or give --window-size={case.window[0]},0"
        )
    yield case
