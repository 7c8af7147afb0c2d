"""Which pairs attend, and so which tiles need visiting.

Causal and window masks are both a band: element `own` of one axis sees the other axis from
`own - before` to `own + after`, where `band` is (before, after) and None is unbounded. The forward
pass and dQ walk a band of keys; dK and dV walk a band of queries, with the two swapped.

Decoding has three more masks: chunks, which narrow the band row by row; a tree; and lists of keys.
"""

import triton
import triton.language as tl


@triton.jit
def sequence(ragged, batch, q_len, k_len):
    """A sequence's first query row, number of queries, first key row and number of keys."""
    q_first, k_first = 0, 0
    if ragged is not None:
        if ragged.packed_q:
            q_first = tl.load(ragged.cu_seqlens_q + batch)
            q_len = tl.load(ragged.cu_seqlens_q + batch + 1) - q_first
        if ragged.packed_k:
            k_first = tl.load(ragged.cu_seqlens_k + batch)
            k_len = tl.load(ragged.cu_seqlens_k + batch + 1) - k_first
        if ragged.has_kv_lens:
            k_len = tl.minimum(tl.load(ragged.kv_lens + batch), k_len)
    return q_first, q_len, k_first, k_len


@triton.jit
def in_band(own, other, band, length):
    """[own, other]: whether the pair attends."""
    before, after = band
    last = tl.full(own.shape, length - 1, tl.int32)
    if after is not None:
        last = tl.minimum(own + after, last)
    visible = other[None, :] <= last[:, None]
    if before is not None:
        visible &= other[None, :] >= (own - before)[:, None]
    return visible


@triton.jit
def _chunk_start(position, chunk):
    return tl.where(position < 0, -chunk, position - position % chunk)


@triton.jit
def band_in_chunk(own, band, chunk):
    """For `in_band`: each element's own band, which stops at the ends of its chunk."""
    before = own - _chunk_start(own, chunk)
    after = tl.minimum(chunk - 1 - before, band[1])
    if band[0] is not None:
        before = tl.minimum(before, band[0])
    return before, after


@triton.jit
def in_tree(columns, tree, length):
    """[row, column]: whether the key precedes the tree, or the row marks it.

    tree: (the sequence's marks, each row's node, the number of nodes). They are the last keys.
    """
    marks, own, n_nodes = tree
    nodes = columns - (length - n_nodes)
    is_node = (nodes >= 0) & (nodes < n_nodes)
    return tl.load(marks + (own[:, None] * n_nodes + nodes[None, :]), is_node[None, :], 1) != 0


@triton.jit
def listed_keys(places, lists, length):
    """The keys at these places of the lists, or `length` for none; and [row, place]: whose each is.

    lists: (the lists of a tile's tokens end to end, their size, each row's first place, top_k).
    """
    indices, size, own, top_k = lists
    keys = tl.load(indices + places, places < size, -1)
    is_own = (places[None, :] >= own[:, None]) & (places[None, :] < (own + top_k)[:, None])
    return tl.where(keys < 0, length, keys), is_own


@triton.jit
def band_tiles(first, last, band, length, TILE: tl.constexpr, chunk=None):
    """The tiles that elements `first` to `last` see, as (start, inner_start, inner_end, end).

    All of them see the whole of an inner tile, which so needs no mask. The rest are edges.
    """
    before, after = band
    low, inner_low, inner_high, high = 0, 0, length, length
    if before is not None:
        low = tl.maximum(first - before, 0)
        inner_low = tl.maximum(last - before, 0)
    if after is not None:
        inner_high = tl.minimum(first + after + 1, length)
        high = tl.minimum(last + after + 1, length)
    if chunk is not None:
        earliest, latest = _chunk_start(first, chunk), _chunk_start(last, chunk)
        low, inner_low = tl.maximum(low, earliest), tl.maximum(inner_low, latest)
        inner_high = tl.minimum(inner_high, earliest + chunk)
        high = tl.minimum(high, latest + chunk)
    start = low // TILE
    end = tl.where(high > low, tl.cdiv(high, TILE), start)
    return clip_tiles((start, tl.cdiv(inner_low, TILE), inner_high // TILE, end), start, end)


@triton.jit
def clip_tiles(tiles, start, end):
    """The part of `tiles` from `start` to `end`."""
    inner_start = tl.minimum(tl.maximum(tiles[1], start), end)
    return start, inner_start, tl.minimum(tl.maximum(tiles[2], inner_start), end), end


@triton.jit
def all_edges_if(condition, tiles):
    """Leaves every tile to the edges' loop, which is the exact one, if `condition` holds."""
    return tiles[0], tiles[1], tl.where(condition, tiles[1], tiles[2]), tiles[3]


@triton.jit
def tile_steps(tiles, EDGE: tl.constexpr):
    """The bounds of a loop over the inner tiles, or of one loop over both edges."""
    start, inner_start, inner_end, end = tiles
    return (start, end - (inner_end - inner_start)) if EDGE else (inner_start, inner_end)


@triton.jit
def tile_at(tiles, step, EDGE: tl.constexpr):
    """The tile that a step of that loop visits: the edges' loop jumps over the inner tiles."""
    if EDGE:
        step = tl.where(step < tiles[1], step, step + (tiles[2] - tiles[1]))
    return step


@triton.jit
def locate(work, n_tiles, n_batch, n_heads, section):
    """The batch, head and tile rank of a work item. Give rank 0 the most work.

    Heads go in sections whose keys fit in L2 together, and a section goes rank by rank, so that
    long tiles start first and short ones fill the gaps at the end.
    """
    first_head = work // (section * n_tiles) * section
    size = tl.minimum(section, n_batch * n_heads - first_head)
    within = work - first_head * n_tiles
    head = first_head + within % size
    return head // n_heads, head % n_heads, within // size
