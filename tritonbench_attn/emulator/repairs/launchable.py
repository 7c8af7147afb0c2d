"""Asks a second process whether an interpreted launch would compile, and fit the GPU.

One process cannot both interpret and compile. So the launch is sent as it is: its functions by
value, as the user's modules may need a GPU to be imported, and its tensors without their data.
"""

import functools
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Hashable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from tritonbench_attn.emulator import compile_server
from tritonbench_attn.emulator.compile_server import Answer
from tritonbench_attn.emulator.pickling import reduce_kernel
from tritonbench_attn.errors import summarize
from tritonbench_attn.launches import autotuning
from tritonbench_attn.launches.launch_log import LaunchLog
from tritonbench_attn.launches.targets import Target

_OPTIONS = ("num_warps", "num_stages", "num_ctas")
_AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
_FOR_KERNELS = (InterpretedFunction, JITCallable, tl.constexpr, tl.dtype, ModuleType)

_fitting: dict[Hashable, list[dict[str, int]]] = {}
_too_large: dict[Hashable, tuple[int, int, str]] = {}


class DoesNotCompileError(Exception):
    pass


def require_launchable(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], log: LaunchLog
) -> None:
    """Raises what a launch on `log.target` would. A tile fits if a larger one did."""
    assert log.target is not None
    # --arch has no AMD GPU, so this is the only way to check a kernel that is written for one.
    if foreign := sorted(_AMD_OPTIONS.intersection(kwargs).difference(kernel.arg_names)):
        log.not_compiled = f"whether {kernel.__name__} compiles (only AMD GPUs take {foreign[0]})"
        return
    config = (kernel.fn, autotuning.running, log.size, *map(kwargs.get, _OPTIONS))
    # Host code may pick its tile by the length, or catch OutOfResources and try a smaller one.
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    sizes = {name: given[name] for name in _constants(kernel) if _is_tile(given.get(name))}
    tile = (config, *sizes.items())
    fitting = _fitting.setdefault(config, [])
    fits = any(_is_covered(sizes, larger) for larger in fitting)
    if tile not in _too_large and not fits:
        answer = _ask(log.target, kernel, args, kwargs)
        if answer.does_not_assemble:
            raise PTXASError(answer.error)
        if answer.error:
            raise DoesNotCompileError(f"{kernel.__name__}, for {log.target.name}: {answer.error}")
        if answer.unreadable:
            log.not_compiled = f"whether {kernel.__name__} compiles ({answer.unreadable})"
        if answer.too_large:
            _too_large[tile] = answer.too_large
        elif not answer.fails_assertion:  # the interpreter will meet that too
            fitting.append(sizes)
    if tile in _too_large:
        raise OutOfResources(*_too_large[tile])


@functools.cache
def _constants(kernel: Any) -> list[str]:
    return [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]


def _is_tile(value: object) -> bool:
    return type(value) is int and value >= 16 and value.bit_count() == 1


def _is_covered(sizes: dict[str, int], larger: dict[str, int]) -> bool:
    """Whether a larger tile that fits vouches for this one. A side too thin for tl.dot does not."""
    return sizes.keys() == larger.keys() and all(sizes[name] <= larger[name] for name in sizes)


def _ask(target: Target, *launch: object) -> Answer:
    request = io.BytesIO()
    try:
        _Pickler(request).dump(launch)
    except Exception as error:
        return Answer(unreadable=summarize(error))
    server = _server(target)
    assert server.stdin and server.stdout
    try:
        pickle.dump(request.getvalue(), server.stdin)
        server.stdin.flush()
        answer: Answer = pickle.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        return Answer(error=f"the compiler died, with exit code {server.wait()}")
    return answer


@functools.cache
def _server(target: Target) -> "subprocess.Popen[bytes]":
    """Starts the compiling process, which ends when its input closes."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", compile_server.__name__, target.name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and not _is_shared(value.__name__):
            kept = {name: each for name, each in vars(value).items() if _is_for_kernels(each)}
            return ModuleType, (value.__name__,), kept
        if hasattr(type(value), "data_ptr") and not isinstance(value, type):
            return compile_server.hollow_tensor, (value.dtype, value.data_ptr() % 16)
        if name := _name_in_triton(value):
            return compile_server.find, name
        return reduce_kernel(value) or super().reducer_override(value)


def _is_shared(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("triton", "torch", "numpy") or package in sys.stdlib_module_names


def _is_for_kernels(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.startswith("triton")
    return isinstance(value, _FOR_KERNELS) or bool(_name_in_triton(value))


def _name_in_triton(value: Any) -> tuple[str, str] | None:
    """Returns the module and name of one of Triton's own functions, or None for any other."""
    if not isinstance(value, FunctionType | InterpretedFunction | JITCallable):
        return None
    for module in (tl, libdevice):
        if name := next((name for name, each in vars(module).items() if each is value), None):
            return module.__name__, name
    function = getattr(value, "fn", value)
    if str(function.__module__).startswith("triton.") and "<" not in function.__qualname__:
        return function.__module__, function.__qualname__
    return None
