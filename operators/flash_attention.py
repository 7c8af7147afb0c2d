from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, register_operator

from .fields import BLOCKS, HEADS, LOGITS, SERVING, TRAINING


@register_operator(
    fields=(*HEADS, *LOGITS, "bias", *TRAINING, *SERVING, "tree", *BLOCKS),
    defaults={"batch": 4, "n_heads": 48, "d_head": 64, "seq_len": [2**n for n in range(7, 14)]},
    cpu_defaults={"batch": 1, "n_heads": 4, "seq_len": [128, 256]},
)
def flash_attention(
    *,
    batch: int,
    seq_len: int,
    seq_len_kv: int | None = None,
    kv_lens: tuple[int, ...] | None = None,
    **fields: Any,
) -> Iterator[Case]:
    """Dense attention, as in training and prefill."""
    keys = seq_len_kv or max((seq_len, *(kv_lens or ())))
    yield Case.of(batch=batch, seq_len=seq_len, seq_len_kv=keys, kv_lens=kv_lens, **fields)
