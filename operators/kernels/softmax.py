"""Logits and the online softmax.

Scaling every score would cost an instruction each. So scores keep their own units, and `unit`,
which turns them into base-2 logits, is folded into the exponential.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .masking import all_edges_if, in_band, in_tree, listed_keys, tile_at, tile_steps
from .tiles import dot, padded, widened

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Up to this base-2 logit, one fused multiply-add gives a weight to within 2e-5.
FUSED_LIMIT = tl.constexpr(1024.0)
# Weights are at most 1, and e4m3 reaches 448: this much gain keeps small ones from vanishing.
FP8_GAIN = tl.constexpr(256.0)


@triton.jit
def score_unit(scale, rule):
    """The base-2 logit of a score of 1, after `capped` and `with_alibi`."""
    if rule.slopes is not None:
        unit = tl.full((), LOG2_E, tl.float32)
    elif rule.softcap is not None:
        unit = rule.softcap * LOG2_E
    else:
        unit = scale * LOG2_E
    return unit


@triton.jit
def capped(products, scale, rule):
    """The products q.k as they are, or under a softcap their tanh."""
    if rule.softcap is not None:
        if rule.exact_tanh is not None:
            products = libdevice.tanh(products * (scale / rule.softcap))
        else:
            products = 1 - 2 / (tl.exp2(products * (2 * LOG2_E * scale / rule.softcap)) + 1)
    return products


@triton.jit
def head_slope(rule, head):
    slope = 0.0
    if rule.slopes is not None:
        slope = tl.load(rule.slopes + head)
    return slope


@triton.jit
def with_alibi(scores, own, other, scale, slope, rule):
    if rule.slopes is not None:
        if rule.softcap is not None:
            scale = rule.softcap
        distance = tl.abs(own.to(tl.float32)[:, None] - other.to(tl.float32)[None, :])
        scores = tl.fma(scores, scale, -slope * distance)
    return scores


@triton.jit
def _weigh(scores, old_top, unit, EXACT: tl.constexpr):
    """A tile's weights, the largest score so far, and the decay of all that came before."""
    top = tl.maximum(old_top, tl.max(scores, 1))
    if EXACT:
        shift = tl.where(top == -float("inf"), 0.0, top)  # A row may have seen nothing yet.
        weights = tl.exp2((scores - shift[:, None]) * unit)
    else:
        shift = top
        weights = tl.exp2(tl.fma(scores, unit, (shift * -unit)[:, None]))
    return weights, top, tl.exp2((old_top - shift) * unit)[:, None]


@triton.jit
def _sweep(
    state, queries, keys, masks, tiles, rule,
    LOAD: tl.constexpr, D: tl.constexpr, D_REST: tl.constexpr, DV: tl.constexpr,
    BLOCK_N: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    q, q_rest, positions, scale, slope = queries
    k, k_rest, v, k_len, k_descale = keys
    band, tree, lists = masks
    acc, top, total = state
    unit = score_unit(scale, rule)
    first, last = tile_steps(tiles, EDGE)
    for step in range(first, last):
        start = tile_at(tiles, step, EDGE) * BLOCK_N
        columns = start + tl.arange(0, BLOCK_N)
        if lists is not None:
            columns, is_own = listed_keys(columns, lists, k_len)
            start = columns
        tile = LOAD(k, start, k_len, BLOCK_N, D, EDGE)
        tile = tile if k_descale is None else widened(tile, q.dtype)
        products = dot(q, tile.T)
        if D_REST > 0:
            rest = LOAD(k_rest, start, k_len, BLOCK_N, D_REST, EDGE)
            rest = rest if k_descale is None else widened(rest, q.dtype)
            products = dot(q_rest, rest.T, products)
        if k_descale is not None:
            products *= k_descale
        scores = with_alibi(capped(products, scale, rule), positions, columns, scale, slope, rule)
        if EDGE:
            visible = in_band(positions, columns, band, k_len)
            if tree is not None:
                visible &= in_tree(columns, tree, k_len)
            if lists is not None:
                visible &= is_own
            scores = tl.where(visible, scores, -float("inf"))
        weights, top, decay = _weigh(scores, top, unit, EDGE or q.dtype == tl.float32)
        # Eight partial sums a row stay inside their threads, which saves shuffles on every tile.
        total = total * decay + tl.sum(weights.reshape(q.shape[0], BLOCK_N // 8, 8), 1)
        if q.dtype == tl.float8e4nv:  # Hopper's fp8 accumulator is narrow: use it for one tile.
            weights = (weights * FP8_GAIN).to(q.dtype)
            acc = acc * decay + dot(weights, LOAD(v, start, k_len, BLOCK_N, DV, EDGE))
        else:
            acc *= decay
            weights = weights.to(q.dtype)
            if v is not None:
                tile = LOAD(v, start, k_len, BLOCK_N, DV, EDGE)
                tile = tile if k_descale is None else widened(tile, q.dtype)
            acc = dot(weights, tile, acc)
    return acc, top, total


@triton.jit
def attend(
    queries, keys, masks, tiles, rule,
    LOAD: tl.constexpr, D: tl.constexpr, D_REST: tl.constexpr, DV: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Run a tile of queries over `tiles` of keys: (weighted values, largest score, total weight).

    queries: (q, q_rest, positions, scale, slope). The rests hold D_REST more columns, if any.
    keys: (k, k_rest, v, k_len, k_descale), read by LOAD, which is called like `load_rows`. With v
        None, k's tile is the values too. With a descale, k and v are in eight bits.
    masks: (band, tree, lists); see masking.py. With lists, `tiles` are of those, and all edges.
    """
    BLOCK_M: tl.constexpr = queries[0].shape[0]
    limit = FUSED_LIMIT / score_unit(queries[3], rule)
    zeros = tl.zeros([BLOCK_M], tl.float32)
    state = (
        tl.zeros([BLOCK_M, padded(DV)], tl.float32),
        zeros - limit,
        tl.zeros([BLOCK_M, 8], tl.float32),
    )
    if masks[2] is None:
        state = _sweep(
            state, queries, keys, masks, tiles, rule, LOAD, D, D_REST, DV, BLOCK_N, False
        )
    acc, top, total = state
    # The inner loop's fused exponent loses the low bits of huge logits, and in the end overflows.
    # If a row's largest was out of its range, the exact edge loop starts again and does it all.
    redo = tl.max(tl.abs(top)) >= limit
    tiles = all_edges_if(redo, tiles)
    top = tl.where(redo, -float("inf"), top)
    state = tl.where(redo, 0.0, acc), top, tl.where(redo, 0.0, total)
    acc, top, total = _sweep(
        state, queries, keys, masks, tiles, rule, LOAD, D, D_REST, DV, BLOCK_N, True
    )
    return acc, top, tl.sum(total, 1)


@triton.jit
def normalise(top, total, unit, rule, head):
    """Per row: the factor that turns weighted values into the output, then `top`, `norm` and lse.

    A key's probability is exp2((score - top) * unit - norm). The backward pass keeps both terms,
    since their sum would round `norm` away when logits are large.
    """
    empty = total == 0
    top = tl.where(empty, 0.0, top)
    total = tl.where(empty, 1.0, total)
    sink = tl.load(rule.sinks + head, rule.has_sinks, -float("inf"))
    gap = tl.where(rule.has_sinks, sink * LOG2_E - top * unit, -float("inf"))
    decay = tl.exp2(-tl.maximum(gap, 0.0))
    total = total * decay + tl.exp2(tl.minimum(gap, 0.0))
    factor = decay / total
    norm = tl.log2(total) + tl.maximum(gap, 0.0)
    lse = tl.where(gap > 0, sink + tl.log2(total) * LN_2, (top * unit + norm) * LN_2)
    lse = tl.where(empty, sink, lse)
    return factor, top, norm, lse
