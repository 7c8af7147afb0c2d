"""Finds the step of a history at which each regression began."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.results.repeats import Key, group_by, key_of
from tritonbench_attn.revisions.change import Change, Kind
from tritonbench_attn.revisions.history import History, Step


@dataclass(frozen=True)
class Onset:
    """One way in which one backend got worse, in one step."""

    step: Step
    changes: list[Change]  # of that step, worst first
    is_open: bool  # the newest run still has it, against the baseline
    is_gradual: bool = False  # it added up, so the step is all the way from the baseline

    @property
    def backend(self) -> str:
        return self.changes[0].row.backend

    @property
    def kind(self) -> Kind:
        return _kind_of(self.changes[0])


def onsets(history: History) -> list[Onset]:
    """Returns the open onsets, oldest first, and then those that have passed, newest first."""
    blamed: dict[Step, list[Change]] = {step: [] for step in history.steps}
    gradual = []
    whole = history.since_baseline
    if whole:
        steps = history.steps[history.points.index(whole.before) :]
        changes = [{key_of(c.row): c for c in step.comparison.changes} for step in steps]
        for regression in whole.comparison.regressions:
            found = _to_blame(regression, changes, 1 + history.threshold_pct / 100)
            for index in found:
                blamed[steps[index]].append(changes[index][key_of(regression.row)])
            if not found:
                gradual.append(regression)

    result = [onset for step in history.steps for onset in _grouped(step, blamed[step], True)]
    if whole:
        result += [Onset(whole, group, True, True) for group in _by_backend(gradual)]
    for step in reversed(history.steps):
        is_blamed = {key_of(change.row) for change in blamed[step]}
        others = [c for c in step.comparison.regressions if key_of(c.row) not in is_blamed]
        result += _grouped(step, others, False)
    return result


def _to_blame(regression: Change, steps: Sequence[dict[Key, Change]], limit: float) -> list[int]:
    """Returns the indexes of the steps that brought a regression, and were not undone."""
    own = [changes.get(key_of(regression.row)) for changes in steps]
    if regression.kind is not Kind.SLOWER or regression.effect is None:
        alike = [n for n, change in enumerate(own) if change and change.kind is regression.kind]
        return alike[-1:]
    ratios = [change.effect.ratio if change and change.effect else 1.0 for change in own]
    half = math.sqrt(regression.effect.ratio)
    found = []
    for index, change in enumerate(own):
        lasts = all(math.prod(ratios[index:end]) > limit for end in range(index + 1, len(own) + 1))
        # A step that is too noisy to be sure of still counts if it is most of a sure slowdown.
        if change and lasts and (change.kind is Kind.SLOWER or ratios[index] > half):
            found.append(index)
    return found


def _grouped(step: Step, changes: Sequence[Change], is_open: bool) -> Iterator[Onset]:
    return (Onset(step, group, is_open) for group in _by_backend(changes))


def _by_backend(changes: Sequence[Change]) -> list[list[Change]]:
    return list(group_by(changes, lambda c: (c.row.backend, _kind_of(c))).values())


def _kind_of(change: Change) -> Kind:
    return Kind.SLOWER if change.kind is Kind.UNDECIDED else change.kind
