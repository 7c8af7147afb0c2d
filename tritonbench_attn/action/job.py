"""What each task of the Action is given, and how it runs a command and reports."""

import argparse
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.errors import UsageError
from tritonbench_attn.files import write_atomically
from tritonbench_attn.report.formats import FORMATS, ReportRequest
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.portable import portable_run
from tritonbench_attn.results.outcome import Outcome
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.runs import load_runs

_REPORTS = {"junit.xml": "junit", "results.csv": "csv", "index.html": "html"}


@dataclass
class Job:
    folder: Path  # becomes the artifact
    outcomes: list[Outcome] = field(default_factory=list)  # of its commands so far

    def saved_runs(self) -> list[Run]:
        return portable_runs(sorted(self.folder.glob("*.jsonl")))


def given(name: str) -> str:
    """Returns an input of action.yml. It comes through the environment, so no shell reads it."""
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def parsed(command: ModuleType, *more: str) -> argparse.Namespace:
    """Reads the inputs as the flags of `check` or of `run`."""
    name = command.__name__.rpartition(".")[2]
    try:
        words = shlex.split(given(f"{name}-flags"))
    except ValueError as error:
        raise UsageError(f"the input {name}-flags: {error}") from error
    for kernel in filter(None, map(str.strip, given("kernel").splitlines())):
        words += ["--kernel", kernel]
    parser = Parser(name)
    command.add_arguments(parser)
    return parser.parse([*words, *more])


def portable_runs(paths: Sequence[Path]) -> list[Run]:
    return [portable_run(run) for run in load_runs(paths)]


def publish(overview: Overview, folder: Path) -> None:
    """Writes the job summary, the annotations, the artifact's reports, and the outcome."""
    request = ReportRequest(overview)
    _append("GITHUB_STEP_SUMMARY", str(FORMATS["markdown"](request)))
    print(FORMATS["annotations"](request), end="", flush=True)
    for name, report in _REPORTS.items():
        write_atomically(folder / name, FORMATS[report](request))
    set_output("outcome", overview.outcome.word)


def set_output(name: str, value: object) -> None:
    _append("GITHUB_OUTPUT", f"{name}={value}\n")


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
