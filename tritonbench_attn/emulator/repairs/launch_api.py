"""`kernel[grid](...)`, `kernel.warmup(...)` and what they return, as strict as on a GPU."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from tritonbench_attn.emulator.repairs import branches
from tritonbench_attn.emulator.repairs.call import Call, bind, is_generated
from tritonbench_attn.emulator.repairs.faults import KernelFaultError
from tritonbench_attn.emulator.repairs.launch import Launch, UnexpectedError
from tritonbench_attn.emulator.repairs.launchable import Checks
from tritonbench_attn.errors import InterpreterLimitError, NeedsGpuError
from tritonbench_attn.launches import launch_log
from tritonbench_attn.launches.autotuning import StaticAssertionError
from tritonbench_attn.tracing import recorder

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)  # along each axis of a grid
_MOST_THREADS = 1024
_OF_MACHINE_CODE = (
    *("asm", "function", "hash", "kernel", "launch_metadata", "metadata", "metadata_group"),
    *("module", "n_max_threads", "n_regs", "n_spills", "packed_metadata", "run", "src"),
)


class InterpretedKernel:
    """Stands in for Triton's CompiledKernel: it can be launched, but has no machine code."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.name = call.name

    def _init_handles(self) -> None:
        """Raises OutOfResources if the GPU could not load the kernel."""
        _require_loadable(self._call, _checks(self._call))

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        self._init_handles()

        @_noting_limits
        def launch(*args: Any, stream: Any = None) -> None:
            if len(grid) < 3:
                raise IndexError(f"the compiled kernel {self.name} needs a grid of three sizes")
            _launch(self._call.with_values(args), grid)

        return launch

    def __getattr__(self, name: str) -> Any:
        if name in _OF_MACHINE_CODE:
            raise _noted(InterpreterLimitError(f"`{name}` of the compiled kernel {self.name}"))
        raise AttributeError(f"a compiled kernel has no attribute {name!r}")


def _noted(error: NeedsGpuError) -> NeedsGpuError:
    """Puts a limit in the log, in case the backend catches it."""
    if launch_log.active:
        launch_log.active.needs_gpu = error
    return error


def _noting_limits(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except NeedsGpuError as error:
            _noted(error)
            raise

    return noting


@recorder.paused()
@_noting_limits
def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> InterpretedKernel:
    Launch.prepare()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    call = bind(kernel, args, kwargs)
    if not warmup:
        _launch(call, grid)
    elif checks := _checks(call):
        checks.require_compiles()
        checks.require_assembles()
    return InterpretedKernel(call)


def _checks(call: Call) -> Checks | None:
    """Returns the compiler's checks of a call, if it is to have any."""
    log = launch_log.active
    if log is None or is_generated(call.kernel.fn):
        return None
    if log.is_debugging:
        log.not_compiled = "whether its kernels compile (they may hold a breakpoint)"
        return None
    return Checks(call, log)


def _launch(call: Call, grid: Any) -> None:
    checks = _checks(call)
    if checks:
        checks.require_variant_compiles()
        checks.require_assembles()
    _require_loadable(call, checks)
    sizes = _grid_sizes(call, grid(dict(call.values)) if callable(grid) else grid)
    if checks is None:
        Launch(call)(sizes)
    elif math.prod(sizes) == 0:  # No program shows which branches it takes.
        checks.require_compiles()
        Launch(call)(sizes)
    else:
        checks.require_allocator()
        _interpret_checked(call, sizes, checks)


def _interpret_checked(call: Call, sizes: tuple[int, ...], checks: Checks) -> None:
    """Interprets a call, and has the compiler see any new branch and settle any surprise."""
    try:
        Launch(call)(sizes)
    except UnexpectedError as error:
        if checks.require_compiles():
            raise InterpreterLimitError(error.construct) from error
        raise
    except (NeedsGpuError, KernelFaultError, StaticAssertionError):
        checks.require_compiles()
        raise
    checks.require_variant_compiles(branches.taken())


def _require_loadable(call: Call, checks: Checks | None) -> None:
    if checks:
        checks.require_fits()
    threads = (call.options.get("num_warps") or 4) * (checks.warp_size if checks else 32)
    if threads > _MOST_THREADS:
        raise OutOfResources(threads, _MOST_THREADS, "threads")


def _grid_sizes(call: Call, grid: Any) -> tuple[int, ...]:
    """Returns a grid's three sizes, or raises if it cannot be launched. Triton ignores a fourth."""
    try:
        given = [grid[0], *(grid[axis] for axis in range(1, min(len(grid), 3)))]
        sizes = (*map(operator.index, given), 1, 1)[:3]
    except (TypeError, IndexError):
        raise TypeError(f"{call.name}: a grid is one to three integers, not {grid!r}") from None
    if math.prod(sizes) <= 0:  # Triton does not go on to CUDA.
        return (0, 1, 1)
    blocks = (sizes[0] * (call.options.get("num_ctas") or 1), *sizes[1:])
    for axis, (size, most) in enumerate(zip(blocks, _MOST_PROGRAMS, strict=True)):
        if not 0 < size <= most:
            raise RuntimeError(
                f"{call.name}: CUDA refuses the grid {sizes}, as axis {axis} takes 1 to {most:,} "
                "programs"
            )
    return sizes


def install() -> None:
    compile_and_run = JITFunction.run

    def run_uninterpreted(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kernel.is_gluon():
            raise _noted(InterpreterLimitError(f"the Gluon kernel {kernel.__name__}"))
        return compile_and_run(kernel, *args, **kwargs)

    interpreter.InterpretedFunction.run, JITFunction.run = _run, run_uninterpreted
