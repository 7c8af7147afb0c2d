"""Each shortcut must answer as Triton's own path does, however it is called."""

import itertools

import numpy as np
import pytest
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")
if triton.knobs.runtime.interpret:
    from triton.runtime import interpreter

    from tritonbench_attn.emulator.repairs import fast_paths, reading
    from tritonbench_attn.emulator.repairs.floats import handle_of, values_of
    from tritonbench_attn.emulator.repairs.races import Allocation

INTEGERS = [-(2**31), -7, -1, 0, 1, 3, 100, 2**31 - 1]
FLOATS = [-np.inf, -2.5, -0.0, 0.0, 1e-30, 3.0, 1e38, np.nan]
NUMBERS = [0, 3, -7, 2**31, 2**40, 0.0, -2.5, 1e-40, 1e39, np.inf, np.nan, True, tl.constexpr(5)]


@triton.jit
def nothing():
    pass


@pytest.fixture(autouse=True)
def _installed():
    nothing[(1,)]()


def tensors():
    dtypes = (tl.int1, tl.int8, tl.int32, tl.uint32, tl.int64, tl.float16, tl.bfloat16, tl.float32)
    for dtype, shape in itertools.product((*dtypes, tl.float64), ((8,), (8, 1), ())):
        values = np.array(FLOATS if dtype.is_floating() else INTEGERS)[
            :: -1 if shape == (8,) else 1
        ]
        with np.errstate(all="ignore"):
            handle = handle_of(values.reshape(shape) if shape else values[1:2], dtype)
        yield tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


def pointers():
    for element, shape in itertools.product((tl.int1, tl.bfloat16, tl.float32), ((8,), ())):
        kind = tl.pointer_type(element)
        handle = interpreter.TensorHandle(np.full(shape or 1, 2**40, np.uint64), kind)
        yield tl.tensor(handle, tl.block_type(kind, list(shape)) if shape else kind)


def calls_of(name):
    """Every kind of operand, and every way to pass each parameter."""
    own, semantic = list(tensors()), interpreter.interpreter_semantic
    pairs = list(itertools.product(own, own + NUMBERS))
    if name in ("maximum", "minimum"):
        yield from ((pair, {}) for pair in [*pairs, *itertools.product(NUMBERS, own + NUMBERS)])
        for (x, y), nan in itertools.product(
            pairs[::5], (tl.PropagateNan.ALL, tl.PropagateNan.NONE)
        ):
            yield from [((x, y, nan), {}), ((x, y), {"propagate_nan": nan}), ((x,), {"y": y})]
            yield (), {"x": x, "y": y, "propagate_nan": nan}
    elif name == "arange":
        ends = [0, 1, 3, 8, 16, -8, 2**31, True, 8.0, tl.constexpr(16), own[8]]
        for start, end in itertools.product(ends, ends):
            yield from [
                ((start, end), {}),
                ((start,), {"end": end}),
                ((), {"end": end, "start": start}),
            ]
    elif name == "__getitem__":
        whole, other = slice(None), slice(1, 2)
        indices = [None, whole, (whole, None), (None, whole), (None, None), (other, None), 0]
        yield from (((x, i), {}) for x, i in itertools.product([*own, *pointers()], indices))
    elif name == "cast":
        for x, y, mode in itertools.product(own, own[::3], (None, "rtz", "rtne")):
            yield from [((semantic, x, y.dtype), {}), ((semantic, x, y.dtype, mode), {})]
            yield (semantic, x), {"dst_ty": y.dtype, "fp_downcast_rounding": mode}
    else:
        more = itertools.product(pointers(), own + NUMBERS) if "add" in name else ()
        yield from (
            (pair, {}) for pair in [*pairs, *more, *itertools.product(own[6:9], pointers())]
        )
        yield from (((x,), {"other": y}) for x, y in pairs[::7])


def seen(function, args, keywords):
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **keywords)
    except Exception as error:
        return type(error)
    if not isinstance(result, tl.tensor):
        return repr(result)
    values = values_of(result.handle)
    types = result.type, result.dtype, result.handle.dtype.scalar, [int(n) for n in result.shape]
    return (*map(str, types), str(values.dtype), repr(values.tolist()))


@pytest.mark.slow
def test_each_shortcut_answers_as_the_interpreter_does():
    assert len(fast_paths.REPLACED) > 15
    differences = []
    for (owner, name), original in fast_paths.REPLACED.items():
        answered = 0
        for args, keywords in calls_of(name):
            wanted = seen(original, args, keywords)
            answered += isinstance(wanted, tuple)
            # The first call with these types teaches the shortcut, and the second takes it.
            found = [seen(getattr(owner, name), args, keywords) for _ in range(2)]
            if found != [wanted] * 2:
                shown = [str(getattr(each, "type", each)) for each in args]
                differences.append((name, shown, list(keywords), wanted, found[1]))
        assert answered > 10, name
    assert not differences


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.uint64])
@pytest.mark.parametrize("misalignment", [0, 1])
def test_reading_a_tile_gives_the_interpreters_bits(dtype, misalignment):
    random = np.random.default_rng(0)
    memory = random.integers(0, 256, 8200, np.uint8)
    other = random.integers(0, 100, (32, 32)).astype(dtype)
    elements = random.integers(-500, 1500, (32, 32))
    mask = (elements >= 0) & (elements < 1024)
    addresses = (memory.ctypes.data + misalignment + elements * other.itemsize).astype(np.uint64)
    found = reading.read(addresses, mask, other, Allocation("x", memory.ctypes.data, memory.size))
    wanted = interpreter._interpreter.load(addresses, mask, other, other.dtype)
    assert (found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes())
