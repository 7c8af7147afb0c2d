"""torch's own attention over packed sequences."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import Case, register_backend

from .batches import Call, over_packed
from .grids import EVERYTHING, Window
from .library import Library
from .wrappers import require_unit_stride

LIBRARY = Library(
    "torch's varlen_attn",
    module="torch.nn.attention.varlen",
    provides="varlen_attn",
    install="pip install --upgrade torch",
    runs_on_rocm=True,
)


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    takes_groups = "enable_gqa" in inspect.signature(LIBRARY.load().varlen_attn).parameters
    if case.group_size > 1 and not takes_groups:
        yield f"no grouped heads in torch {torch.__version__}"


@register_backend(
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=range(8, 257, 8),
    unequal_head_dims=False,
    needs=["cu_seqlens_q", "cu_seqlens_k"],
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not,
)
def torch_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
) -> Call:
    """torch's varlen_attn."""
    require_unit_stride(q, k, v)
    left, right = window or EVERYTHING
    grouped = {"enable_gqa": True} if q.shape[2] != k.shape[2] else {}
    return over_packed(
        LIBRARY.load().varlen_attn,
        cu_seq_q=cu_seqlens_q,
        cu_seq_k=cu_seqlens_k,
        max_q=max_seqlen_q,
        max_k=max_seqlen_k,
        scale=scale,
        window_size=(left, 0 if causal else right),
        **grouped,
    )
