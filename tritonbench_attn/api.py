"""`check` and `benchmark`: the two commands as functions, for test suites and notebooks."""

import dataclasses
import functools
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.bench.run import run
from tritonbench_attn.config import PROGRAM, CheckConfig, Config, RunConfig
from tritonbench_attn.defaults import config_with_defaults
from tritonbench_attn.errors import UsageError, warn
from tritonbench_attn.gate.check import Checked
from tritonbench_attn.gate.check import check as check_kernels
from tritonbench_attn.keywords import flags_from
from tritonbench_attn.options import Flags, as_words, dashed
from tritonbench_attn.process.caller.exporting import (
    importable_spec,
    missing_from_files,
    worker_spec,
)
from tritonbench_attn.report.gate_text import outcome_of, render_checked
from tritonbench_attn.report.text import banner, opening
from tritonbench_attn.results.frame import load_results
from tritonbench_attn.results.outcome import Outcome, log_complaints
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.against import run_against
from tritonbench_attn.revisions.check_against import check_in_workers
from tritonbench_attn.tritonbench.flags import translate
from tritonbench_attn.user_code.loading import autograd_class

if TYPE_CHECKING:
    import pandas as pd

ConfigT = TypeVar("ConfigT", bound=Config)

# Only a worker can honour these, so with any of them `check` does not run a function in place.
_NEEDS_A_WORKER = ("--arch", "--timeout", "--plugin", "--skip", "--jobs", "--against")
# The project's defaults for these do not apply to the kernels that a call names.
_CHOOSE_THE_CODE = ("--kernel", "--only", "--against", "--slurm")


def benchmark(*kernels: Callable[..., Any] | str, **options: Any) -> "pd.DataFrame":
    """Check and time backends, as `tritonbench-attn run` does. Returns the rows of `load_results`.

    A wrong answer, a crash or a hang is a row. Bad arguments raise UsageError.

    kernels: functions, "file.py:function" strings, and names of backends. Each function runs in a
        process of its own, as it is in this one, and may be defined in a notebook's cell. The
        first is the baseline, unless `baseline` names another or "aten" is among them. With
        none, all backends run.
    options: the flags of `run` with underscores, except those that print or export: such as
        `seq_len=[1024, 4096]`, `causal=True`, `mode="bwd"` or `save=path`. `cases` takes a list of
        `Case` objects.
    """
    flags = translate(flags_from(RunConfig, options))
    needs_files = next((name for name in ("against", "slurm") if dashed(name) in flags), "")
    with tempfile.TemporaryDirectory() as folder:
        specs, names = _kernels(kernels, Path(folder), needs_files)
        if names:
            flags["--chosen"] = names
        config = _config(RunConfig, "run", _with_kernels(flags, specs), bool(kernels))
        if not (config.save or config.resume or config.slurm):
            config = dataclasses.replace(config, save=Path(folder, "rows.jsonl"))
        finished = run(config) if config.against is None else run_against(config)[0]
        frame = load_results(finished.path)
    log_complaints(Outcome(finished.complaints))
    if finished.path.parent == Path(folder):
        frame["file"] = None
    return _in_order_of(finished.rows, frame)


def _in_order_of(rows: Sequence[Row], frame: "pd.DataFrame") -> "pd.DataFrame":
    """Sorts the file's rows as the run listed them. Those of the quick gate come last."""
    places = {(row.op, row.case_id, row.mode, row.backend): n for n, row in enumerate(rows)}
    keys = frame[["op", "case_id", "mode", "backend"]].itertuples(index=False, name=None)
    order = [places.get(key, len(rows)) for key in keys]
    return frame.iloc[sorted(range(len(order)), key=order.__getitem__)].reset_index(drop=True)


def check(
    kernel: Callable[..., Any] | str | None = None, *, forward_only: bool = False, **options: Any
) -> str:
    """Run the accuracy gate, as `tritonbench-attn check` does, and return its report.

    Raises AssertionError, with that report, if the kernel fails or if too little was checked.

    kernel: a function, which runs in this process; or "file.py:function", which runs in a worker,
        so that a crash or a hang is a failure like any other. Leave it out to gate the backends
        that `only` or `plugin` names.
    forward_only: the same as `mode="fwd_no_grad"`.
    options: the flags of `check` with underscores, such as `strict=True`, `probes=["window"]`,
        `waivers=path` or `arch="sm_90"`. `cases` takes a list of `Case` objects.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    flags = flags_from(CheckConfig, {"fwd_no_grad": forward_only} | options)
    if kernel is None or isinstance(kernel, str):
        specs = [kernel] if kernel else []
        config = _config(CheckConfig, "check", _with_kernels(flags, specs), bool(kernel))
        checked = list(check_in_workers(config))
    elif callable(kernel):
        config, checked = _check_function(kernel, flags)
    else:
        raise UsageError(f"the kernel is a {type(kernel).__name__}, not a function")

    outcome = outcome_of(checked)
    heading = banner(checked[0].environment, timed=False)
    parts = [render_checked(each, verbose=True) for each in checked]
    report = "\n\n".join(["\n".join([opening(outcome), *heading]), *parts])
    if outcome.complaints:
        raise AssertionError(report)
    return report


def _check_function(
    function: Callable[..., Any], flags: Flags
) -> tuple[CheckConfig, list[Checked]]:
    """Gates it in this process, so that a debugger works, unless only a worker can."""
    from tritonbench_attn.gate.in_process import NeedsWorker, in_this_process

    name = _unused_name(function, ())
    spec = importable_spec(function) or f"python:{name}"
    config = _config(CheckConfig, "check", _with_kernels(flags, [spec]), True)
    if (
        not any(flag in config.flags for flag in _NEEDS_A_WORKER)
        and len(config.kernels) == 1
        and set(config.only) <= {name}
    ):
        try:
            checked = list(
                check_kernels(config, functools.partial(in_this_process, function, name))
            )
        except NeedsWorker:
            if config.save:  # it is new, and holds only the rows of this false start
                config.save.unlink(missing_ok=True)
        else:
            offers_rerun = any(row.is_failure and row.repro for row in checked[0].rows)
            if offers_rerun and (missing := missing_from_files(function)):
                warn(f"the rerun commands may not repeat these failures: {missing}")
            return config, checked
    with tempfile.TemporaryDirectory() as folder:
        needs_files = "against" if config.against else ""
        target = worker_spec(function, Path(folder, "kernel.py"), needs_files=needs_files)
        spec = f"{name}={target}"
        config = dataclasses.replace(config, kernels=(spec, *config.kernels[1:]))
        return config, list(check_in_workers(config))


def _config(kind: type[ConfigT], command: str, flags: Flags, has_kernels: bool) -> ConfigT:
    return config_with_defaults(
        kind,
        flags,
        ignoring=_CHOOSE_THE_CODE if has_kernels else (),
        command_line=(PROGRAM, command, *as_words(flags)),
        import_path=tuple(filter(None, sys.path)),
    )


def _with_kernels(flags: Flags, specs: Sequence[str]) -> Flags:
    return flags | {"--kernel": [*specs, *flags.get("--kernel", [])]} if specs else flags


def _kernels(
    kernels: Sequence[Callable[..., Any] | str], folder: Path, needs_files: str
) -> tuple[list[str], list[str]]:
    """Returns the --kernel specs of these kernels, and the name or spec of each in order."""
    specs: list[str] = []
    names: list[str] = []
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
    """Names a function for its rows, with a number if the name is taken."""
    named = autograd_class(function) or getattr(function, "func", function)
    own = getattr(named, "__name__", type(function).__name__)
    base = next((b.name for b in BACKENDS.values() if b.function is function), own.strip("<>"))
    candidates = (base, *(f"{base}_{n}" for n in range(2, len(taken) + 2)))
    return next(name for name in candidates if name not in taken)
