"""`check` and `benchmark`: the two commands as functions, for test suites and notebooks."""

import contextlib
import dataclasses
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.config import PROGRAM, CheckConfig
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.errors import UsageError, unknown, warn
from tritonbench_attn.families.softmax.case import DTYPE_BYTES, Case
from tritonbench_attn.families.softmax.signatures import autograd_class
from tritonbench_attn.gate import check as checking
from tritonbench_attn.gate.catalog import Outline
from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.launches.targets import virtual_architecture
from tritonbench_attn.problem import Mode
from tritonbench_attn.process.caller.exporting import (
    importable_spec,
    missing_from_files,
    worker_spec,
)
from tritonbench_attn.progress import log
from tritonbench_attn.report.gate_text import render_gate
from tritonbench_attn.report.text import VIRTUAL_NOTICE
from tritonbench_attn.results.complaints import check_complaints
from tritonbench_attn.results.frame import load_results
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.row import Row
from tritonbench_attn.workloads.case_options import flag_of
from tritonbench_attn.workloads.workload import DEFAULT_OP, Problem, Workload

if TYPE_CHECKING:
    import pandas as pd

_T = TypeVar("_T")
_Gated = tuple[list[Row], Outline | None, Coverage, list[Cause]]
_TRITON_WANTS_A_GPU = re.compile("active drivers|cannot be accessed from Triton")
# These print, or write other files, which the DataFrame stands in for.
_ONLY_ON_THE_COMMAND_LINE = (
    *("dry_run", "plot", "csv", "output", "output_json", "output_dir", "max_slowdown"),
    *("list_backends", "list_metrics", "help", "version", "format"),
)
_REPEATED = (
    "plugin",
    "kernel",
    "model",
    "shapes",
    "inputs",
    "suite",
    "case",
    "config",
    "slurm_option",
)


def benchmark(
    *kernels: Callable[..., Any] | str, cases: Iterable[Case] = (), **flags: Any
) -> "pd.DataFrame":
    """Check and time backends, as `tritonbench-attn run` does. Returns the rows of `load_results`.

    A wrong answer, a crash or a hang is a row. Bad arguments raise UsageError.

    kernels: functions, "file.py:function" strings, and names of backends. Each function runs in a
        process of its own, as it is in this one, and may be defined in a notebook's cell. The
        first is the baseline, unless `baseline` names another or "aten" is among them. With
        none, all backends run.
    cases: your own, in place of the operator's.
    flags: those of `run`, such as `seq_len=[1024, 4096]`, `causal=True`, `mode="bwd"`, `save=path`.
    """
    from tritonbench_attn.bench.run import run
    from tritonbench_attn.cli.run import config_from_arguments

    if refused := [name for name in _ONLY_ON_THE_COMMAND_LINE if name in flags]:
        raise UsageError(f"benchmark returns a DataFrame, and takes no {refused[0]!r}")
    given = [*_words({"case": _as_json(_cases(cases))}), *_words(flags)]
    needs_files = next((name for name in ("against", "slurm") if flags.get(name)), "")
    with tempfile.TemporaryDirectory() as folder:
        specs, names = _kernels(kernels, Path(folder), needs_files)
        words = [*_words({"kernel": specs}), *given]
        config = config_from_arguments(words)
        config = dataclasses.replace(
            config,
            chosen=tuple(names),
            save=config.save or (None if config.slurm_shards else Path(folder, "rows.jsonl")),
            import_path=tuple(filter(None, sys.path)),
        )
        finished = run(config)
        frame = load_results(finished.path)
    for _, complaint in finished.complaints:
        log(complaint)
    if finished.path.parent == Path(folder):
        frame["file"] = None
    # The file has rows in the order in which they finished.
    places = {(r.op, r.case_id, r.mode, r.backend): n for n, r in enumerate(finished.rows)}
    keys = frame[["op", "case_id", "mode", "backend"]].itertuples(index=False, name=None)
    order = [places[key] for key in keys]
    return frame.iloc[sorted(range(len(order)), key=order.__getitem__)].reset_index(drop=True)


def _kernels(
    kernels: Sequence[Callable[..., Any] | str], folder: Path, needs_files: str
) -> tuple[list[str], list[str]]:
    """Their --kernel specs, and the name or spec of each in order."""
    specs, names = [], list[str]()
    for kernel in kernels:
        registered = BACKENDS.get(kernel) if isinstance(kernel, str) else None
        if registered and registered.function.__module__ == "__main__":
            kernel = registered.function
        if isinstance(kernel, str) and ":" not in kernel:
            names.append(kernel)
            continue
        if isinstance(kernel, str):
            spec = kernel
        elif not callable(kernel):
            raise UsageError(f"a kernel is a function or a string, not a {type(kernel).__name__}")
        else:
            target = worker_spec(kernel, folder / f"{len(names)}.py", needs_files=needs_files)
            spec = f"{_unused_name(kernel, names)}={target}"
        specs.append(spec)
        names.append(spec.partition("=")[0] if re.match(r"[\w.+-]+=", spec) else spec)
    return specs, names


def _unused_name(function: Callable[..., Any], taken: Sequence[str]) -> str:
    named = autograd_class(function) or getattr(function, "func", function)
    own = getattr(named, "__name__", type(function).__name__)
    base = next((b.name for b in BACKENDS.values() if b.function is function), own.strip("<>"))
    candidates = (base, *(f"{base}_{n}" for n in range(2, len(taken) + 2)))
    return next(name for name in candidates if name not in taken)


def _words(flags: dict[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = flag_of(name)
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        values = [str(each) for each in (_listed(name, value) if is_list else [value])]
        if isinstance(value, bool):
            if value:
                yield flag
            elif name == "causal":
                yield "--no-causal"
        elif value is not None and name in _REPEATED:
            yield from (f"{flag}={each}" for each in values)
        elif value is not None:
            yield f"{flag}={','.join(values)}"


def _listed(name: str, given: Iterable[_T]) -> list[_T]:
    """Reads an iterable once. An empty list stands for the default; a spent generator must not."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"{name} takes a list, such as [{given!r}]")
    values = list(given)
    if not values and not isinstance(given, list | tuple):
        raise UsageError(f"{name} is empty: a generator gives its values only once")
    return values


def _cases(given: Iterable[Case]) -> list[Case]:
    if not isinstance(given, Case):
        cases = _listed("cases", given)
        if all(isinstance(case, Case) for case in cases):
            return cases
    raise UsageError("cases takes a list of Case objects, such as [Case.of(batch=1, ...)]")


def _as_json(cases: Sequence[Case]) -> tuple[str, ...]:
    return tuple(json.dumps(case.to_dict()) for case in cases)


def check(
    kernel: Callable[..., Any] | str,
    *,
    device: object = None,
    arch: str | None = None,
    dtypes: Iterable[str] = (),
    probes: Iterable[str] = (),
    cases: Iterable[Case] = (),
    forward_only: bool = False,
    level: str = "default",
    seed: int = 0,
    strict: bool = False,
    fail_fast: bool = False,
    batch_invariant: bool = False,
) -> str:
    """Run the accuracy gate, as `tritonbench-attn check` does, and return its report.

    Raises AssertionError, with that report, if the kernel fails or if too little was checked.

    kernel: a function, which runs in this process; or "file.py:function", which runs in a worker,
        so that a crash or a hang is a failure like any other.
    device: a torch.device or its name. By default the accelerator, else the CPU.
    arch: such as "sm_90", for a virtual GPU. The kernel then runs in a worker.
    dtypes, probes: just these. cases: your own, in place of the probes'.
    strict: `imprecise` fails too.
    batch_invariant: the kernel claims the same bits however a sequence is batched or decoded.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    dtypes, probes, cases = _listed("dtypes", dtypes), _listed("probes", probes), _cases(cases)
    for dtype in dtypes:
        if dtype not in DTYPE_BYTES:
            raise unknown("dtype", str(dtype), DTYPE_BYTES)
    if cases and dtypes:
        raise UsageError("each of `cases` has its own dtype: leave `dtypes` out")
    modes = (Mode.FWD_NO_GRAD,) if forward_only else ()
    device = None if device is None else str(device)
    config = CheckConfig(
        workload=Workload(dtypes=tuple(dtypes), modes=modes, cases=_as_json(cases)),
        device=device,
        arch=None if arch is None else virtual_architecture(arch, device),
        import_path=tuple(filter(None, sys.path)),
        probes=tuple(probes),
        level=level,
        seed=seed,
        strict=strict,
        fail_fast=fail_fast,
        batch_invariant=batch_invariant,
    )
    if isinstance(kernel, str):
        rows, outline, coverage, causes = _check_in_worker(kernel, config)
    elif not callable(kernel):
        raise UsageError(f"the kernel is a {type(kernel).__name__}, not a function")
    else:
        rows, outline, coverage, causes = _check_function(kernel, config, cases)
    report = render_gate(rows, outline, coverage, causes, verbose=True)
    report = f"{VIRTUAL_NOTICE}\n\n{report}" if arch else report
    if complaints := [text for _, text in check_complaints(rows, [coverage], strict=strict)]:
        raise AssertionError("\n\n".join([*complaints, report]))
    return report


def _check_in_worker(spec: str, config: CheckConfig) -> _Gated:
    (checked,) = checking.check(dataclasses.replace(config, kernels=(spec,)))
    return checked.rows, checked.outline, checked.coverage, checked.causes


def _check_function(
    function: Callable[..., Any], config: CheckConfig, cases: Sequence[Case]
) -> _Gated:
    """In this process, so that a debugger works, unless only a fresh one can run it."""
    name, spec = _unused_name(function, ()), importable_spec(function)
    if not config.arch and (gated := _check_here(function, name, spec, config, cases)):
        return gated
    with tempfile.TemporaryDirectory() as folder:
        target = worker_spec(function, Path(folder, "kernel.py"))
        return _check_in_worker(f"{name}={target}", config)


def _check_here(
    function: Callable[..., Any],
    name: str,
    spec: str | None,
    config: CheckConfig,
    cases: Sequence[Case],
) -> _Gated | None:
    """None for a Triton kernel that was imported for a GPU, and has to be interpreted."""
    import torch

    from tritonbench_attn.backends.plugins import backend_for
    from tritonbench_attn.gate.engine import Gate
    from tritonbench_attn.hardware.devices import open_device

    device = open_device(config.device).torch_device
    # With a GPU at hand, the caller's other tests will want their kernels compiled.
    if not torch.accelerator.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        with contextlib.suppress(RuntimeError):  # triton is already imported
            interpreter.enable()
    flags = ["--kernel", spec or "", *config.rerun_flags(), "--device", str(device)]
    command = [PROGRAM, "check", *flags] if spec else []
    problems = [Problem(DEFAULT_OP, case, Mode.FWD) for case in cases]
    gate, rows = Gate(backend_for(function, name), device, config, problems, command), []
    for row in checking.until_stopped(gate.rows(), config):
        if device.type == "cpu" and _TRITON_WANTS_A_GPU.search(row.reason or ""):
            return None
        rows.append(row)
    coverage = coverage_of(name, rows, outline := gate.outline(), config)
    offers_rerun = any(row.is_failure and row.repro for row in rows)
    if offers_rerun and (missing := missing_from_files(function)):
        warn(f"the rerun commands may not repeat these failures: {missing}")
    return rows, outline, coverage, checking.diagnosed(rows, coverage, gate.diagnose)
