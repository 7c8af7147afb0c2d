"""A call's arguments, checked and put in the form that the kernels take.

Triton compiles a kernel again for each argument that is None, and for each integer that is 1 or a
multiple of 16. So it is shown only what changes a loop: a softcap, ALiBi or a left bound that a
call does not use is None. Other features are switched by bools, whose values it does not look at.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

Strides = tuple[int, int, int | tl.constexpr, int]  # see `tiles.matrix` and `tiles.result`
Sizes = tuple[int | None, ...]

# Arguments for `do_not_specialize`. It does not reach into tuples, so kernels take them one by one.
SIZES = ("n_queries", "n_keys", "left", "right", "n_batch", "n_heads", "section", "group")
LSE_STRIDES = ("lse_batch_stride", "lse_head_stride")
ROW_BLOCK = tl.constexpr(16)  # see `RowStats`

L2_BUDGET = 24 << 20  # bytes that heads running together may share: half an H100's L2
MAX_INNER_STRIDE = 2**31 // 1024  # keeps offsets inside a tile within 32 bits
MAX_FAST_SOFTCAP = 256  # the fast tanh is off by 2e-7, which the cap multiplies


class Lengths(NamedTuple):
    queries: int  # the longest, when packed
    keys: int  # the longest, or a cache's capacity
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    kv_lens: Tensor | None


class Ragged(NamedTuple):
    """The tensors of `Lengths`, for a kernel. One that is absent is replaced, and never read."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    kv_lens: Tensor
    packed_q: bool
    packed_k: bool
    has_kv_lens: bool


class Rule(NamedTuple):
    """How products become logits."""

    softcap: float | None
    exact_tanh: bool | None
    slopes: Tensor | None
    sinks: Tensor  # empty unless `has_sinks`
    has_sinks: bool


class RowStats(NamedTuple):
    """What the backward needs of each row, in float32; see `softmax.normalise`.

    A sequence has whole blocks of ROW_BLOCK rows, so that loads are vectorised at any length.
    """

    top: Tensor
    norm: Tensor
    batch_stride: int
    head_stride: int
    wanted: bool  # if not, the tensors are empty


class Lse(NamedTuple):
    tensor: Tensor  # float32 [batch, head, row]
    wanted: bool  # if not, `tensor` is empty


@dataclass(frozen=True)
class Problem:
    batch: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    scale: float
    lengths: Lengths
    band: tuple[int | None, int]  # keys seen to the left and right. Causal is a right of 0.
    rule: Rule
    deterministic: bool

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def ragged(self) -> Ragged | None:
        """None if every sequence fills its tensors."""
        q, k, lens = self.lengths[2:]
        spare = next((x for x in (q, k, lens) if x is not None), None)
        if spare is None:
            return None
        tensors = (spare if x is None else x for x in (q, k, lens))
        return Ragged._make((*tensors, q is not None, k is not None, lens is not None))

    @property
    def query_sizes(self) -> Sizes:
        """SIZES, for a kernel whose programs take tiles of queries. See `masking.locate`."""
        return self._sizes(self.heads, self._heads_in_l2(self.lengths.keys) * self.group)

    @property
    def key_sizes(self) -> Sizes:
        return self._sizes(self.kv_heads, self._heads_in_l2(self.lengths.queries * self.group))

    def _sizes(self, heads: int, section: int) -> Sizes:
        section = min(section, self.batch * heads)
        return *self.lengths[:2], *self.band, self.batch, heads, section, self.group

    def _heads_in_l2(self, rows: int) -> int:
        head_bytes = rows * (self.dim + self.value_dim) * self.dtype.itemsize
        return max(1, L2_BUDGET // max(head_bytes, 1))

    def query_tiles(self, rows: int) -> int:
        return self.batch * self.heads * math.ceil(self.lengths.queries / rows)

    def key_tiles(self, rows: int) -> int:
        return self.batch * self.kv_heads * math.ceil(self.lengths.keys / rows)

    def like_q(self, tensor: Tensor) -> tuple[Tensor, Strides]:
        """A tensor with a row for each query, and its strides."""
        return _strided(tensor, packed=self.lengths.cu_seqlens_q is not None)

    def like_k(self, tensor: Tensor) -> tuple[Tensor, Strides]:
        return _strided(tensor, packed=self.lengths.cu_seqlens_k is not None)

    def result_q(self, tensor: Tensor) -> tuple[Tensor, Strides]:
        """A tensor from `empty_like` with a row for each query, and its layout."""
        return _laid_out(tensor, packed=self.lengths.cu_seqlens_q is not None)

    def result_k(self, tensor: Tensor) -> tuple[Tensor, Strides]:
        return _laid_out(tensor, packed=self.lengths.cu_seqlens_k is not None)

    def row_stats(self, q: Tensor, *, wanted: bool) -> RowStats:
        block, packed = ROW_BLOCK.value, self.lengths.cu_seqlens_q is not None
        # A packed sequence starts at its first row's block, plus one for each sequence before it.
        rows = block * (math.ceil(q.shape[2] / block) + (self.batch if packed else 0))
        shape = (*q.shape[:2], rows) if wanted else (0,)
        top = q.new_empty(shape, dtype=torch.float32)
        norm = torch.empty_like(top) if wanted else top
        return RowStats(top, norm, block if packed else self.heads * rows, rows, wanted)

    def lse_strides(self, q: Tensor) -> tuple[int, int]:
        rows = q.shape[2]
        return self.heads * rows if self.lengths.cu_seqlens_q is None else 0, rows


def empty_lse(q: Tensor, *, wanted: bool) -> Lse:
    return Lse(q.new_empty(q.shape[:3] if wanted else (0,), dtype=torch.float32), wanted)


def _byte_strides(tensor: Tensor, packed: bool) -> tuple[int, int, int]:
    """In bytes, a stride is a multiple of 16 just when it allows vectorised access."""
    (batch, head, row, _), size = tensor.stride(), tensor.itemsize
    return 0 if packed else batch * size, head * size, row * size


def _strided(tensor: Tensor, packed: bool) -> tuple[Tensor, Strides]:
    if max(tensor.stride()[2:]) > MAX_INNER_STRIDE:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    (batch, head, row), column = _byte_strides(tensor, packed), tensor.stride(3)
    # A model has few row strides, and constant ones save the registers that addresses would take.
    return tensor, (batch, head, tl.constexpr(row) if column == 1 else row, column)


def _laid_out(tensor: Tensor, packed: bool) -> tuple[Tensor, Strides]:
    return tensor, (*_byte_strides(tensor, packed), tensor.shape[3] * tensor.itemsize)


def empty_like(tensor: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A dense result that keeps `tensor`'s order of heads and rows, which saves callers a copy."""
    batch, heads, rows, width = (*tensor.shape[:3], dim or tensor.shape[3])
    rows_first = 0 < tensor.stride(1) < tensor.stride(2) and heads * width <= MAX_INNER_STRIDE
    inner = (width, heads * width) if rows_first else (rows * width, width)
    shape, strides = (batch, heads, rows, width), (heads * rows * width, *inner, 1)
    return tensor.new_empty_strided(shape, strides, dtype=dtype)


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float | None,
    window: tuple[int, int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    kv_lens: Tensor | None,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    quantised_cache: bool = False,
    deterministic: bool = False,
) -> Problem:
    """Raises ValueError for arguments that would make a kernel read the wrong memory."""
    _check_qkv(q, k, v)
    _require(k.dtype == v.dtype, "k and v must have one dtype")
    _require(quantised_cache or q.dtype == k.dtype, "q, k and v must have one dtype")
    heads, dim = q.shape[1], q.shape[3]
    batch, queries = _extent("q", q, cu_seqlens_q, max_seqlen_q)
    k_batch, keys = _extent("k", k, cu_seqlens_k, max_seqlen_k)
    if page_table is not None:
        _require(page_table.dim() == 2 and kv_lens is not None, "page_table is 2-D, with kv_lens")
        k_batch, keys = page_table.shape[0], page_table.shape[1] * k.shape[2]
    _require(batch == k_batch, f"q has {batch} sequences, but k has {k_batch}")
    _require(kv_lens is None or cu_seqlens_k is None, "kv_lens excludes cu_seqlens_k")
    _require(softcap is None or softcap > 0, f"softcap must be positive, not {softcap}")

    scale = dim**-0.5 if scale is None else float(scale)
    if scale <= 0 and alibi_slopes is None:
        # The largest product is then not the largest logit. ALiBi's path scales before it compares.
        alibi_slopes = q.new_zeros(heads, dtype=torch.float32)
    left, right = (n if 0 <= n < queries + keys else None for n in window or (-1, -1))
    # A mask compares each key with the last one anyway, so a right bound past them all is free.
    band = left, 0 if causal else queries + keys if right is None else right
    exact_tanh = softcap is not None and (q.dtype == torch.float32 or softcap > MAX_FAST_SOFTCAP)
    sinks = side_input("sinks", sinks, (heads,), torch.float32, q)
    rule = Rule(
        None if softcap is None else float(softcap),
        exact_tanh or None,
        side_input("alibi_slopes", alibi_slopes, (heads,), torch.float32, q),
        q.new_empty(0, dtype=torch.float32) if sinks is None else sinks,
        sinks is not None,
    )
    lengths = Lengths(
        queries,
        keys,
        side_input("cu_seqlens_q", cu_seqlens_q, (batch + 1,), torch.int32, q),
        side_input("cu_seqlens_k", cu_seqlens_k, (batch + 1,), torch.int32, q),
        side_input("kv_lens", kv_lens, (batch,), torch.int32, q),
    )
    sizes = batch, heads, k.shape[1], dim, v.shape[3]
    return Problem(*sizes, q.dtype, q.device, scale, lengths, band, rule, deterministic)


def side_input(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor
) -> Tensor | None:
    """An optional small tensor, contiguous and in `dtype`."""
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.device != q.device:
        raise ValueError(
            f"{name} must be {list(shape)} on {q.device}, "
            f"not {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.to(dtype).contiguous()


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    _require(q.dim() == k.dim() == v.dim() == 4, "q, k and v must be [batch, head, row, dim]")
    _require(q.device == k.device == v.device, "q, k and v must be on one device")
    _require(k.shape[:3] == v.shape[:3], "k and v may differ only in their last dimension")
    _require(q.shape[3] == k.shape[3], "q and k must have the same head dim")
    _require(k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, "k's heads must divide q's")


def _extent(
    name: str, tensor: Tensor, offsets: Tensor | None, longest: int | None
) -> tuple[int, int]:
    """The number of sequences in a tensor, and the most rows that one has."""
    if offsets is None:
        return tensor.shape[0], tensor.shape[2]
    if longest is None or tensor.shape[0] != 1:
        raise ValueError(f"cu_seqlens_{name} needs max_seqlen_{name}, and {name} with a batch of 1")
    return offsets.numel() - 1, longest
