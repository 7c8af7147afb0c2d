"""What some saved runs amount to. Every format of `report` is drawn from this."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tritonbench_attn.config import DEFAULT_THRESHOLD
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.git_command import subjects_of
from tritonbench_attn.report.causes import causes_in
from tritonbench_attn.report.outcomes import outcome_of_check, outcome_of_comparison, outcome_of_run
from tritonbench_attn.results.complaints import run_complaints
from tritonbench_attn.results.outcome import Complaint, Outcome, doubt, exit_code, joined
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import Revision, current, missing_rows, newest_code
from tritonbench_attn.revisions.history import History, Point, Step, histories
from tritonbench_attn.revisions.paired import Against, stored_against


class Compared(NamedTuple):
    """A run of --against."""

    against: Against
    environment: Environment


@dataclass(frozen=True)
class Overview:
    runs: Sequence[Run]  # oldest first
    baseline: Sequence[Run] = ()
    threshold_pct: float = DEFAULT_THRESHOLD
    relative_to: str | None = None
    is_of_the_last_run: bool = False  # the others are only its history
    told: Sequence[Outcome] = ()  # by commands, which may have stopped before they saved a row

    @cached_property
    def revisions(self) -> list[Revision]:
        """The newest result of each case, grouped by the code that gave it."""
        return current(self._judged_runs)

    @cached_property
    def outcome(self) -> Outcome:
        """What the commands that wrote the newest results said, and what `compare` says of them."""
        outcomes = [self._outcome_of(run) for run in reversed(self._current_runs)]
        outcomes += map(_outcome_since, self.since_baselines)
        advice = "Finish it with `run --resume`, or run it again."
        doubts = [doubt(sentence, advice) for sentence in missing_rows(self.relevant_runs)]
        if self.baseline and not self._has_used_the_baseline():
            text = "the baseline shares no row, device and timer with the newest run"
            doubts.append(doubt(text, "Make the newest run the baseline, if it is sound."))
        return joined([*self.told, Outcome(doubts), *outcomes])

    @cached_property
    def causes(self) -> list[Cause]:
        """The newest results' failures, grouped as the terminal groups them."""
        found: dict[tuple[str, str], Cause] = {}
        for revision in reversed(self.revisions):
            gates = [run.rows for run in reversed(revision.runs) if run.is_gate]
            timed = [row for run in revision.runs if not run.is_gate for row in _todays_rows(run)]
            for rows in (*gates, timed):
                for cause in causes_in(rows):
                    found.setdefault((cause.example.backend, cause.description), cause)
        return list(found.values())

    @cached_property
    def compared(self) -> list[Compared]:
        pairs = ((stored_against(run), run.environment) for run in reversed(self._current_runs))
        return [Compared(against, environment) for against, environment in pairs if against]

    @cached_property
    def histories(self) -> list[History]:
        found = histories(self.runs, self.baseline, self.threshold_pct, self.relative_to)
        return found[:1] if self.is_of_the_last_run else found

    @property
    def since_baselines(self) -> list[Step]:
        return [each.since_baseline for each in self.histories if each.since_baseline]

    @property
    def definitions(self) -> dict[str, str]:
        """The file and line of each of the user's backends."""
        found = (run.header.get("definitions", {}) for run in self.runs)
        return {name: place for each in found for name, place in each.items()}

    def title_of(self, point: Point) -> str:
        """Names a point, with its commit's subject if that is known."""
        subject = point.environment.get("git_subject") or self._subjects.get(point.commit or "")
        title = f'{point.label} "{subject}"' if subject else point.label
        return f"{title} with uncommitted changes" if point.environment.get("git_dirty") else title

    @cached_property
    def _subjects(self) -> dict[str, str]:
        """Asks the current folder's repository for the subjects that the files lack."""
        environments = [run.environment for run in (*self.baseline, *self.runs)]
        lacking = {each.get("git_commit") for each in environments if "git_subject" not in each}
        commits = [each for each in lacking if each and re.fullmatch("[0-9a-f]{40,64}", each)]
        with contextlib.suppress(UsageError):  # there is no git
            return subjects_of(Path.cwd(), commits)
        return {}

    @property
    def _judged_runs(self) -> Sequence[Run]:
        return self.runs[-1:] if self.is_of_the_last_run else self.runs

    @property
    def _current_runs(self) -> list[Run]:
        return [run for revision in self.revisions for run in revision.runs if run.rows]

    @property
    def relevant_runs(self) -> list[Run]:
        """Returns the runs, as they were stored, of all the code that has a current result."""
        headers = {id(run.header) for revision in self.revisions for run in revision.runs}
        if self.runs:
            headers |= {id(run.header) for run in newest_code(self._judged_runs)}
        return [run for run in self.runs if id(run.header) in headers]

    def _has_used_the_baseline(self) -> bool:
        given = Point(list(self.baseline))
        alike = [each for each in self.histories if each.points[-1].is_gate == given.is_gate]
        return bool(alike) and given.is_comparable(alike[0].points[-1])

    def _outcome_of(self, run: Run) -> Outcome:
        if run.is_gate:
            backends = {row.backend for row in run.rows}
            return outcome_of_check(run.rows, [c for c in run.coverage if c["backend"] in backends])
        rows = _todays_rows(run)
        stored = list(_stored_complaints(run))
        # Its last line knows what the flags asked for. The rows decide if they are worse.
        seen = list(run_complaints(rows))
        against = stored_against(run)
        if against:
            seen += against.complaints()
        is_explained = stored and exit_code(stored) <= (exit_code(seen) or ExitCode.COULD_NOT_RUN)
        return outcome_of_run(rows, stored if is_explained else seen, against)


def _todays_rows(run: Run) -> list[Row]:
    """Leaves out the old selves of --against, whose failures are not the code's any more."""
    olds = run.old_selves
    return [row for row in run.rows if row.backend not in olds]


def _stored_complaints(run: Run) -> Iterator[Complaint]:
    for each in run.end.get("complaints", ()):
        yield Complaint(ExitCode(each["exit_code"]), each["text"], each["advice"])


def _outcome_since(step: Step) -> Outcome:
    """Returns the outcome of `compare`, with the name of the baseline."""
    outcome = outcome_of_comparison(step.comparison)
    where = f", against the baseline {step.before.label}"
    complaints = [each._replace(text=each.text + where) for each in outcome.complaints]
    return Outcome(complaints, outcome.claim + where)
