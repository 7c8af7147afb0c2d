"""Finds the built-in mask that equals a recorded one exactly, if there is one."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import key_ranges


class Inexpressible(Exception):
    """No case is exactly this call. The message says why."""


def runs_of(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Turns a [B, H, Sq, Sk] mask into each row's keys `first <= j < stop`, as [B, Sq] each."""
    if not (keep == keep[:, :1]).all():
        raise Inexpressible("its mask differs between heads")
    keep = keep[:, 0]
    runs = keep[..., 0] + (keep[..., 1:] & ~keep[..., :-1]).sum(-1)
    if (runs > 1).any():
        raise Inexpressible("its mask is arbitrary: a row sees keys that are not consecutive")
    first = keep.to(torch.uint8).argmax(-1)
    return first, first + keep.sum(-1)


def fit(case: Case, first: Tensor, stop: Tensor) -> tuple[Case, list[int]]:
    """Returns the case in which each row sees just those keys, and where each sequence's keys
    start.

    Keys that no row sees may be dropped from either end, which changes no output.
    """
    sees = stop > first
    if not sees.any():
        raise Inexpressible("its mask hides every key")
    starts = first.where(sees, case.seq_len_kv).amin(1)
    ends = stop.where(sees, 0).amax(1)
    starts = starts.minimum(ends)
    zeros = torch.zeros_like(starts)
    for start, end in ((zeros, zeros + case.seq_len_kv), (zeros, ends), (starts, ends)):
        lens = tuple((end - start).tolist())
        sized = replace(case, seq_len_kv=max(lens), kv_lens=None if len(set(lens)) == 1 else lens)
        shifted = (first - start[:, None]).where(sees, 0), (stop - start[:, None]).where(sees, 0)
        for candidate in _candidates(sized, *shifted):
            if _matches(candidate, *shifted):
                return candidate, start.tolist()
    raise Inexpressible(
        "its mask is none of causal, window, prefix, documents or key padding "
        "(in a causal batch, pad on the left)"
    )


def _candidates(case: Case, first: Tensor, stop: Tensor) -> Iterator[Case]:
    """Yields the cases whose masks might match, the simplest first."""
    causal = replace(case, causal=True)
    yield from (case, causal)
    keys = torch.tensor([keys for _, keys in case.lengths])
    position = torch.arange(case.seq_len) + (keys - case.seq_len)[:, None]
    left, right = (
        int(reach[stop > first].max()) for reach in (position - first, stop - 1 - position)
    )
    if left >= 0:
        yield from (replace(causal, window=(left, 0)), replace(case, window=(left, -1)))
    if right >= 0:
        yield from (replace(case, window=(side, right)) for side in (-1, max(left, -1)))
    if case.kv_lens is None:
        yield replace(case, prefix_len=int(stop[0, 0]))
        if case.seq_len == case.seq_len_kv:
            documents = tuple(first[0].unique_consecutive(return_counts=True)[1].tolist())
            yield from (replace(plain, doc_lens=documents) for plain in (case, causal))


def _matches(case: Case, first: Tensor, stop: Tensor) -> bool:
    for b, lengths in enumerate(case.lengths):
        ours = torch.stack(key_ranges(case, *lengths, "cpu"))
        if not torch.equal(ours.where(ours[1] > ours[0], 0), torch.stack([first[b], stop[b]])):
            return False
    return True
