"""How many kernels Triton compiles while the default gate checks our backends on sm_90.

    python benchmarks/gate_compiles.py [triton_flash] [triton_flash_tma] [triton_decode]

It needs no GPU. Every trial makes its calls on CPU tensors, and each launch goes as far as Triton's
own cache key, so nothing is compiled or run. It exits 1 if a target is missed.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.emulator.compiling import compile_launches
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.probes import device, stream
from tritonbench_attn.gate import attempts
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.gate.trial import BaseScope
from tritonbench_attn.launches import autotuning
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, call_once
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.verify.verifier import Examination, raised

MOST_COMPILES = {"triton_flash": 150, "triton_flash_tma": 150, "triton_decode": 150}


@contextlib.contextmanager
def cache_keys() -> Iterator[set[tuple[str, str]]]:
    """Inside the block, a launch adds its kernel's name and cache key, and does nothing else."""
    keys = set()

    def note(kernel: Any, key: str, *_: Any) -> None:
        keys.add((kernel.__name__, key))

    autotuning.install()
    run, tune = JITFunction.run, Autotuner.run  # `run` returns early if it gets no kernel.
    with (
        compile_launches(TARGETS["sm_90"]),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(Autotuner, "run", tune),
        mock.patch.object(JITFunction, "_do_compile", note),
    ):
        yield keys


def make_calls(attempt: Attempt, evidence: Evidence, *_: object) -> Examination:
    """Unlike the gate, it goes on after a wrong answer, as a correct kernel's trial would."""
    try:
        with attempt.switches():
            collections.deque(evidence, maxlen=0)
    except NotApplicable as error:
        return raised(Examination(), error)
    return Examination([Finding("out", "pass", "not judged")])


def count(name: str) -> bool:
    """The probes `device` and `stream` need a GPU, and launch what one plain call does."""
    with (
        cache_keys() as keys,
        mock.patch.object(attempts, "verify", make_calls),
        mock.patch.object(BaseScope, "has_real_gpu", True),
        mock.patch.object(device, "off_the_default_device", call_once),
        mock.patch.multiple(stream, behind_a_slow_producer=call_once, replayed=call_once),
    ):
        rows = drive(BACKENDS[name], torch.device("cpu"), CheckConfig()).rows()
        trials = sum(row.status != "skipped" for row in rows)
    kernels = collections.Counter(kernel for kernel, _ in keys)
    parts = ", ".join(f"{n} {kernel}" for kernel, n in sorted(kernels.items()))
    target = MOST_COMPILES[name]
    print(f"{name}: {len(keys)} compiles for {trials} trials ({parts}); the target is {target}")
    return len(keys) <= target


if __name__ == "__main__":
    load_installed_plugins()
    met = [count(name) for name in sys.argv[1:] or MOST_COMPILES]
    sys.exit(0 if all(met) else 1)
