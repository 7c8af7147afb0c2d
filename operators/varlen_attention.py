from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, register_operator

from .fields import HEADS, LOGITS, SERVING, TRAINING


@register_operator(
    fields=(*HEADS, *LOGITS, *TRAINING, *SERVING),
    defaults={"batch": 16, "n_heads": 32, "d_head": 128, "seq_len": [1024, 2048, 4096]},
    cpu_defaults={"batch": 3, "n_heads": 4, "d_head": 64, "seq_len": 128},
)
def varlen_attention(
    *,
    batch: int,
    seq_len: int,
    seq_len_kv: int | None = None,
    q_lens: tuple[int, ...] | None = None,
    kv_lens: tuple[int, ...] | None = None,
    **fields: Any,
) -> Iterator[Case]:
    """Sequences of uneven length, packed without padding."""
    if q_lens is None:
        is_self_attention = kv_lens is not None and max(kv_lens) == seq_len
        q_lens = kv_lens if kv_lens and is_self_attention else _evenly_spread(batch, seq_len)
    if kv_lens is None:
        kv_lens = (
            q_lens if seq_len_kv in (None, seq_len) else _evenly_spread(batch, seq_len_kv or 0)
        )
    yield Case.of(
        batch=batch,
        seq_len=seq_len,
        seq_len_kv=seq_len_kv or max(kv_lens),
        q_lens=q_lens,
        kv_lens=kv_lens,
        packed_kv=True,
        **fields,
    )


def _evenly_spread(batch: int, longest: int) -> tuple[int, ...]:
    return tuple(longest * n // batch for n in range(batch, 0, -1))
