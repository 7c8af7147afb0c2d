"""`bisect`: the first commit at which `check` fails, or at which `run` finds a regression."""

import dataclasses
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.errors import ExitCode, RunError, UsageError
from tritonbench_attn.gate.check import check
from tritonbench_attn.git_command import git
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import check_complaints
from tritonbench_attn.results.outcome import Complaint, exit_code
from tritonbench_attn.revisions.against import run_against
from tritonbench_attn.revisions.change import REGRESSIONS, Kind
from tritonbench_attn.revisions.git import checked_out, commit_of, title_of, work_tree_of
from tritonbench_attn.revisions.git_bisection import bisecting


@dataclass(frozen=True)
class Tested:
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
        """Tests a commit again, against its parent. Returns the evidence and whether it held."""
        parent = commit_of(self._tree, f"{commit}^")
        found, title = self._test(commit, parent), self._title(parent)
        if found.mark != "bad":
            why = found.why or "it passed; the change may be gradual, or may come and go"
            return f"That was not confirmed against its parent, {title}: {why}.", False
        if isinstance(self._config, CheckConfig) and self._test(parent, parent).mark != "good":
            return f"That was not confirmed: its parent, {title}, did not pass this time.", False
        return f"Confirmed against its parent, {title}: {found.why}.", True

    def _test(self, commit: str, against: str, *, is_end: bool = False) -> Tested:
        try:
            with checked_out(self._tree, commit[:12]) as checkout:
                config = dataclasses.replace(self._config, checkout=checkout)
                found = (
                    self._run(config, against) if isinstance(config, RunConfig) else _check(config)
                )
        except (UsageError, RunError) as error:
            if is_end:
                raise type(error)(f"at {self._title(commit)}: {error}") from error
            found = Tested("skip", str(error))
        why = f" ({found.why})" if found.why else ""
        log(f"{found.mark:4} {self._title(commit)}{why}")
        return found

    def _run(self, config: RunConfig, against: str) -> Tested:
        with tempfile.TemporaryDirectory() as folder:
            save = Path(folder, "rows.jsonl")
            finished, compared = run_against(
                dataclasses.replace(config, against=against[:12], save=save)
            )
        changes = compared.changes
        regressions = frozenset(change.kind for change in changes) & set(REGRESSIONS)
        if regressions & set(self._sought):
            return Tested("bad", _text(finished.complaints), regressions)
        # When a wrong answer is sought, a doubt about speed does not matter.
        harmless = () if Kind.SLOWER in self._sought else (Kind.SLOWER, Kind.UNDECIDED)
        kinds = {change.kind for change in changes} - {Kind.SAME, Kind.FASTER, Kind.FIXED}
        if finished.complaints and not (kinds and kinds <= set(harmless)):
            return Tested("skip", _text(finished.complaints))
        if self._sought == {Kind.SLOWER} and not any(change.effect for change in changes):
            return Tested("skip", "it has no time")
        return Tested("good")

    def _title(self, commit: str) -> str:
        return title_of(self._tree, commit)


def _check(config: CheckConfig) -> Tested:
    checked = list(check(dataclasses.replace(config, save=None, fail_fast=True, shrink=False)))
    rows = [row for each in checked for row in each.rows]
    coverage = [each.coverage for each in checked]
    complaints = list(check_complaints(rows, coverage))
    if exit_code(complaints) == ExitCode.VERDICT_FAILED:
        return Tested("bad", _text(complaints))
    return Tested("skip" if complaints else "good", _text(complaints))


def _text(complaints: list[Complaint]) -> str:
    return "; ".join(complaint.text for complaint in complaints)
