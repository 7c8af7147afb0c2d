from collections.abc import Iterator
from typing import Any

from tritonbench_attn import Case, UsageError, register_operator

from .fields import BLOCKS, HEADS, LOGITS, SERVING


@register_operator(
    headline="gbps",
    fields=(
        "seq_len",
        "q_lens",
        *HEADS,
        *LOGITS,
        *SERVING,
        "tree",
        "bias",
        "deterministic",
        *BLOCKS,
    ),
    defaults={
        "batch": [16, 32, 64, 128],
        "seq_len": 1,
        "seq_len_kv": 4096,
        "max_len_kv": 8192,
        "n_heads": 8,
        "n_heads_kv": 1,
        "d_head": 128,
        "causal": True,
    },
    cpu_defaults={"batch": 2, "seq_len_kv": 192, "max_len_kv": 256},
)
def decoding_attention(
    *,
    batch: int,
    seq_len_kv: int,
    max_len_kv: int | None = None,
    kv_lens: tuple[int, ...] | None = None,
    page_size: int = 0,
    **fields: Any,
) -> Iterator[Case]:
    """A few queries against a KV cache, contiguous or paged."""
    if max_len_kv is not None and max_len_kv < seq_len_kv:
        raise UsageError(f"--max-len-kv ({max_len_kv}) cannot hold {seq_len_kv} keys")
    if kv_lens and max(kv_lens) > seq_len_kv:
        raise UsageError(f"--kv-lens must be at most --seq-len-kv ({seq_len_kv})")
    yield Case.of(
        batch=batch,
        seq_len_kv=max_len_kv or seq_len_kv,
        kv_lens=kv_lens or (seq_len_kv,) * batch,
        page_size=page_size or None,
        **fields,
    )
