"""Reading and writing tiles of [batch, head, row, dim] tensors.

Offsets are 64-bit up to a tile's corner and 32-bit inside it.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def padded(dim):
    """The width of a tile that holds `dim` columns. An fp8 product needs at least 32."""
    return max(32, 1 << (dim - 1).bit_length())


@triton.jit
def wide(index):
    return tl.cast(index, tl.int64)


@triton.jit
def elements(n_bytes, tensor):
    return n_bytes // (tensor.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def matrix(tensor, strides, batch, head, first_row):
    """One head of one sequence: (pointer, row stride, column stride), or a descriptor's place.

    `strides` are those of the batch, head and row in bytes, then the column's in elements.
    """
    if strides is None:
        source = tensor, batch, head, first_row
    else:
        row_stride = elements(strides[2], tensor)
        corner = wide(batch) * elements(strides[0], tensor)
        corner += wide(head) * elements(strides[1], tensor) + wide(first_row) * row_stride
        source = tensor + corner, row_stride, strides[3]  # type: ignore[assignment]
    return source


@triton.jit
def result(tensor, layout, batch, head, first_row):
    """A `matrix` of ours, and its number of columns. No loop touches it, so neither is a constant.

    `layout` holds the strides of the batch, head and row, then a row's size, all in bytes.
    """
    strides = layout[0], layout[1], layout[2], 1
    return matrix(tensor, strides, batch, head, first_row), elements(layout[3], tensor)


@triton.jit
def _pointers(source, start, ROWS: tl.constexpr, DIM: tl.constexpr):
    pointer, row_stride, column_stride = source
    rows, columns = tl.arange(0, ROWS), tl.arange(0, padded(DIM))
    # A thread's rows are mostly 16 apart. Spelt this way, they share one address register.
    near = columns[None, :] * column_stride + (rows % 16 * row_stride)[:, None]
    return pointer + near + wide(start) * row_stride + (rows // 16 * 16 * row_stride)[:, None]


@triton.jit
def load_where(pointers, present, DIM: tl.constexpr, EDGE: tl.constexpr):
    """A tile with zeros in its padding columns and, at an edge, in rows that are not present."""
    columns = tl.arange(0, padded(DIM))[None, :] < DIM
    if EDGE:
        tile = tl.load(pointers, present[:, None] & columns, 0.0)
    elif padded(DIM) != DIM:
        tile = tl.load(pointers, columns, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def load_rows(source, start, length, ROWS: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr):
    """ROWS rows of a `matrix` from `start`. Only an EDGE tile may reach past `length`."""
    if isinstance(source[0], tl.tensor):
        # Spelt unlike `_result_tile`'s mask, or the compiler keeps it in registers until the store.
        present = start + tl.arange(0, ROWS) < length
        tile = load_where(_pointers(source, start, ROWS, DIM), present, DIM, EDGE)
    else:  # The hardware fills what lies outside the tensor with zeros.
        descriptor, batch, head, first_row = source
        tile = descriptor.load([batch, head, first_row + start, 0]).reshape(ROWS, padded(DIM))
    return tile


@triton.jit
def _result_tile(target, start, length, ROWS: tl.constexpr, DIM: tl.constexpr):
    source, n_columns = target
    rows, columns = tl.arange(0, ROWS) < length - start, tl.arange(0, padded(DIM)) < n_columns
    return _pointers(source, start, ROWS, DIM), rows[:, None] & columns[None, :]


@triton.jit
def load_result(source, start, length, ROWS: tl.constexpr, DIM: tl.constexpr):
    pointers, present = _result_tile(source, start, length, ROWS, DIM)
    return tl.load(pointers, present, 0.0)


@triton.jit
def store_result(target, start, length, tile):
    pointers, present = _result_tile(target, start, length, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(pointers.dtype.element_ty), present)


@triton.jit
def widened(tile, dtype: tl.constexpr):
    """An int8 or e4m3 tile in `dtype`, which is exact. A GPU without fp8 is given e4m3 as uint8."""
    if tile.dtype == tl.uint8:
        # In fp16's fields, the same exponent and mantissa are a value 256 times smaller.
        bits = tile.to(tl.uint16)
        size = tl.where(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x7F) << 7).to(tl.uint16)  # or NaN
        tile = (size | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256
    return tile.to(dtype)


@triton.jit
def dot(a, b, acc=None):
    """A product accumulated in fp32. fp32 operands stay fp32: Triton's default is tf32."""
    if a.dtype == tl.float32:
        product = tl.dot(a, b, acc, input_precision="ieee")
    else:
        product = tl.dot(a, b, acc)
    return product
