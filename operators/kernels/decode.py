"""Split-K decoding over a KV cache, which may be paged.

Few queries cannot fill a GPU, so each sequence's keys are split among several programs and a
second kernel merges their results. The heads that share a KV head share a tile, so the cache is
read once. In latent attention v is the start of k, and one load serves both products.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cache import cache_of, gather_rows
from .configs import LATENT_TILES, Tile
from .flash import FLOAT_TYPES, Result, untraced
from .masking import band_in_chunk, band_tiles, clip_tiles, sequence
from .problem import LSE_STRIDES, SIZES, Lse, Problem, describe, empty_lse, side_input
from .softmax import attend, head_slope, normalise, score_unit
from .tiles import load_rows, load_where, matrix, padded, wide
from .tuning import chosen, gpu_of, launch, made_current, tiles_for

MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512
CACHE_TYPES = (torch.float8_e4m3fn, torch.int8)  # besides q's own
MAX_SPLITS = 64
MIN_KEYS_PER_SPLIT = 128
MERGE_TILE = 4096  # partial values that four merging warps hold


class Partials(NamedTuple):
    """Each split's state, indexed [row, split], with rows numbered as in the output."""

    acc: Tensor | None
    top: Tensor | None
    total: Tensor | None


class Extras(NamedTuple):
    """The tensors that only decoding takes. Each is None unless it is used."""

    k_descale: Tensor | None  # [batch, KV head]
    v_descale: Tensor | None
    key_indices: Tensor | None  # [batch, token, top_k], packed if q is
    tree_mask: Tensor | None  # [batch, token, token]


@triton.jit
def _load_queries(rows, column_stride, present, DIM: tl.constexpr):
    columns = tl.arange(0, padded(DIM)) * column_stride
    return load_where(rows[:, None] + columns[None, :], present, DIM, True)


@triton.jit
def _store_values(target, rows, values, present, DV: tl.constexpr):
    columns = tl.arange(0, padded(DV))[None, :]
    values = values.to(target.dtype.element_ty)
    tl.store(target + rows[:, None] * DV + columns, values, present[:, None] & (columns < DV))


@triton.jit
def _finish(out, lse, rows, heads, present, acc, top, total, scale, rule, DV: tl.constexpr):
    factor, _, _, log_sum = normalise(top, total, score_unit(scale, rule), rule, heads)
    _store_values(out, rows, acc * factor[:, None], present, DV)
    if lse.wanted:
        tl.store(lse.tensor + rows, log_sum, present)


_SPLIT_SIZES = ("table_stride", "chunk", "top_k", "kv_heads", "n_splits")


@triton.jit(do_not_specialize=SIZES + LSE_STRIDES + _SPLIT_SIZES)
def decode_split(
    q, q_strides, k, k_strides, v, v_strides, table, table_stride, out, partials,
    lse, lse_batch_stride, lse_head_stride, ragged, rule, scale,
    n_queries, n_keys, left, right, kv_heads, group, n_splits, extras, chunk, top_k,
    PAGE: tl.constexpr, D: tl.constexpr, D_REST: tl.constexpr, DV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One split of the keys, for a tile of (token, head) pairs. v is None if k holds it."""
    n_tiles = tl.cdiv(n_queries * group, BLOCK_M)
    start = tl.program_id(0) % n_tiles * BLOCK_M
    kv_head = tl.program_id(0) // n_tiles % kv_heads
    batch = tl.program_id(0) // n_tiles // kv_heads
    split = tl.program_id(1)
    q_first, q_len, _, k_len = sequence(ragged, batch, n_queries, n_keys)
    if start >= q_len * group:
        return
    pairs = start + tl.arange(0, BLOCK_M)
    tokens, heads = pairs // group, kv_head * group + pairs % group
    present = tokens < q_len

    shift = k_len - q_len
    first_token = start // group
    last_token = tl.minimum((start + BLOCK_M - 1) // group, q_len - 1)
    band, tree, lists = (left, right), None, None
    if extras.key_indices is None:
        tiles = band_tiles(first_token + shift, last_token + shift, band, k_len, BLOCK_N, chunk)
    else:  # The tile's tokens take turns, each with its own list.
        row = wide(batch) * n_queries
        if ragged is not None:
            row = tl.where(ragged.packed_q, wide(q_first), row)
        indices = extras.key_indices + (row + first_token) * top_k
        size = (last_token + 1 - first_token) * top_k
        lists = indices, size, (tokens - first_token) * top_k, top_k
        tiles = 0, 0, 0, tl.cdiv(size, BLOCK_N)
    if extras.tree_mask is not None:
        marks = extras.tree_mask + wide(batch) * n_queries * n_queries
        tree = marks, tl.minimum(tokens, last_token), q_len
        tiles = tiles[0], tiles[1], tl.minimum(tiles[2], shift // BLOCK_N), tiles[3]
    if chunk is not None:
        band = band_in_chunk(tokens + shift, band, chunk)
    share = tl.cdiv(tiles[3] - tiles[0], n_splits)
    first = tl.minimum(tiles[0] + split * share, tiles[3])
    tiles = clip_tiles(tiles, first, tl.minimum(first + share, tiles[3]))

    q_rows, _, q_column_stride = matrix(q, q_strides, batch, heads, q_first + tokens)
    q_main = _load_queries(q_rows, q_column_stride, present, D)
    q_rest = q_main
    if D_REST > 0:
        q_rest = _load_queries(q_rows + D * q_column_stride, q_column_stride, present, D_REST)
    k_main = cache_of(k, k_strides, batch, kv_head, table, table_stride, PAGE)
    k_rest = cache_of(k + D * k_strides[3], k_strides, batch, kv_head, table, table_stride, PAGE)
    values, k_descale = None, None
    if v is not None:
        values = cache_of(v, v_strides, batch, kv_head, table, table_stride, PAGE)
    if extras.k_descale is not None:
        k_descale = tl.load(extras.k_descale + batch * kv_heads + kv_head)
    acc, top, total = attend(
        (q_main, q_rest, tokens + shift, scale, head_slope(rule, heads[:, None])),
        (k_main, k_rest, values, k_len, k_descale), (band, tree, lists), tiles, rule,
        load_rows if PAGE is None and top_k is None else gather_rows, D, D_REST, DV, BLOCK_N,
    )  # fmt: skip
    if extras.v_descale is not None:
        acc *= tl.load(extras.v_descale + batch * kv_heads + kv_head)

    rows = wide(batch) * lse_batch_stride + wide(heads) * lse_head_stride + q_first + tokens
    if partials.acc is None:
        _finish(out, lse, rows, heads, present, acc, top, total, scale, rule, DV)
    else:
        slots = rows * n_splits + split
        _store_values(partials.acc, slots, acc, present, DV)
        tl.store(partials.top + slots, top, present)
        tl.store(partials.total + slots, total, present)


@triton.jit(do_not_specialize=("n_rows", "rows_per_head", "n_heads", "n_splits"))
def decode_merge(
    out, partials, lse, rule, scale, n_rows, rows_per_head, n_heads, n_splits,
    DV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    rows = wide(tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    splits, columns = tl.arange(0, SPLITS)[None, :], tl.arange(0, padded(DV))[None, None, :]
    slots = rows[:, None] * n_splits + splits
    filled = (rows < n_rows)[:, None] & (splits < n_splits)
    tops = tl.load(partials.top + slots, filled, -float("inf"))
    top = tl.max(tops, 1)
    shift = tl.where(top == -float("inf"), 0.0, top)
    weights = tl.exp2((tops - shift[:, None]) * score_unit(scale, rule))
    total = tl.sum(weights * tl.load(partials.total + slots, filled, 0.0), 1)
    values = partials.acc + slots[:, :, None] * DV + columns
    acc = tl.sum(weights[:, :, None] * tl.load(values, filled[:, :, None] & (columns < DV), 0.0), 1)
    heads = rows // rows_per_head % n_heads
    _finish(out, lse, rows, heads, rows < n_rows, acc, top, total, scale, rule, DV)


@untraced
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    page_table: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Result:
    """Attention of a few queries over a cache. It has no backward pass.

    With `page_table`, k and v are pools of [page, head, slot, dim]. With descales, they are
    e4m3 or int8. With `key_indices`, only the listed keys are read.
    """
    if q.dtype not in FLOAT_TYPES:
        raise NotImplementedError(f"decode_attention takes bf16, fp16 or fp32, not {q.dtype}")
    problem = describe(
        q, k, v, causal=causal, scale=scale, window=window, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, kv_lens=kv_lens, page_table=page_table,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, deterministic=deterministic,
        quantised_cache=k.dtype in CACHE_TYPES,
    )  # fmt: skip
    if problem.dim > MAX_HEAD_DIM or problem.value_dim > MAX_VALUE_DIM:
        raise NotImplementedError(f"head dims go up to {MAX_HEAD_DIM}, and {MAX_VALUE_DIM} for v")
    if page_table is not None:
        page_table = side_input("page_table", page_table, page_table.shape, torch.int32, q)
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, not {chunk_size}")
    extras = _extras(problem, q, k, Extras(k_descale, v_descale, key_indices, tree_mask))
    out = q.new_empty(*q.shape[:3], problem.value_dim)
    lse = empty_lse(q, wanted=return_lse)
    chunk = chunk_size and min(chunk_size, max(problem.lengths.keys, 1))
    _decode(problem, q, k, v, page_table, extras, chunk, out, lse)
    return (out, lse.tensor) if return_lse else out


def _extras(problem: Problem, q: Tensor, k: Tensor, given: Extras) -> Extras:
    """Checked, and in the types that the kernel reads."""
    k_descale, v_descale, indices, tree = given
    if any((descale is None) == (k.dtype in CACHE_TYPES) for descale in (k_descale, v_descale)):
        raise ValueError("an e4m3 or int8 cache needs k_descale and v_descale; no other takes them")
    if tree is not None and problem.lengths.cu_seqlens_q is not None:
        raise ValueError("tree_mask excludes cu_seqlens_q")
    heads, tokens = (problem.batch, problem.kv_heads), (q.shape[0], q.shape[2])
    top_k = 0 if indices is None else indices.shape[-1]
    return Extras(
        side_input("k_descale", k_descale, heads, torch.float32, q),
        side_input("v_descale", v_descale, heads, torch.float32, q),
        side_input("key_indices", indices, (*tokens, top_k), torch.int32, q),
        side_input("tree_mask", tree, (*tokens, q.shape[2]), torch.bool, q),
    )


def split_count(programs: int, keys: int, multiprocessors: int) -> int:
    """Enough splits to put two programs on each multiprocessor, if each is left a fair share."""
    wanted = 2 * multiprocessors // max(programs, 1)
    return max(1, min(wanted, keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS))


def _split_dim(dim: int) -> tuple[int, int]:
    """576 columns are two tiles of 512 and 64, rather than one of 1,024."""
    main = padded(dim) // 2
    return (main, dim - main) if main >= 64 and padded(dim - main) < main else (dim, 0)


def _is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether v is the start of k, and k fits in two tiles that part where v ends."""
    rest = k.shape[3] - v.shape[3]
    is_view = rest >= 0 and v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    return is_view and padded(v.shape[3]) + (rest and padded(rest)) <= MAX_HEAD_DIM


def _tiles(
    problem: Problem, extras: Extras, chunk: int | None, *, paged: bool, latent: bool
) -> tuple[Tile, ...]:
    """The table's tiles, cut down to the queries and to the registers that the features leave."""
    listed, quantised = extras.key_indices is not None, extras.k_descale is not None
    # Tokens with lists share no keys, so a tile holds several only to fill its 16 rows.
    pairs = problem.group * (1 if listed else problem.lengths.queries)
    rows = max(16, triton.next_power_of_2(pairs))
    tiles = tiles_for(decode_split, problem, descriptors=False)
    family = gpu_of(problem.device).family
    is_wide_latent = latent and problem.dim > 256 and problem.dtype.itemsize == 2
    if is_wide_latent and family in LATENT_TILES and not (quantised and listed):
        tiles, rows = (LATENT_TILES[family],), 16 if quantised else rows
    elif rows > 16 and (listed or extras.tree_mask is not None):  # each score has a mask to hold
        tiles = (tiles[0]._replace(keys=min(tiles[0].keys, 32)),)
        features = (*extras, chunk, problem.band[0], problem.rule.softcap, problem.rule.slopes)
        if sum(feature is not None for feature in features) > 1:
            rows = 32
    # Triton shares the stages among reading a list, looking a page up and loading it.
    loads = 1 + paged + listed
    return tuple(
        tile._replace(queries=min(tile.queries, rows), stages=loads * (tile.stages - 1) + 1)
        for tile in tiles
    )


def _keys_of_a_tile(problem: Problem, rows: int, chunk: int | None, top_k: int | None) -> int:
    """About the most keys that a tile of this many rows visits."""
    queries, keys = problem.lengths[:2]
    if top_k is not None:
        return top_k * min(queries, math.ceil(rows / problem.group))
    return min([keys, *(n + queries for n in (problem.band[0], chunk) if n is not None)])


def _decode(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None,
    extras: Extras, chunk: int | None, out: Tensor, lse: Lse,
) -> None:  # fmt: skip
    (queries, keys), rule, gpu = problem.lengths[:2], problem.rule, gpu_of(problem.device)
    pairs, n_rows = queries * problem.group, math.prod(out.shape[:3])
    top_k = None if extras.key_indices is None else extras.key_indices.shape[2]
    is_latent = _is_latent(k, v)
    if k.dtype == torch.float8_e4m3fn and not gpu.has_fp8:
        k, v = k.view(torch.uint8), v.view(torch.uint8)  # see `tiles.widened`
    tiles = _tiles(problem, extras, chunk, paged=table is not None, latent=is_latent)
    programs = problem.batch * problem.kv_heads * math.ceil(pairs / tiles[0].queries)
    # In a mixed batch most sequences are short, and most of their programs return at once.
    busy = min(programs, problem.batch * problem.kv_heads + n_rows // tiles[0].queries)
    visited = _keys_of_a_tile(problem, tiles[0].queries, chunk, top_k)
    n_splits = split_count(busy, visited, gpu.multiprocessors)
    partials = Partials(None, None, None)
    if n_splits > 1:
        widths = (problem.value_dim, 1, 1)
        partials = Partials(
            *(q.new_empty(n_rows, n_splits, n, dtype=torch.float32) for n in widths)
        )
    dim, value_dim = problem.dim, problem.value_dim
    main, rest = (value_dim, dim - value_dim) if is_latent else _split_dim(dim)
    values = (None, None) if is_latent else problem.like_k(v)
    variant = k.dtype, is_latent, visited.bit_length(), *(extra is None for extra in extras)
    launch(
        decode_split,
        problem,
        lambda _: (programs, n_splits),
        *problem.like_q(q), *problem.like_k(k), *values,
        table, 0 if table is None else table.shape[1], out, partials,
        lse, *problem.lse_strides(q), problem.ragged, rule, problem.scale,
        queries, keys, *problem.band, problem.kv_heads, problem.group, n_splits,
        extras, chunk, top_k,
        PAGE=None if table is None else k.shape[2], D=main, D_REST=rest, DV=value_dim,
        tiles=tiles, variant=variant,
    )  # fmt: skip
    chosen["splits"] = n_splits
    if n_splits > 1:
        splits = triton.next_power_of_2(n_splits)
        row_size = splits * padded(value_dim)
        rows = min(max(1, MERGE_TILE // row_size), 8)
        warps = min(4 * math.ceil(row_size / MERGE_TILE), 16)
        with made_current(problem.device):
            decode_merge[(math.ceil(n_rows / rows),)](
                out, partials, lse, rule, problem.scale,
                n_rows, q.shape[2], problem.heads, n_splits,
                DV=value_dim, ROWS=rows, SPLITS=splits, num_warps=warps,
            )  # fmt: skip
