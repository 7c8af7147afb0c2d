"""What has been done so far: each step's log, rows and exit code, and the files that show it."""

import io
import json
import zipfile
from pathlib import Path

from scripts.gpu_check.plan import Machine, Step
from scripts.gpu_check.site_folder import ROOT
from tritonbench_attn.errors import UsageError
from tritonbench_attn.files import write_atomically
from tritonbench_attn.problem import digest
from tritonbench_attn.results.reader import read_file
from tritonbench_attn.results.row import Row

_SOURCES = ("tritonbench_attn", "operators", "tests", "scripts", "benchmarks")


class Progress:
    """Steps write to `work`, which is restored from `folder`'s archive if there is one."""

    def __init__(self, folder: Path, work: Path, machine: Machine) -> None:
        self._folder, self._work = folder, work
        # Not stored, as the caches that they filled may be gone by the next command.
        self._warm_ups: dict[str, int] = {}
        conditions = _conditions(machine)
        if (archive := folder / "logs.zip").exists():
            self._restore(archive, conditions)
        elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is in use for something else: name a new folder")
        (work / "conditions.json").write_text(json.dumps(conditions, indent=1))

    def log_file(self, step: Step) -> Path:
        return self._work / f"{step.name}.txt"

    def rows_file(self, step: Step) -> Path:
        # A warm-up's rows are not checked, and must not reach the results.
        return self._work / f"{step.name}.{'scratch' if step.kind == 'warm-up' else 'jsonl'}"

    def log(self, step: Step) -> str:
        return _read(self.log_file(step)).decode(errors="replace")

    def rows(self, step: Step) -> list[Row]:
        file = self.rows_file(step)
        return read_file(file).rows if _whole_lines(file) else []

    def exit_code(self, step: Step) -> int | None:
        """None unless the step ran to its end."""
        if step.kind == "warm-up":
            return self._warm_ups.get(step.name)
        code = _read(self._work / f"{step.name}.exit")
        return int(code) if code else None

    def finish(self, step: Step, code: int) -> None:
        if step.kind == "warm-up":
            self._warm_ups[step.name] = code
        else:
            (self._work / f"{step.name}.exit").write_text(str(code))

    def publish(self, report: str) -> None:
        """Each file is replaced whole, so a kill at any moment leaves a usable result."""
        files, archive = sorted(self._work.iterdir()), io.BytesIO()
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            for file in files:
                zipped.writestr(file.name, _read(file))
        write_atomically(self._folder / "logs.zip", archive.getvalue())
        if results := b"".join(_whole_lines(file) for file in files if file.suffix == ".jsonl"):
            write_atomically(self._folder / "results.jsonl", results)
        write_atomically(self._folder / "report.md", report)

    def _restore(self, archive: Path, conditions: dict[str, str]) -> None:
        try:
            with zipfile.ZipFile(archive) as zipped:
                before = json.loads(zipped.read("conditions.json"))
                zipped.extractall(self._work)
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise UsageError(f"{archive} is not gpu-check's: name a new folder") from error
        if changed := [name for name in conditions if before.get(name) != conditions[name]]:
            raise UsageError(
                f"{self._folder} holds results from before a change of {' and '.join(changed)}: "
                "name a new folder"
            )


def _conditions(machine: Machine) -> dict[str, str]:
    """What must be the same for one report to hold the results of two commands."""
    files = sorted(file for folder in _SOURCES for file in (ROOT / folder).rglob("*.py"))
    return {
        "code": digest(b"".join(file.read_bytes() for file in files)),
        "device": machine.environment["device_name"],
        "driver": str(machine.environment["driver"]),
        "libraries": json.dumps(machine.environment["versions"]),
    }


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:  # a step that saved no row removes its file
        return b""


def _whole_lines(file: Path) -> bytes:
    content = _read(file)
    return content[: content.rfind(b"\n") + 1]
