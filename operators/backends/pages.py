"""Any cache as a pool of pages, as serving kernels take it. Tensors are [B, S, H, D]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tritonbench_attn import annotate

from .batches import cumulative
from .grids import EVERYTHING, Window


@dataclass(frozen=True)
class Pages:
    """A slot is a row of `k.flatten(0, 1)`, and a query is a row of `q.flatten(0, 1)`."""

    table: Tensor  # [B, pages]
    size: int
    kv_lens: Tensor
    query_starts: Tensor
    queries: int  # of all sequences
    is_contiguous: bool  # each sequence is one large page

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        kv_lens: Tensor | None,
        page_table: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
    ) -> Self:
        if kv_lens is None:
            kv_lens = starts(k).diff()
        own = torch.arange(len(kv_lens), dtype=torch.int32, device=k.device)[:, None]
        table = own if page_table is None else page_table
        query_starts = starts(q) if cu_seqlens_q is None else cu_seqlens_q
        return cls(
            table, k.shape[1], kv_lens, query_starts, len(q) * q.shape[1], page_table is None
        )

    @property
    def sequence_of_query(self) -> Tensor:
        return torch.repeat_interleave(self.query_starts.diff().long(), output_size=self.queries)

    def in_use(self) -> tuple[Tensor, Tensor]:
        """Where each sequence's pages start in a list of those that hold keys; and that list."""
        counts = (self.kv_lens + self.size - 1) // self.size
        is_used = torch.arange(self.table.shape[1], device=counts.device) < counts[:, None]
        return cumulative(counts), self.table[is_used]

    def visible_keys(
        self,
        causal: bool = False,
        window: Window | None = None,
        chunk_size: int | None = None,
        key_indices: Tensor | None = None,
        tree_mask: Tensor | None = None,
    ) -> Tensor:
        """int32 [queries, N]: the keys that each query sees, with -1 anywhere for none."""
        owners, device = self.sequence_of_query, self.table.device
        lengths = self.kv_lens[owners, None]
        rows = torch.arange(self.queries, dtype=torch.int32, device=device)[:, None]
        positions = lengths - (self.query_starts[owners + 1, None] - rows)
        if key_indices is None:
            keys = torch.arange(int(self.kv_lens.max()), dtype=torch.int32, device=device)[None]
        else:
            keys = key_indices.flatten(0, 1)
        is_seen = keys < lengths
        left, right = window or EVERYTHING
        if left >= 0:
            is_seen &= positions - keys <= left
        if causal or right >= 0:
            is_seen &= keys - positions <= (0 if causal else right)
        if chunk_size:
            is_seen &= keys // chunk_size == positions // chunk_size
        if tree_mask is not None:
            count = tree_mask.shape[2]
            nodes = (keys - (lengths - count)).long()
            is_seen &= (nodes < 0) | tree_mask.flatten(0, 1).gather(1, nodes.clamp(0, count - 1))
        return torch.where(is_seen, keys, -1)

    def slots(self, keys: Tensor) -> Tensor:
        """Where the keys of `visible_keys` lie in the pool. A -1 stays."""
        pages = self.table[self.sequence_of_query[:, None], keys.clamp(min=0) // self.size]
        return torch.where(keys < 0, -1, pages * self.size + keys % self.size)

    def slot_scales(self, descale: Tensor) -> Callable[[], Tensor]:
        """[B, Hkv] as [pages, page size, Hkv], from its values at the time of each call."""
        if self.is_contiguous:
            annotate(scales="for each key and head")
            return lambda: descale[:, None].expand(-1, self.size, -1)
        annotate(scales="for each key and head, gathered at each call")
        owners = self.table.flatten().argsort() // self.table.shape[1]
        return lambda: descale.index_select(0, owners)[:, None].expand(-1, self.size, -1)


def starts(x: Tensor) -> Tensor:
    """Where each sequence of a rectangular batch starts in `x.flatten(0, 1)`, and the last ends."""
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def as_lists(slots: Tensor) -> tuple[Tensor, Tensor]:
    """Where each query's slots start in one list without the -1s; and that list."""
    return cumulative((slots >= 0).sum(1)), slots[slots >= 0]


def padded(indices: Tensor, multiple: int, value: int = -1) -> Tensor:
    return torch.nn.functional.pad(indices, (0, -indices.shape[-1] % multiple), value=value)
