"""Runs a launch's programs in the interpreter, with arguments typed as the compiler types them,
errors that name the kernel, and device queries that need no GPU."""

import bdb
import dataclasses
import functools
import inspect
import itertools
import linecache
import math
import operator
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import TensorHandle

from tritonbench_attn.emulator.repairs import branches, pointers
from tritonbench_attn.emulator.repairs.call import CONSTANT, Argument, Call
from tritonbench_attn.emulator.repairs.faults import KernelFaultError
from tritonbench_attn.emulator.repairs.floats import handle_of
from tritonbench_attn.emulator.repairs.races import Races
from tritonbench_attn.emulator.stand_in import StandInDriver
from tritonbench_attn.errors import InterpreterLimitError, NeedsGpuError, UsageError, summarize
from tritonbench_attn.launches import autotuning, launch_log
from tritonbench_attn.launches.autotuning import StaticAssertionError
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.user_code.frames import is_users

before_first_launch: list[Callable[[], None]] = []
_distrust: str | None = None  # why this Triton's interpreter may not be used


class UnexpectedError(InterpreterError):  # type: ignore[misc]
    """The interpreter raised, and only the compiler can say whether the kernel is to blame."""

    construct = ""  # what the kernel was doing, for an InterpreterLimitError


def is_host_memory(argument: str, tensor: Any) -> bool:
    """Whether the interpreter can use a tensor where it is. The virtual GPU has its own answer."""
    return bool(tensor.device.type == "cpu")


class Launch(interpreter.GridExecutor):  # type: ignore[misc]
    """One launch of a kernel: its programs run in turn."""

    count = 0

    @staticmethod
    def prepare() -> None:
        """Makes the repairs that wait for a first launch, and raises if any repair has failed."""
        while before_first_launch and not _distrust:
            before_first_launch.pop(0)()
        if _distrust:
            raise RuntimeError(
                f"the interpreter of triton {triton.__version__} cannot be trusted: {_distrust}. "
                "Install triton 3.6 or 3.8, or run on a GPU"
            )

    def __init__(self, call: Call) -> None:
        self._call = call
        self.fn = call.kernel.rewrite()

    def __call__(self, sizes: tuple[int, ...]) -> None:
        Launch.count += 1
        given = self._call.values
        if all(map(self._needs_no_copy, self._call.arguments)):
            self._run(sizes, given)
        else:
            _, copies = self._init_args_hst((), given)
            self._run(sizes, copies)
            self._restore_args_dev((), (), given, copies)

    def _needs_no_copy(self, argument: Argument) -> bool:
        is_descriptor = argument.type.startswith("tensordesc")
        tensor = argument.value.base if is_descriptor else argument.value
        if not hasattr(tensor, "data_ptr"):
            return True
        name = f"{self.fn.__name__}: argument `{argument.name}`"
        if tensor.device.type == "meta":
            raise ValueError(f"{name} is on the meta device")
        return is_host_memory(name, tensor)

    def _run(self, sizes: tuple[int, ...], given: dict[str, Any]) -> None:
        call = dataclasses.replace(self._call, values=given)
        args = inspect.BoundArguments(_signature(self.fn), call.map(_typed)).args
        builder = interpreter.interpreter_builder
        builder.set_grid_dim(*sizes)
        builder.options = dataclasses.replace(builder.options, debug=call.options["debug"])
        log = launch_log.active
        races = Races(self.fn.__name__) if log and math.prod(sizes) > 1 else None
        pointers.begin_launch(self.fn, races)
        branches.begin_launch()
        try:
            with np.errstate(all="ignore"):  # A GPU overflows and makes NaN in silence.
                for program in itertools.product(*map(range, sizes)):
                    builder.set_grid_idx(*program)
                    if races:
                        races.begin(program)
                    self.fn(*args)
        except (bdb.BdbQuit, UsageError, NeedsGpuError, MemoryError):
            raise
        except Exception as error:
            raise _explained(error, self.fn.__name__) from error
        finally:
            pointers.end_launch()
        if log and races:
            log.race = log.race or races.found


def _explained(error: Exception, kernel: str) -> Exception:
    builder = interpreter.interpreter_builder
    if isinstance(error, AttributeError) and error.obj is builder:
        error = NotImplementedError(error.name)
    if isinstance(error, NotImplementedError):
        return InterpreterLimitError(f"{kernel}, which uses {error},")
    where = f"{kernel}, program {builder.grid_idx}"
    if isinstance(error, KernelFaultError | StaticAssertionError):
        return type(error)(f"{where}: {error}")
    unexpected = UnexpectedError(f"{where}: {error!r}")
    unexpected.construct = f"{kernel}, which uses {_last_line(error)} ({summarize(error, 120)}),"
    return unexpected


def _last_line(error: Exception) -> str:
    """Returns the source and place of the kernel's line that raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    frame, line = next((each for each in reversed(frames) if is_users(each[0])), frames[-1])
    file = frame.f_code.co_filename
    return f"`{linecache.getline(file, line).strip()}` at {file}:{line}"


_signature = functools.cache(inspect.signature)


def _typed(argument: Argument) -> Any:
    """Makes an argument a value of the type that the compiler gives it."""
    value = argument.value
    if argument.type == CONSTANT:
        return value.value if isinstance(value, tl.constexpr) else value
    if argument.type.startswith("tensordesc"):
        descriptor = interpreter._implicit_cvt(value)
        pointers.bind(descriptor.handle.base, argument.name, value.base)
        return descriptor
    dtype = tl.str_to_ty(argument.type, None)
    if dtype.is_floating():
        return tl.tensor(handle_of([float(value)], dtype), dtype)
    if not dtype.is_ptr():
        return tl.tensor(handle_of([operator.index(value)], dtype), dtype)
    is_tensor = hasattr(value, "data_ptr")
    address = value.data_ptr() if is_tensor else value or 0
    handle = TensorHandle(np.array([address], np.uint64), dtype)
    if is_tensor:
        pointers.bind(handle, argument.name, value)
    return tl.tensor(handle, dtype)


def refuse(why: str) -> None:
    """Makes every launch fail, since a wrong verdict is worse than none."""
    global _distrust
    _distrust = why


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
    warnings.filterwarnings("ignore", "All-NaN", module=interpreter.__name__)
    autotuning.install()
    _install_driver()
