"""Reading a KV cache: by pages or not, and by runs of keys or by a list of them."""

import triton
import triton.language as tl

from .tiles import elements, load_where, matrix, padded, wide


@triton.jit
def cache_of(tensor, strides, batch, head, table, table_stride, PAGE: tl.constexpr):
    """One head of one sequence's cache: a `matrix`, and with pages also how to find them."""
    if PAGE is None:
        source = matrix(tensor, strides, batch, head, 0)
    else:
        pointer, slot_stride, column_stride = matrix(tensor, strides, 0, head, 0)
        table += wide(batch) * table_stride
        source = pointer, slot_stride, column_stride, elements(strides[0], tensor), table, PAGE
    return source


@triton.jit
def gather_rows(source, rows, length, ROWS: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr):
    """Like `load_rows`, but from pages too, and `rows` is the first row or a list of them all."""
    if len(rows.shape) == 0:
        rows += tl.arange(0, ROWS)
    if len(source) == 3:
        pointer, row_stride, column_stride = source
        offsets = wide(rows) * row_stride
    else:
        pointer, slot_stride, column_stride, page_stride, table, page_size = source
        entries = table + rows // page_size
        pages = tl.load(entries, rows < length, 0) if EDGE else tl.load(entries)
        offsets = wide(pages) * page_stride + wide(rows % page_size) * slot_stride
    columns = tl.arange(0, padded(DIM)) * column_stride
    return load_where(pointer + offsets[:, None] + columns[None, :], rows < length, DIM, EDGE)
