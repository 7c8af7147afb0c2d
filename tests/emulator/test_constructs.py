"""What Triton's front end accepts must run, with the compiler's types and meaning."""

import bdb
import sys

import pytest
import torch
import triton
import triton.language as tl

from tests.emulator import constructs
from tests.helpers import line_of
from tritonbench_attn.errors import InterpreterLimitError, UsageError
from tritonbench_attn.launches.launch_log import LaunchLog, recording

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")
if triton.knobs.runtime.interpret:
    from tritonbench_attn.emulator.repairs.faults import KernelFaultError


@triton.jit
def use(out, n, memory, CONSTRUCT: tl.constexpr):
    lanes = tl.arange(0, 16)
    tl.store(out + lanes, CONSTRUCT(lanes.to(tl.float32), n, memory))


def result_of(construct, log=None, **options):
    out = torch.empty(16)
    with recording(log or LaunchLog()):
        use[(1,)](out, 5, torch.zeros(256), construct, **options)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("construct", constructs.ANSWERS, ids=lambda each: each.__name__)
def test_a_construct_compiles_and_gives_a_gpus_answer(construct):
    wanted = torch.as_tensor(constructs.ANSWERS[construct], dtype=torch.float32).expand(16)
    for _ in range(2):  # the checked path, then the shortcuts
        log = LaunchLog()
        torch.testing.assert_close(result_of(construct, log), wanted, equal_nan=True)
        assert log.not_compiled is None


def test_arguments_have_their_annotated_types():
    @triton.jit
    def kernel(out, wide: tl.int64, half: tl.float16, one: tl.int32, plain_one):
        tl.store(out, wide * 2**30)
        tl.store(out + 1, half)
        tl.store(out + 2, (one - 4) // 2)
        tl.store(out + 3, (plain_one - 4) // 2)  # a constant, which rounds down

    out = torch.zeros(4, dtype=torch.float64)
    kernel[(1,)](out, 8, 0.1, 1, 1)
    assert out.tolist() == [2**33, torch.tensor(0.1).half().item(), -1, -2]


@triton.jit
def asserts(x, n, memory):
    assert x < n, "too large"
    return x


@triton.jit
def assumes(x, n, memory):
    tl.assume(n > 7)
    return x


@triton.jit
def overruns(x, n, memory):
    return tl.load(memory + 256)


@triton.jit
def misaligns(x, n, memory):
    return tl.make_tensor_descriptor(memory, [32], [1], [16]).load([n])


@triton.jit
def gathers_outside(x, n, memory):
    return tl.gather(x, tl.arange(16, 32), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("construct", "text"),
    [
        (asserts, "too large"),
        (assumes, "`tl.assume` is false"),
        (overruns, "out-of-bounds load"),
        (misaligns, "16-byte aligned"),
        (gathers_outside, "`tl.gather` is out of bounds"),
    ],
)
def test_a_fault_in_a_kernel_that_compiles_is_still_a_fault(construct, text):
    with pytest.raises(KernelFaultError, match=text):
        result_of(construct, debug=True)


@triton.jit
def reads_a_tuples_type(x, n, memory):
    pair = x, n
    return len(pair.type.types)


@pytest.mark.slow
def test_what_compiles_and_cannot_be_interpreted_is_a_limit_with_its_line():
    log = LaunchLog()
    with pytest.raises(InterpreterLimitError) as caught:
        result_of(reads_a_tuples_type, log)
    at = line_of(__file__, "len(pair.type.types)")
    assert f"uses `return len(pair.type.types)` at {at}" in str(caught.value)
    assert log.needs_gpu is caught.value


@triton.jit
def stops(x, n, memory):
    breakpoint()
    return x


def test_a_breakpoint_stops_in_the_kernels_own_frame_and_nothing_is_compiled(monkeypatch):
    seen = []

    def hook():
        frame = sys._getframe(1)
        seen.append((f"{frame.f_code.co_filename}:{frame.f_lineno}", str(frame.f_locals["n"])))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    log = LaunchLog(is_debugging=True)
    assert torch.equal(result_of(stops, log), constructs.X)
    assert seen == [(line_of(__file__, "    breakpoint()"), "[5]")]
    assert "breakpoint" in log.not_compiled


@pytest.mark.parametrize("kind", [bdb.BdbQuit, UsageError])
def test_leaving_the_debugger_is_not_the_kernels_error(monkeypatch, kind):
    def hook():
        raise kind

    monkeypatch.setattr(sys, "breakpointhook", hook)
    with pytest.raises(kind):
        result_of(stops, LaunchLog(is_debugging=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_printing_shows_numbers_and_not_bits(capsys, dtype):
    @triton.jit
    def kernel(source):
        x = tl.load(source)
        print(x, repr(x))
        tl.device_print("x", x)

    kernel[(1,)](torch.tensor([1.5]).to(dtype))
    assert capsys.readouterr().out.count("[1.5]") == 3
