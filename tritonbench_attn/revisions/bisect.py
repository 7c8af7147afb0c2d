"""`bisect`: the first commit at which `check` fails, or at which `run` finds a regression."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tritonbench_attn.bench.run import run
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.errors import ExitCode, RunError, UsageError
from tritonbench_attn.gate.check import check
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import Complaint, check_complaints, exit_code
from tritonbench_attn.revisions.compare import REGRESSIONS, Kind
from tritonbench_attn.revisions.git import checked_out, commit_of, git, title_of, work_tree_of


@dataclass(frozen=True)
class Finding:
    mark: Literal["good", "bad", "skip"]
    why: str = ""
    regressions: frozenset[Kind] = frozenset()


@dataclass(frozen=True)
class Culprit:
    suspects: dict[str, str]  # commits and their titles; one, unless others had to be skipped
    evidence: str
    is_confirmed: bool


class Bisector:
    def __init__(self, config: RunConfig | CheckConfig, good: str, bad: str) -> None:
        self._config, self._tree = config, work_tree_of(config.locations)
        self._good, self._bad = commit_of(self._tree, good), commit_of(self._tree, bad)
        self._sought: Collection[Kind] = REGRESSIONS
        if self._good == self._bad:
            raise UsageError(f"--good and --bad are the same commit: {self._title(self._good)}")
        if git(self._tree, "merge-base", self._good, self._bad, check=False) != self._good:
            raise UsageError(f"--good {good} is not an ancestor of --bad {bad}")

    def search(self) -> Culprit:
        self._confirm_ends()
        with bisecting(self._tree, self._good, self._bad) as bisection:
            while commit := bisection.next_commit():
                bisection.mark(commit, self._test(commit, self._good).mark)
            suspects = {commit: self._title(commit) for commit in bisection.suspects}
        if len(suspects) > 1:
            return Culprit(suspects, "The others could not be tested.", False)
        return Culprit(suspects, *self._confirm(*suspects))

    def _confirm_ends(self) -> None:
        for mark, commit in (("good", self._good), ("bad", self._bad)):
            found = self._test(commit, self._good, is_end=True)
            end = f"--{mark} ({self._title(commit)})"
            if found.mark == "skip":
                raise RunError(f"{end} cannot be judged: {found.why}")
            if found.mark != mark:
                why = found.why or "it passes, and uncommitted changes take no part"
                raise UsageError(f"{end} is not {mark}: {why}")
        # Where a kernel is wrong it has no time, so the two are never sought together.
        self._sought = (found.regressions - {Kind.SLOWER}) or {Kind.SLOWER}

    def _confirm(self, commit: str) -> tuple[str, bool]:
        """Once more, against its parent."""
        parent = commit_of(self._tree, f"{commit}^")
        found, title = self._test(commit, parent), self._title(parent)
        if found.mark != "bad":
            why = found.why or "it passed; the change may be gradual, or may come and go"
            return f"That was not confirmed against its parent, {title}: {why}.", False
        if isinstance(self._config, CheckConfig) and self._test(parent, parent).mark != "good":
            return f"That was not confirmed: its parent, {title}, did not pass this time.", False
        return f"Confirmed against its parent, {title}: {found.why}.", True

    def _test(self, commit: str, against: str, *, is_end: bool = False) -> Finding:
        try:
            with checked_out(self._tree, commit[:12]) as checkout:
                config = dataclasses.replace(self._config, checkout=checkout)
                found = (
                    self._run(config, against) if isinstance(config, RunConfig) else _check(config)
                )
        except (UsageError, RunError) as error:
            if is_end:
                raise type(error)(f"at {self._title(commit)}: {error}") from error
            found = Finding("skip", str(error))
        log(f"{found.mark:4} {self._title(commit)}" + f" ({found.why})" * bool(found.why))
        return found

    def _run(self, config: RunConfig, against: str) -> Finding:
        with tempfile.TemporaryDirectory() as folder:
            save = Path(folder, "rows.jsonl")
            finished = run(dataclasses.replace(config, against=against[:12], save=save))
        assert finished.against is not None
        changes = finished.against.changes
        regressions = frozenset(change.kind for change in changes) & set(REGRESSIONS)
        if regressions & set(self._sought):
            return Finding("bad", _text(finished.complaints), regressions)
        # When a wrong answer is sought, a doubt about speed does not matter.
        harmless = () if Kind.SLOWER in self._sought else (Kind.SLOWER, Kind.UNDECIDED)
        kinds = {change.kind for change in changes} - {Kind.SAME, Kind.FASTER, Kind.FIXED}
        if finished.complaints and not (kinds and kinds <= set(harmless)):
            return Finding("skip", _text(finished.complaints))
        if self._sought == {Kind.SLOWER} and not any(change.effect for change in changes):
            return Finding("skip", "it has no time")
        return Finding("good")

    def _title(self, commit: str) -> str:
        return title_of(self._tree, commit)


def _check(config: CheckConfig) -> Finding:
    checked = list(check(dataclasses.replace(config, save=None, fail_fast=True, shrink=False)))
    rows, coverage = [row for each in checked for row in each.rows], [c.coverage for c in checked]
    complaints = list(check_complaints(rows, coverage, strict=config.strict))
    if exit_code(complaints) == ExitCode.VERDICT_FAILED:
        return Finding("bad", _text(complaints))
    return Finding("skip" if complaints else "good", _text(complaints))


def _text(complaints: list[Complaint]) -> str:
    return "; ".join(text for _, text in complaints)


class GitBisection:
    def __init__(self, clone: Path, good: str, bad: str) -> None:
        self._clone, self._bad, self._goods = clone, bad, [good]
        self._skipped: set[str] = set()
        git(clone, "bisect", "start", "--no-checkout", bad, good, check=False)

    @property
    def suspects(self) -> list[str]:
        """The commits that may be the first bad one, newest first."""
        return git(self._clone, "rev-list", self._bad, "--not", *self._goods).split()

    def next_commit(self) -> str | None:
        if set(self.suspects) <= {self._bad, *self._skipped}:
            return None
        return git(self._clone, "rev-parse", "BISECT_HEAD")

    def mark(self, commit: str, mark: str) -> None:
        """As good, bad or skip."""
        self._goods += [commit] * (mark == "good")
        self._bad = commit if mark == "bad" else self._bad
        self._skipped |= {commit} if mark == "skip" else set()
        # It exits with an error when only skipped commits are left, which `next_commit` sees.
        git(self._clone, "bisect", mark, commit, check=self.next_commit() is not None)


@contextlib.contextmanager
def bisecting(work_tree: Path, good: str, bad: str) -> Iterator[GitBisection]:
    """`git clone` would copy a shallow repository, and lose what no branch holds."""
    objects, shallow = (
        work_tree / git(work_tree, "rev-parse", "--git-path", name)
        for name in ("objects", "shallow")
    )
    hashing = git(work_tree, "rev-parse", "--show-object-format")
    with tempfile.TemporaryDirectory(prefix="tritonbench-attn-") as scratch:
        clone = Path(scratch)
        git(clone, "init", "--bare", "--template=", f"--object-format={hashing}")
        (clone / "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        if shallow.exists():
            shutil.copy(shallow, clone)
        git(clone, "update-ref", "HEAD", bad)
        yield GitBisection(clone, good, bad)
