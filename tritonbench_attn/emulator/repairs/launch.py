"""Launching in the interpreter: arguments typed as the compiler types them, errors that name the
kernel, and autotuning and device queries that need no GPU."""

import functools
import inspect
import itertools
import math
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonbench_attn.emulator.repairs import pointers
from tritonbench_attn.emulator.repairs.floats import handle_of
from tritonbench_attn.emulator.repairs.races import Allocation, Races
from tritonbench_attn.emulator.stand_in import StandInDriver
from tritonbench_attn.errors import InterpreterLimitError, NeedsGpuError
from tritonbench_attn.launches import autotuning, launch_log
from tritonbench_attn.launches.autotuning import StaticAssertionError
from tritonbench_attn.launches.targets import TARGETS

before_first_launch: list[Callable[[], None]] = []


def is_host_memory(argument: str, tensor: Any) -> bool:
    """Whether the interpreter can use a tensor where it is. The virtual GPU has its own answer."""
    return bool(tensor.device.type == "cpu")


class Launch(interpreter.GridExecutor):  # type: ignore[misc]
    """One launch of a kernel: its programs run in turn."""

    count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        while before_first_launch:
            before_first_launch.pop(0)()
        if interpreter.GridExecutor is not Launch:  # The self-test has just refused this Triton.
            interpreter.GridExecutor()
        Launch.count += 1
        kwargs = {name: value for name, value in kwargs.items() if name in self.arg_names}
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        bound = _signature(self.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        grid = self.grid(given) if callable(self.grid) else self.grid
        if all(self._needs_no_copy(name, value) for name, value in given.items()):
            self._run(grid, given)
        else:
            _, copies = self._init_args_hst((), given)
            self._run(grid, copies)
            self._restore_args_dev((), (), given, copies)

    def _needs_no_copy(self, name: str, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(self._needs_no_copy(name, item) for item in value)
        tensor = value.base if isinstance(value, TensorDescriptor) else value
        if not hasattr(tensor, "data_ptr"):
            return True
        argument = f"{self.fn.__name__}: argument `{name}`"
        if tensor.device.type == "meta":
            raise ValueError(f"{argument} is on the meta device")
        return is_host_memory(argument, tensor)

    def _run(self, grid: Any, given: dict[str, Any]) -> None:
        allocations: list[Allocation] = []
        arguments = {
            name: value if name in self.constexprs else _typed(name, value, allocations)
            for name, value in given.items()
        }
        sizes = (*map(int, grid), 1, 1)[:3]
        builder = interpreter.interpreter_builder
        builder.set_grid_dim(*sizes)
        log = launch_log.active
        races = Races(self.fn, allocations) if log and math.prod(sizes) > 1 else None
        pointers.begin_launch(self.fn, races)
        try:
            with np.errstate(all="ignore"):  # A GPU overflows and makes NaN in silence.
                for program in itertools.product(*map(range, sizes)):
                    builder.set_grid_idx(*program)
                    if races:
                        races.begin(program)
                    self.fn(**arguments)
        except Exception as error:
            raise _noted(_explained(error, self.fn.__name__)) from error
        finally:
            pointers.end_launch()
        if log and races:
            log.race = log.race or races.found


def _noted(error: Exception) -> Exception:
    if isinstance(error, NeedsGpuError) and launch_log.active:
        launch_log.active.needs_gpu = error
    return error


def _explained(error: Exception, kernel: str) -> Exception:
    builder = interpreter.interpreter_builder
    if isinstance(error, AttributeError) and error.obj is builder:
        error = NotImplementedError(error.name)
    if isinstance(error, NeedsGpuError):
        return error
    if isinstance(error, NotImplementedError):
        return InterpreterLimitError(f"{kernel}, which uses {error},")
    where = f"{kernel}, program {builder.grid_idx}"
    if isinstance(error, pointers.OutOfBoundsError | StaticAssertionError):
        return type(error)(f"{where}: {error}")
    explained: Exception = InterpreterError(f"{where}: {error!r}")
    return explained


_signature = functools.cache(inspect.signature)


def _typed(name: str, value: Any, allocations: list[Allocation]) -> Any:
    """Types an argument as the compiler would. The interpreter alone leaves a float untyped."""
    if isinstance(value, tuple):
        items = [_typed(name, item, allocations) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, bool | float):
        dtype = tl.int1 if isinstance(value, bool) else tl.float32
        return tl.tensor(handle_of([value], dtype), dtype)
    typed = interpreter._implicit_cvt(value)
    if isinstance(value, TensorDescriptor):
        allocations.append(pointers.bind(typed.handle.base, name, value.base))
    elif hasattr(value, "data_ptr"):
        allocations.append(pointers.bind(typed.handle, name, value))
    return typed


def refuse(why: str) -> None:
    """Makes every launch fail, since a wrong verdict is worse than none."""

    def fail(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"the interpreter of triton {triton.__version__} cannot be trusted: {why}. "
            "Install triton 3.6 or 3.8, or run on a GPU"
        )

    interpreter.GridExecutor = fail


def _static_assert(condition: Any, msg: str = "") -> None:
    if not condition:
        raise StaticAssertionError(f"static assertion failed. {msg}")


def _install_compiling() -> None:
    interpret, compile_and_run = interpreter.InterpretedFunction.run, JITFunction.run

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        log = launch_log.active
        if log and log.target and not warmup and not pointers.is_generated(kernel.fn):
            from tritonbench_attn.emulator.repairs.launchable import require_launchable

            require_launchable(kernel, args, kwargs, log)
        return interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def run_uninterpreted(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kernel.is_gluon():
            raise _noted(InterpreterLimitError(f"the Gluon kernel {kernel.__name__}"))
        return compile_and_run(kernel, *args, **kwargs)

    interpreter.InterpretedFunction.run, JITFunction.run = run, run_uninterpreted


def _patch_language() -> None:
    """Patches `tl` once and for all. Triton would do it at every call of a helper function."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.static_assert = tl.core.static_assert = _static_assert
    # Triton 3.6 converts a one-element array with int(), which numpy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)


def _install_driver() -> None:
    """Answers as an A100 if there is no GPU, since kernels' modules ask as they are imported."""
    drivers: Any = sys.modules["triton.runtime.driver"]
    create = drivers._create_driver

    def real_or_stand_in() -> Any:
        try:
            return create()
        except RuntimeError:
            return StandInDriver(TARGETS["sm_80"])

    drivers._create_driver = real_or_stand_in


def install() -> None:
    interpreter.GridExecutor = Launch
    before_first_launch.append(_patch_language)
    warnings.filterwarnings("ignore", "All-NaN", module=interpreter.__name__)
    autotuning.install()
    _install_compiling()
    _install_driver()
