"""What the adapters of linear attention share: variants, heads and packing."""

from collections.abc import Callable

import torch
from torch import Tensor

from tritonbench_attn import annotate

Call = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def variant_of(log_decay: Tensor | None, beta: Tensor | None) -> str:
    """Names the variant that has these gates."""
    if log_decay is None:
        return "delta"
    is_by_channel = log_decay.dim() == 4
    if beta is None:
        return "gla" if is_by_channel else "mamba2"
    return "kda" if is_by_channel else "gdn"


def head_repeater(q: Tensor, v: Tensor, *, takes_groups: bool) -> Callable[[Tensor], Tensor]:
    """Returns a function that gives q or k as many heads as v, unless the kernel takes groups."""
    times = v.shape[2] // q.shape[2]
    if takes_groups or times == 1:
        return lambda x: x
    annotate(qk="repeated")
    return lambda x: x.repeat_interleave(times, 2)


def sequence_count(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return len(q) if cu_seqlens is None else len(cu_seqlens) - 1


def sequence_starts(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Returns `cu_seqlens`, or those that a dense batch has once it is flattened."""
    if cu_seqlens is not None:
        return cu_seqlens.contiguous()
    return q.shape[1] * torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
