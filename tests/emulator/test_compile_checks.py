"""What Triton's compiler rejects must fail, whatever was launched before."""

import contextvars
import enum
import importlib.util
import threading

import psutil
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from tests.helpers import line_of
from tritonbench_attn.errors import DoesNotCompileError
from tritonbench_attn.launches.autotuning import StaticAssertionError
from tritonbench_attn.launches.launch_log import LaunchLog, recording
from tritonbench_attn.launches.targets import TARGETS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use"),
]
if triton.knobs.runtime.interpret:
    from tritonbench_attn.emulator.repairs import compile_client, launchable, passes, sending


PLAIN_GLOBAL = 3


def start_afresh():
    """Forgets all that is not on disk, as a new worker would."""
    caches = passes._known, launchable._rejections, launchable._full_compiles
    for cache in (*caches, sending._packed_functions):
        cache.clear()


@pytest.fixture(autouse=True)
def asked(tmp_path, monkeypatch):
    """Starts with empty caches, and lists what the compiler is asked."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    start_afresh()
    requests, ask = [], compile_client.ask
    monkeypatch.setattr(compile_client, "ask", lambda each: requests.append(each) or ask(each))
    return requests


def launch(kernel, *args, arch=None, grid=(1,), **kwargs):
    with recording(LaunchLog(target=TARGETS.get(arch))) as log:
        kernel[grid](*args, **kwargs)
    return log


def plain_function(x):
    return x


@triton.jit
def leave_if_wide(WIDTH: tl.constexpr):
    if WIDTH > 256:
        for _ in range(2):
            break  # in a helper


@triton.jit
def faulty(out, n, extra, FAULT: tl.constexpr, SIZE: tl.constexpr):
    x = tl.load(out + tl.arange(0, 16))
    if FAULT == "break":
        for _ in range(n):
            break  # in the kernel
    elif FAULT == "a global":
        x += PLAIN_GLOBAL
    elif FAULT == "one branch":
        if n > 0:
            y = x
        x = y  # is set in one branch
    elif FAULT == "in a helper":
        leave_if_wide(2 * SIZE)
    elif FAULT == "never entered":
        if n < 0:  # noqa: SIM102
            if SIZE > 128:
                tl.arange(0, 3)
    elif FAULT == "one is a constant":
        if n < 0 or tl.program_id(0) > 0:
            n.to(tl.int64)
    elif FAULT == "by type":
        for _ in range(n):
            x = x.to(tl.float32)  # changes its type
    elif FAULT == "by None":
        if tl.program_id(0) > 0:
            tl.load(extra)
    elif FAULT == "by shape":
        tile = tl.zeros([64], tl.float32)
        for _ in range(n):
            tile = tl.full([SIZE], 1.0, tl.float32)
        x += tl.sum(tile)
    elif FAULT == "by size":
        tl.arange(0, SIZE)
    tl.store(out + tl.arange(0, 16), x)


def launch_faulty(fault, dtype=torch.float32, **changes):
    out = torch.zeros(16, dtype=dtype)
    return launch(faulty, out, **{"n": 2, "extra": out, "FAULT": fault, "SIZE": 64} | changes)


@pytest.mark.parametrize(
    ("fault", "line"),
    [("break", "break  # in the kernel"), ("a global", "+= PLAIN"), ("one branch", "x = y")],
)
def test_what_python_would_run_fails_with_its_file_and_line(fault, line):
    with pytest.raises(DoesNotCompileError, match=f"^faulty: {line_of(__file__, line)}: `"):
        launch_faulty(fault)


@pytest.mark.parametrize(
    ("fault", "change", "line"),
    [
        ("in a helper", {"SIZE": 256}, "break  # in a helper"),
        ("in a helper", {"SIZE": 256, "grid": (0,)}, "break  # in a helper"),
        ("never entered", {"SIZE": 256}, "tl.arange(0, 3)"),
        ("one is a constant", {"n": 1}, "n.to(tl.int64)"),
        ("by type", {"dtype": torch.float16}, None),
        ("by None", {"extra": None}, "tl.load(extra)"),
        ("by shape", {"SIZE": 32}, None),
        ("by size", {"SIZE": 48}, "tl.arange(0, SIZE)"),
    ],
)
def test_a_variant_that_compiles_does_not_vouch_for_one_that_does_not(fault, change, line):
    for _ in range(2):
        assert launch_faulty(fault).not_compiled is None
        with pytest.raises(DoesNotCompileError, match=line and line_of(__file__, line)):
            launch_faulty(fault, **change)


def test_a_plain_function_is_refused_each_time():
    @triton.jit
    def kernel(out):
        tl.store(out, plain_function(1))

    for dtype in (torch.float32, torch.int32):
        with pytest.raises(DoesNotCompileError, match="plain_function"):
            launch(kernel, torch.zeros(1, dtype=dtype))


def test_sizes_and_warps_share_one_check_and_so_do_workers(asked):
    for size, n, warps in [(16, 2, 1), (32, 16, 4), (128, 7, 8)]:
        launch_faulty("by size", SIZE=size, n=n, num_warps=warps)
        start_afresh()
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("@triton.jit\ndef width(x):\n    return tl.arange(0, {})", 4, 3),
        ("N = tl.constexpr({})\n@triton.jit\ndef width(x):\n    return tl.arange(0, N)", 4, 3),
        ("T = tl.{}\n@triton.jit\ndef width(x):\n    return tl.exp(x.to(T))", "float32", "int8"),
    ],
)
def test_an_edit_to_a_helpers_module_meets_no_stale_pass(tmp_path, text, before, after):
    def launch_with(value):
        start_afresh()
        file = tmp_path / "helpers.py"
        file.write_text(f"import triton\nimport triton.language as tl\n{text.format(value)}\n")
        helpers = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("edited_helpers", file)
        )
        exec(compile(file.read_text(), file, "exec"), vars(helpers))

        @triton.jit
        def kernel(n):
            if n < 0:
                helpers.width(n)

        launch(kernel, 2)

    launch_with(before)
    with pytest.raises(DoesNotCompileError, match=r"helpers\.py"):
        launch_with(after)


@triton.jit
def multiply(source, out, K: tl.constexpr, STEPS: tl.constexpr = 1, DTYPE: tl.constexpr = None):
    rows, inner = tl.arange(0, 64), tl.arange(0, K)
    total = tl.zeros([64, 64], tl.float32)
    for step in range(STEPS):
        tile = tl.load(source + (step * 64 + rows[:, None]) * K + inner)
        other = tl.load(source + (step * K + inner[:, None]) * 64 + rows)
        if DTYPE is not None:
            tile, other = tile.to(DTYPE), other.to(DTYPE)
        total += tl.dot(tile, other)
    tl.store(out + rows[:, None] * 64 + rows, total)


def launch_multiply(k, dtype=torch.float16, shift=0, **options):
    source = torch.zeros(2**18, dtype=dtype)[shift:]
    return launch(multiply, source, torch.zeros(64, 64), k, **options)


def test_without_a_target_what_only_amd_compiles_passes_with_a_note():
    assert "K >= 32" in launch_multiply(16, torch.float8_e5m2).not_compiled
    assert launch_multiply(32, torch.float8_e5m2).not_compiled is None


def test_a_wide_dot_does_not_vouch_for_a_thin_one():
    launch_multiply(32, torch.float8_e5m2)
    assert "K >= 32" in launch_multiply(16, torch.float8_e5m2).not_compiled


def test_with_a_target_the_front_end_is_that_gpus():
    assert launch_multiply(32, torch.float8_e4m3fn).not_compiled is None
    with pytest.raises(DoesNotCompileError, match=r"for sm_80: .*fp8e4nv not supported"):
        launch_multiply(32, torch.float8_e4m3fn, arch="sm_80")


def test_a_kernel_with_amds_options_goes_to_amds_front_end():
    assert launch_faulty("none", waves_per_eu=2).not_compiled is None
    assert "only AMD" in launch_faulty("none", waves_per_eu=2, arch="sm_90").not_compiled
    with pytest.raises(DoesNotCompileError, match="Break"):
        launch_faulty("break", waves_per_eu=2, arch="sm_90")


def test_whether_a_launch_fits_does_not_depend_on_those_before_it():
    pipelined = {"arch": "sm_86", "STEPS": 8, "num_stages": 4}
    for _ in range(2):
        launch_multiply(256, shift=1, **pipelined)  # Unaligned loads are not pipelined.
        launch_multiply(256, **pipelined | {"STEPS": 1})
        with pytest.raises(OutOfResources, match="shared memory"):
            launch_multiply(256, **pipelined)


def test_a_launch_that_is_not_assembled_says_so_and_still_meets_the_front_end(asked):
    with recording(LaunchLog(target=TARGETS["sm_90"], assembles=False)) as log:
        out = torch.zeros(16)
        faulty[(1,)](out, 2, out, "none", 64)
        with pytest.raises(DoesNotCompileError, match="Break"):
            faulty[(1,)](out, 2, out, "break", 64)
    assert "whether it fits" in log.not_compiled
    assert not any(request.is_full for request in asked)


def test_warmup_finds_what_does_not_fit_only_when_the_kernel_is_loaded():
    with recording(LaunchLog(target=TARGETS["sm_86"])):
        compiled = multiply.warmup(torch.float16, torch.float32, 256, 8, num_stages=4, grid=(1,))
        with pytest.raises(OutOfResources, match="shared memory"):
            compiled._init_handles()


def test_descriptors_that_a_kernel_makes_need_an_allocator():
    @triton.jit
    def kernel(out):
        rows = tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16])
        rows.store([0, 0], tl.full([16, 16], 1.0, tl.float32))

    out = torch.zeros(256)

    def without_and_with():
        with pytest.raises(RuntimeError, match="no allocator was set"):
            launch(kernel, out, arch="sm_90")
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
        launch(kernel, out, arch="sm_90")

    contextvars.Context().run(without_and_with)
    assert out.all()


def test_an_autotuner_passes_over_an_assertion_that_no_program_reaches():
    @triton.autotune([triton.Config({"STEP": step}) for step in (32, 64)], key=[])
    @triton.jit
    def kernel(out, STEP: tl.constexpr):
        tl.atomic_add(out, STEP)
        if tl.program_id(0) > 0:
            tl.static_assert(STEP > 32, "too small")

    out = torch.zeros(1)
    launch(kernel, out)
    assert out.item() == 64
    with pytest.raises(StaticAssertionError, match="too small"):
        launch(kernel.fn, out, 32)


class Mode(enum.Enum):
    FIRST = 1


@triton.jit
def ignore(ANY: tl.constexpr):
    pass


def test_a_constant_of_the_users_own_class_is_sent_by_value():
    assert launch(ignore, Mode.FIRST).not_compiled is None


def test_what_cannot_be_sent_to_the_compiler_is_noted():
    assert "cannot pickle" in launch(ignore, threading.Lock()).not_compiled


def test_the_front_end_needs_no_torch():
    compile_client._server.cache_clear()
    launch_faulty("none")
    server = psutil.Process(compile_client._server(psutil.Process().pid).pid)
    libraries = " ".join(each.path for each in server.memory_maps())
    assert ("libtriton" in libraries, "libtorch" in libraries) == (True, False)
