"""Compiles the launches that a real host wrapper makes, for a GPU that need not be here.

Going through the wrapper matters: Triton specialises a kernel on its arguments' values and
alignment, and a kernel compiled without them is a different one.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tritonbench_attn.emulator.stand_in import StandInDriver
from tritonbench_attn.launches.autotuning import run_only, surviving
from tritonbench_attn.launches.targets import Target
from tritonbench_attn.problem import digest


@dataclass(frozen=True)
class Launch:
    compiled: Any  # a triton CompiledKernel
    grid: tuple[int, ...]
    config: dict[str, Any]  # the constants that the autotuner chose, if there is one
    is_first_config: bool


@contextlib.contextmanager
def compile_launches(
    target: Target, *, all_configs: bool = True, is_virtual: bool = False
) -> Iterator[list[Launch]]:
    """Makes each launch inside the block compile its kernel, and not run it.

    An autotuned kernel compiles every configuration that survives pruning, or only the first.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("a process that interprets Triton cannot compile it")
    recorder = _Recorder(all_configs)
    patches: list[tuple[Any, str, Any]] = [
        (driver, "_active", StandInDriver(target)),
        (JITFunction, "run", lambda *args, **kwargs: recorder.compile(*args, **kwargs)),
        (Autotuner, "run", lambda *args, **kwargs: recorder.each_config(*args, **kwargs)),
    ]
    if not is_virtual:
        patches += _torch_answers(target)
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield recorder.launches


@contextlib.contextmanager
def compile_steered_launches() -> Iterator[None]:
    """On a virtual GPU, makes each launch only compile, in the configuration that its log picks."""
    run = JITFunction.run

    def compile_only(kernel: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return run(kernel, *args, warmup=True, **kwargs)

    with mock.patch.object(JITFunction, "run", compile_only):
        yield


@contextlib.contextmanager
def only_unclaimed(claims: Path) -> Iterator[None]:
    """Leaves out each compile that another process has claimed by a file in this folder."""
    compile_kernel = JITFunction._do_compile

    def compile_if_first(kernel: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            (claims / digest(f"{kernel.cache_key} {key}".encode())).touch(exist_ok=False)
        except FileExistsError:
            return None
        return compile_kernel(kernel, key, *args, **kwargs)

    with mock.patch.object(JITFunction, "_do_compile", compile_if_first):
        yield


class _Recorder:
    def __init__(self, all_configs: bool) -> None:
        self.launches: list[Launch] = []
        self._all_configs = all_configs
        self._run, self._run_tuner = JITFunction.run, Autotuner.run
        self._config: tuple[dict[str, Any], bool] = ({}, True)

    def compile(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = self._run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if compiled is None:  # another process has claimed it
            return None
        if not warmup and all(compiled.hash != seen.compiled.hash for seen in self.launches):
            if callable(grid):
                bound = kernel.signature.bind_partial(*args)
                bound.apply_defaults()
                grid = grid(bound.arguments | kwargs)
            self.launches.append(Launch(compiled, tuple(map(int, grid)), *self._config))
        return compiled

    def each_config(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled: list[tuple[Any, Any]] = []
        for config in surviving(tuner, args, kwargs).values():
            self._config = (config.kwargs, not compiled)
            try:
                compiled.append((config, run_only(config, self._run_tuner, tuner, *args, **kwargs)))
            except CompileTimeAssertionFailure as error:  # The autotuner passes over these too.
                failure = error
            finally:
                self._config = ({}, True)
            if compiled and not self._all_configs:
                break
        if not compiled:
            raise failure
        tuner.best_config, first = compiled[0]
        return first


def _torch_answers(target: Target) -> list[tuple[Any, str, Any]]:
    """Returns patches for what wrappers commonly ask torch, where no virtual GPU answers."""
    major, minor = target.capability
    properties = SimpleNamespace(
        name=target.example,
        major=major,
        minor=minor,
        multi_processor_count=target.multiprocessors,
        shared_memory_per_block_optin=target.shared_bytes,
        warp_size=target.warp_size,
    )
    return [
        (torch.Tensor, "is_cuda", property(lambda _: True)),
        (torch.cuda, "get_device_capability", lambda *_, **__: target.capability),
        (torch.cuda, "get_device_properties", lambda *_, **__: properties),
        (torch.cuda, "get_device_name", lambda *_, **__: target.example),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "set_device", lambda _: None),
        (torch.cuda, "device", _AnyDevice),
    ]


class _AnyDevice(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()
