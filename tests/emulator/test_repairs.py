"""A canary for each repair: every test here fails in Triton's interpreter as shipped, or guards
against a false alarm that a repair could raise."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.helpers import expected_to_fail_from
from tritonbench_attn.launches.launch_log import LaunchLog, recording

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")
if triton.knobs.runtime.interpret:
    from tritonbench_attn.emulator.repairs import pointers, self_test

N = tl.constexpr(64)


@triton.jit
def elementwise(x, y, out, OP: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, OP(tl.load(x + i), tl.load(y + i)))


def apply(op, x, y=None, dtype=None):
    out = torch.empty(64, dtype=dtype or x.dtype)
    elementwise[(1,)](x, x if y is None else y, out, op)
    return out


def randn(dtype=torch.float32, seed=0):
    return torch.randn(64, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def first(x, y):
    return x


def test_the_self_test_passes():
    assert self_test.failed_checks() == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("size", [1e-2, 1, 100])
def test_casts_round_to_nearest_even_and_back(dtype, size):
    x = randn() * size
    x[:3] = torch.tensor([1 + 2**-8, 1 + 2**-4, 1 + 3 * 2**-4])  # ties
    assert torch.equal(apply(first, x, dtype=dtype).float(), x.to(dtype).float())
    assert torch.equal(apply(first, x.to(dtype), dtype=torch.float32), x.to(dtype).float())


def test_fp8_saturates_and_keeps_nan():
    x = torch.tensor([1e9, -math.inf, math.nan, 0]).repeat(16)
    found = apply(first, x, dtype=torch.float8_e4m3fn).float()
    assert found[:2].tolist() == [448, -448]
    assert found[2].isnan()


@triton.jit
def mixed_arithmetic(x, y):
    return tl.where(x < y, -x * 1.5, x - y) + tl.sum(x, 0)


def test_bf16_arithmetic():
    x, y = randn(torch.bfloat16), randn(torch.bfloat16, seed=1)
    expected = torch.where(x < y, -x * 1.5, x - y) + x.sum()
    assert torch.equal(apply(mixed_arithmetic, x, y), expected)


@triton.jit
def rounding_error(x, y):
    return tl.fma(x, y, -(x * y))


def test_fma_rounds_once():
    x, y = randn(), randn(seed=1)
    assert torch.equal(apply(rounding_error, x, y).double(), x.double() * y - (x * y).double())


@triton.jit
def larger(x, y):
    return tl.maximum(x, y)


def test_maximum_passes_over_nan():
    for _ in range(2):  # the checked path, then the shortcut
        assert torch.equal(apply(larger, torch.full((64,), math.nan), randn()), randn())


@triton.jit
def integer_arithmetic(x, y):
    return (x // y) * 1000 + (x % y) * 100 + tl.minimum(3 * x, y) + (x * 65536) * 32768


@triton.jit
def promotions(x, y):
    return (x * 0.1 + y).to(tl.float64) + (x + y.to(tl.int64) * 2**30).to(tl.float64)


def test_shortcuts_keep_tritons_meaning():
    x, y = torch.arange(-32, 32, dtype=torch.int32), torch.full((64,), 5, dtype=torch.int32)
    wrapped = x * 65536 * 32768
    expected = x.div(y, rounding_mode="trunc") * 1000 + x.fmod(y) * 100 + (3 * x).minimum(y)
    promoted = (x * 0.1 + y).double() + (x + y.long() * 2**30).double()
    for _ in range(2):
        assert torch.equal(apply(integer_arithmetic, x, y), expected + wrapped)
        assert torch.equal(apply(promotions, x, y, torch.float64), promoted)


@triton.jit
def python_operators(x, y):
    return tl.where((x > 0 and y > 0) or x < -1, max(x, y), min(x, y))


def test_and_or_min_and_max_act_on_each_element():
    x, y = randn(), randn(seed=1)
    expected = torch.where(((x > 0) & (y > 0)) | (x < -1), x.maximum(y), x.minimum(y))
    assert torch.equal(apply(python_operators, x, y), expected)


def test_loop_indices_and_float_arguments_are_tensors():
    @triton.jit
    def kernel(x, out, n, scale):
        for i in tl.range(n, num_stages=2):
            tl.store(out + i.to(tl.int64), tl.load(x + i) * scale)

    x, out = randn(torch.bfloat16), torch.zeros(64)
    kernel[[1]](x, out, 64, 0.3)
    assert torch.equal(out, x.float() * 0.3)  # not rounded to bf16


@triton.jit
def library_tanh(x, y):
    return libdevice.tanh(x)


@triton.jit
def hardware_tanh(x, y):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def bessel(x, y):
    return libdevice.j0(x)


@pytest.mark.parametrize("op", [library_tanh, hardware_tanh])
def test_tanh(op):
    torch.testing.assert_close(apply(op, randn()), randn().tanh())


def test_what_cannot_be_interpreted_says_that_it_needs_a_gpu():
    with pytest.raises(
        NotImplementedError, match=r"elementwise, which uses .*j0.* needs a real GPU"
    ):
        apply(bessel, randn())


def test_an_operation_that_the_interpreter_lacks_says_so(monkeypatch):
    monkeypatch.delattr(triton.runtime.interpreter.InterpreterBuilder, "create_fma")
    with pytest.raises(NotImplementedError, match="uses create_fma, needs a real GPU"):
        apply(rounding_error, randn())


@triton.jit
def access(data, spare, shift, KIND: tl.constexpr):
    pointers = data + (tl.arange(0, N) + shift)[:, None]
    if KIND == "load":
        tl.load(pointers)
    elif KIND == "store":
        tl.store(pointers, 0.0)
    elif KIND == "atomic":
        tl.atomic_add(pointers, 1.0)
    else:
        tl.load(pointers.to(tl.pointer_type(tl.int32)))


@pytest.mark.parametrize("kind", ["load", "store", "atomic", "cast"])
@pytest.mark.parametrize(("shift", "element"), [(1, 64), (-1, -1)])
def test_an_overrun_names_the_kernel_and_the_argument(kind, shift, element):
    access[(1,)](randn(), randn(), 0, kind)
    with pytest.raises(IndexError, match=rf"^access, .* `data`: element {element} of .* 64$"):
        access[(1,)](randn(), randn(), shift, kind)


def test_landing_inside_another_argument_is_still_an_overrun():
    data, spare = randn(), randn()
    with pytest.raises(IndexError, match="`data`"):
        access[(1,)](data, spare, (spare.data_ptr() - data.data_ptr()) // 4, "load")


def test_pointers_that_are_fair_raise_no_alarm():
    @triton.jit
    def kernel(view, other, table, out):
        i = tl.arange(0, N)
        total = tl.load(view + i)  # past the view, inside its storage
        total += tl.load(tl.where(i < 9, view + i, other + i))
        total += tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + i)
        total += tl.load(other + i + 1000, mask=i < 0, other=0.0)
        tl.store(out + i, total)

    whole, other, hidden, out = randn(), randn(seed=1), randn(seed=2), torch.empty(64)
    kernel[(1,)](whole[:1], other, torch.tensor([hidden.data_ptr()]), out)
    assert torch.equal(out, whole + torch.cat([whole[:9], other[9:]]) + hidden)


@triton.jit
def careless_copy(source, out):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(source + i, mask=i < 9))


def masked_lanes(dtype=torch.float32):
    out = torch.ones(64)
    careless_copy[(1,)](randn(dtype), out)
    return out[9:]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_a_masked_load_without_other_gives_zeros_unless_it_is_poisoned(dtype):
    assert not masked_lanes(dtype).any()
    with recording(LaunchLog(poisons=lambda line: True)) as log:
        assert masked_lanes(dtype).isnan().all()
    assert list(log.poisoned) == [f"{__file__}:{careless_copy.fn.__code__.co_firstlineno + 3}"]


def test_undefined_lanes_are_never_poisoned_if_the_switch_says_so_or_in_inductors_code(monkeypatch):
    with recording(LaunchLog(poisons=lambda line: True)):
        with monkeypatch.context() as patch:
            patch.setenv(pointers.SWITCH, "zero")
            assert not masked_lanes().any()
        monkeypatch.setitem(globals(), "__name__", "torch._inductor.kernels")
        assert not masked_lanes().any()


def test_a_kernel_may_use_its_closure_and_a_function_that_was_bound_at_import():
    factor, bound = tl.constexpr(3.0), triton.language.math.sqrt_rn.__kwdefaults__["member"]

    @triton.jit
    def op(x, y):
        return bound(x * x) * factor

    assert torch.equal(apply(op, randn()), randn().abs() * 3)


@expected_to_fail_from("triton", (3, 9), "it has no block pointers")
def test_block_pointers_are_padded_with_zeros():
    @triton.jit
    def kernel(source, out):
        block = tl.make_block_ptr(source, (9,), (1,), (0,), (N,), (0,))
        tl.store(out + tl.arange(0, N), tl.load(block, boundary_check=(0,)))

    out = torch.ones(64)
    kernel[(1,)](torch.ones(9), out)
    assert out.tolist() == [1] * 9 + [0] * 55


def test_bf16_atomics_that_collide_all_count():
    @triton.jit
    def kernel(out):
        tl.atomic_add(out + tl.arange(0, N) % 2, tl.full([N], 0.5, tl.bfloat16))

    out = torch.ones(2, dtype=torch.bfloat16)
    kernel[(2,)](out)
    assert out.tolist() == [33, 33]


def test_autotuning_runs_the_first_viable_configuration_once():
    configs = [triton.Config({"STEP": step}) for step in (1, 2, 3, 4)]
    prune = {"early_config_prune": lambda configs, *_, **__: configs[1:]}

    @triton.autotune(configs, key=[], prune_configs_by=prune)
    @triton.jit
    def kernel(out, STEP: tl.constexpr):
        tl.static_assert(STEP != 2)
        tl.atomic_add(out, STEP)

    out = torch.zeros(1)
    kernel[(1,)](out)
    assert (out.item(), kernel.best_config) == (3, configs[2])


def test_a_kernels_module_may_ask_which_gpu_this_is():
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"


def test_a_tensor_on_the_meta_device_is_an_error_and_not_a_skip():
    with pytest.raises(ValueError, match="`y` is on the meta device"):
        apply(first, randn(), torch.empty(64, device="meta"))
