"""Small uses of Triton's language, each with the answer that a GPU gives.

Each takes `x`, the floats 0 to 15; `n`, an integer that is 5 when it runs; and `memory`, which
points to 256 zeros. It returns 16 numbers, or one for all.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import core, reduce, static_range
from triton.language import range as hinted_range
from triton.language.extra import cuda

from tests.emulator import settings

X = torch.arange(16.0)
THREE, NOTHING, HALF = tl.constexpr(3), tl.constexpr(None), tl.constexpr(tl.float16)
ANSWERS = {}


def gives(answer):
    def register(function):
        jitted = triton.jit(function)
        ANSWERS[jitted] = answer
        return jitted

    return register


# Loops


@gives(10)
def index_of_a_plain_range(x, n, memory):
    total = tl.zeros((), tl.int64)
    for i in range(n):
        total += i.to(tl.int64)
    return total


@gives(64)
def index_as_wide_as_its_bounds(x, n, memory):
    bits = 0
    for i in range(2**40, 2**40 + 1):
        bits = i.dtype.primitive_bitwidth
    return bits


@gives(15)
def counting_down_by_a_constant(x, n, memory):
    total = 0
    for i in range(n, 0, -1):
        total += i
    return total


@gives(0)
def counting_down_by_a_variable(x, n, memory):
    total = 0
    for i in range(n, 0, 4 - n):
        total += i
    return total


@gives(X * 3 + 10)
def ranges_under_other_names(x, n, memory):
    parts, total = (x, 2 * x), tl.zeros_like(x)
    for part in static_range(2):
        total += parts[part]
    for i in hinted_range(0, n, num_stages=2):
        total += i.to(tl.float32)
    return total


@gives(8)
def while_with_a_condition(x, n, memory):
    power = 1
    while tl.condition(power < n, disable_licm=True):
        power *= 2
    return power


# Assignment


@gives(-1)
def annotated_variable(x, n, memory):
    count: tl.int32 = -3
    return count.to(tl.int32) // 2  # A tensor's division truncates.


@gives(-2)
def annotated_constant(x, n, memory):
    count: tl.constexpr = -3
    return count // 2


@gives(-1)
def tuple_assignment(x, n, memory):
    (a, b), _ = (-3, 2), x
    return a // b


@triton.jit
def _lowered(by: tl.constexpr):
    by -= 6
    return by // 2


@gives(-1)
def augmented_constant(x, n, memory):
    return _lowered(3)


@gives(X * 2 + 1)
def comprehension(x, n, memory):
    low, high = [part + 0.5 for part in (x, x)]
    return low + high


# Conditions


@gives((X <= 3).float())
def not_of_a_block(x, n, memory):
    return not x > 3


@gives(1)
def not_of_a_scalar(x, n, memory):
    return (not n > 7).to(tl.int32)


@gives(-1)
def ternary_on_a_tensor(x, n, memory):
    return (-3 if n > 1 else 3) // 2


@gives(((X > 2) & (X < 9)).float())
def chain_of_scalars_blocks_and_constants(x, n, memory):
    return (n > 1 and THREE > 2 and x > 2 and x < 9 and True) or False


@gives(1)
def and_of_tensors_evaluates_both(x, n, memory):
    _ = n > 7 and tl.atomic_add(memory, 1.0) > 0
    return tl.load(memory)


@gives(X)
def assertions_are_dropped_without_debug(x, n, memory):
    assert n > 7, "too small"
    tl.device_assert(x > 3)
    return x


@gives(((X > 3) ^ (X > 7)).float())
def sum_of_masks_wraps(x, n, memory):
    return (x > 3) + (x > 7)


# Constants


@gives((3 * X).half().sqrt().float())
def constant_left_of_a_tensor(x, n, memory):
    return tl.sqrt_rn(THREE * x).to(HALF) * (THREE < n).to(HALF)  # noqa: SIM300


@gives(8 + 1 + 3 + 3)
def number_left_of_a_constant(x, n, memory):
    return (1 << THREE) + 7 % THREE + (7 & THREE) + float(THREE)


@gives(16 + 1)
def attributes_and_identity_of_constants(x, n, memory):
    return HALF.primitive_bitwidth + (1 if NOTHING is None else 0)


@triton.constexpr_function
def _twice(number):
    return 2 * number


@gives(6 + 32)
def result_of_a_constexpr_function(x, n, memory):
    return _twice(THREE).value + _twice(x.shape[0])


@gives(X)
def joined_shapes(x, n, memory):
    return tl.sum(x.reshape((1,) + x.shape), 0)  # noqa: RUF005


@gives(X * settings.GAIN + 1)
def names_in_another_module(x, n, memory):
    return settings.plus_one(x * settings.GAIN)


# Functions


@triton.jit
def _doubled(x, TIMES: tl.constexpr):
    if TIMES > 0:
        x = 2 * _doubled(x, TIMES - 1)
    return x


@gives(X * 8)
def recursion(x, n, memory):
    return _doubled(x, 3)


@triton.jit
def _sign(n):
    if n < 0:
        return -3
    return 3


@gives(-1)
def constants_returned_by_a_branch_on_a_tensor(x, n, memory):
    return _sign(-n) // 2


@gives(1)
def random_numbers(x, n, memory):
    lanes = tl.arange(0, 16)
    uniform, normal = tl.rand(n, lanes), tl.randn(7, lanes)
    is_repeatable = tl.randint(n, lanes) == tl.randint4x(n, lanes)[0]
    return is_repeatable & (uniform >= 0) & (uniform < 1) & (tl.abs(normal) < 6)


@gives(X // 4 + 29 + 15)
def integers_and_selections(x, n, memory):
    quarter = tl.umulhi(x.to(tl.uint32), tl.full([16], 2**30, tl.uint32))
    return quarter + tl.sum(tl.topk(x, 2)) + tl.reduce_or(x.to(tl.int32), 0)


@gives(120)
def item(x, n, memory):
    return tl.sum(x[None, :], 1, keep_dims=True).item()


@triton.jit
def _divide(a, b):
    if b == 0:
        return a, b
    return a // b, a % b


@gives(torch.cat([X[:1], 7 // X[1:] + 7 % X[1:]]) + (X == 0) * 7)
def map_elementwise(x, n, memory):
    quotient, remainder = tl.map_elementwise(_divide, tl.full([16], 7, tl.int32), x.to(tl.int32))
    return quotient + remainder


@triton.jit
def _negate_two(a, b):
    return -a, -b


@gives(-X)
def map_elementwise_in_packs(x, n, memory):
    return tl.map_elementwise(_negate_two, x, pack=2)[0]


@triton.jit
def _larger(a, b):
    return max(a, b).to(tl.float32) if a >= 0 else b


@gives(15 + 15 + X)
def own_reductions_and_scans(x, n, memory):
    return reduce(x, -1, _larger) + x.reduce(0, _larger) + x.associative_scan(-1, _larger)


@gives(X.flip(0) * 2 + 15 + 0 + X.cumsum(0))
def sorting_and_searching(x, n, memory):
    found = tl.argmax(x.to(tl.bfloat16), 0) + tl.xor_sum(x.to(tl.int32), 0)
    return tl.sort(x, descending=True) + tl.flip(x, 0) + found + tl.cumsum(x)


@gives(X + X.flip(0) + 1)
def moving_elements(x, n, memory):
    even, odd = tl.split(x.reshape(8, 2))
    places = 15 - tl.arange(0, 16)
    return tl.interleave(even, odd) + tl.gather(x, places, 0) + tl.histogram(places, 16)


@gives(X.softmax(0) + X.sigmoid() + X.erf() + X.clamp(2, 5))
def mathematics(x, n, memory):
    return tl.softmax(x) + tl.sigmoid(x) + tl.math.erf(x) + tl.clamp(x, 2.0, 5.0)


@gives(X)
def hints(x, n, memory):
    tl.assume(n > 0)
    tl.debug_barrier()
    cuda.gdc_wait()
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, 16), 16), [16])


@triton.jit
def _error_of_a_dot(PRECISION: tl.constexpr):
    tile = tl.full([16, 16], 1 + 2.0**-9, tl.float32)
    return tl.sum(tl.dot(tile, tile, input_precision=PRECISION) - 16 * (1 + 2.0**-8), 0) * 2.0**10


@gives(0)
def bf16x3_drops_the_low_product(x, n, memory):
    return _error_of_a_dot("bf16x3")


@gives(1)
def bf16x6_keeps_it(x, n, memory):
    return _error_of_a_dot("bf16x6")


# Memory


@gives(X * 2 * (X < 12))
def descriptor_atomics(x, n, memory):
    rows = tl.make_tensor_descriptor(memory, [2, 12], [16, 1], [1, 16])
    rows.atomic_add([1, 0], x[None, :])
    rows.atomic_add([1, 0], x[None, :])
    return tl.load(memory + 16 + tl.arange(0, 16))


@gives(torch.where(X < 8, X.clamp(min=3), math.nan))
def descriptor_of_bf16(x, n, memory):
    halves = memory.to(tl.pointer_type(tl.bfloat16))
    rows = tl.make_tensor_descriptor(halves, [1, 8], [16, 1], [1, 16], padding_option="nan")
    rows.store([0, 0], x[None, :].to(tl.bfloat16))
    rows.atomic_max([0, 0], tl.full([1, 16], 3, tl.bfloat16))
    return rows.load([0, 0]).reshape(16)


@gives(2.5 + 1.5 + 4)
def atomics_on_floats(x, n, memory):
    tl.atomic_xchg(memory, 2.5)
    first = tl.atomic_xchg(memory, 1.5)
    return first + tl.atomic_cas(memory, 1.5, 4.0) + tl.atomic_max(memory, 1.0)


# Classes


class Pair(NamedTuple):
    low: tl.tensor
    high: tl.tensor


@gives(X + 5)
def named_tuple(x, n, memory):
    pair = Pair(x, n)
    return pair.low + pair.high


@core._aggregate
class Scaled:
    values: tl.tensor
    gain: tl.constexpr

    @triton.constexpr_function
    def __init__(self, values, gain):
        self.values = values
        self.gain = tl.constexpr(gain)

    @triton.jit
    def total(self):
        return self.gain * self.values

    @triton.jit
    def plus(self, more):
        return Scaled(self.values + more, self.gain)

    @core.builtin
    def negative(self, _semantic=None):
        return _semantic.minus(self.values)


@gives((X + 5) * 3 - X)
def aggregate(x, n, memory):
    scaled = Scaled(x, 3)
    return scaled.plus(n).total() + scaled.negative()
