"""Makes a process into a worker, in two steps: its imports, and then its device."""

import gc
import importlib
from typing import TYPE_CHECKING

from tritonbench_attn.config import Config
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.process.watch import Watch

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session


def import_modules(config: Config) -> None:
    """Imports torch and the harness's own modules, which touches no real GPU."""
    gc.disable()  # collecting while torch loads takes a fifth of the time, and frees little
    if config.arch:
        virtual_gpu.install(TARGETS[config.arch], interprets=config.interpret)
    for module in ("tritonbench_attn.process.session", *config.worker_modules):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def open_session(config: Config, watch: Watch) -> "Session":
    from tritonbench_attn.process.session import Session

    return Session(config, watch)
