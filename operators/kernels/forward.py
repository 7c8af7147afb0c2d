"""The forward pass: one program for each tile of queries."""

import triton
import triton.language as tl
from torch import Tensor

from .masking import band_tiles, locate, sequence
from .problem import LSE_STRIDES, ROW_BLOCK, SIZES, Lse, Problem, RowStats
from .softmax import FP8_GAIN, attend, head_slope, normalise, score_unit
from .tiles import load_rows, matrix, result, store_result, wide
from .tuning import head_dims, launch, operands


@triton.jit
def stats_offset(stats, batch, head, first_row):
    first_block = first_row // ROW_BLOCK * ROW_BLOCK
    return wide(batch) * stats.batch_stride + wide(head) * stats.head_stride + first_block


@triton.jit
def in_blocks(length):
    """The rows that a sequence of this length has in `RowStats`."""
    return tl.cdiv(length, ROW_BLOCK) * ROW_BLOCK


@triton.jit
def forward_tile(
    q, k, v, out, stats, stats_start, lse, lse_start, start, q_len, k_len, head,
    scale, v_scale, band, rule,
    LOAD: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Attend with the tile `q`, which holds rows from `start` on, and store the results."""
    rows = start + tl.arange(0, q.shape[0])
    shift = k_len - q_len  # The last query sits at the last key.
    last = tl.minimum(start + q.shape[0], q_len) - 1
    tiles = band_tiles(start + shift, last + shift, band, k_len, BLOCK_N)
    queries = q, q, rows + shift, scale, head_slope(rule, head)
    acc, top, total = attend(
        queries, (k, k, v, k_len, None), (band, None, None), tiles, rule, LOAD, D, 0, DV, BLOCK_N
    )
    factor, top, norm, log_sum = normalise(top, total, score_unit(scale, rule), rule, head)
    if v_scale is not None:
        factor *= v_scale / FP8_GAIN
    store_result(out, start, q_len, acc * factor[:, None])
    if stats.wanted:
        tl.store(stats.top + stats_start + rows, top, rows < in_blocks(q_len))
        tl.store(stats.norm + stats_start + rows, norm, rows < in_blocks(q_len))
    if lse.wanted:
        tl.store(lse.tensor + lse_start + rows, log_sum, rows < q_len)


@triton.jit(do_not_specialize=SIZES + LSE_STRIDES)
def flash_forward(
    q, q_strides, k, k_strides, v, v_strides, out, out_layout,
    stats, lse, lse_batch_stride, lse_head_stride, ragged, rule, scale,
    n_queries, n_keys, left, right, n_batch, n_heads, section, group,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    n_tiles = tl.cdiv(n_queries, BLOCK_M)
    batch, head, rank = locate(tl.program_id(0), n_tiles, n_batch, n_heads, section)
    start = (n_tiles - 1 - rank) * BLOCK_M
    q_first, q_len, k_first, k_len = sequence(ragged, batch, n_queries, n_keys)
    if start < q_len:
        forward_tile(
            load_rows(matrix(q, q_strides, batch, head, q_first), start, q_len, BLOCK_M, D, True),
            matrix(k, k_strides, batch, head // group, k_first),
            matrix(v, v_strides, batch, head // group, k_first),
            result(out, out_layout, batch, head, q_first),
            stats, stats_offset(stats, batch, head, q_first),
            lse, wide(batch) * lse_batch_stride + wide(head) * lse_head_stride + q_first,
            start, q_len, k_len, head, scale, None, (left, right), rule, load_rows, D, DV, BLOCK_N,
        )  # fmt: skip


def forward(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: RowStats, lse: Lse
) -> None:
    inputs = operands(problem, q, k, v)
    launch(
        flash_forward,
        problem,
        lambda tile: (problem.query_tiles(tile["BLOCK_M"]),),
        *inputs, *problem.result_q(out), stats, lse, *problem.lse_strides(q),
        problem.ragged, problem.rule, problem.scale, *problem.query_sizes,
        **head_dims(problem, inputs[0]),
    )  # fmt: skip
