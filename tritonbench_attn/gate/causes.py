"""Groups failures by cause: how they show, and what they share that the passing trials lack."""

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tritonbench_attn.family import family_of
from tritonbench_attn.gate.catalog import BATCHINGS
from tritonbench_attn.phrases import count
from tritonbench_attn.results.records import FailureGroup
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

_MOST_TRAITS, _BEAM = 3, 12
# The log-likelihood that a trait must add. About a hundred are tried, so chance alone gives some 4.
_COST_OF_A_TRAIT = 4.5
SYMPTOMS = {
    "race": "from a race",
    "contract": "against the calling contract",
    **{name: f"of invariance, when a sequence is {how}" for name, how in BATCHINGS.items()},
}

Rule = tuple[str, ...]


@dataclass(frozen=True)
class Cause:
    """A group of failures that seem to come from one fault."""

    rows: list[Row]
    description: str
    example: Row  # the smallest of them
    rule: Rule = ()  # the traits that they all have
    shrunk: Row | None = None  # that row again, with the smallest case that fails in the same way
    dump: Path | None = None  # the folder with its tensors and its script

    def record(self) -> FailureGroup:
        smallest = self.shrunk.smallest if self.shrunk else None
        repro = smallest["repro"] if smallest else self.example.repro
        record: FailureGroup = {
            "description": self.description,
            "failures": len(self.rows),
            "repro": repro,
        }
        if self.dump:
            record["dump"] = str(self.dump)
        return record


class Diagnosis(NamedTuple):
    causes: list[Cause]
    slip: str | None  # a likely one in the wrapper


def causes_of(rows: Sequence[Row]) -> list[Cause]:
    """Groups the failures that are not waived. The largest group comes first."""
    passing = _passing(rows)
    failing = [row for row in rows if row.is_failure]
    found = [
        cause
        for (symptom, message), alike in group_by(failing, _way_of_showing).items()
        for cause in _split(alike, passing, symptom, is_one_cause=bool(message))
    ]
    return sorted(found, key=lambda cause: (cause.example.verdict != "fail", -len(cause.rows)))


def with_shrunk(cause: Cause, shrunk: Row, rows: Sequence[Row]) -> Cause:
    """Adds its shrunk example to a cause. If that disproves its rule, it is given a new one."""
    cause = dataclasses.replace(cause, shrunk=shrunk)
    if not shrunk.smallest:
        return cause
    case = family_of(shrunk.case).read_case(shrunk.smallest["case"])
    possible = set(_traits(dataclasses.replace(shrunk, case=case)))
    if possible.issuperset(cause.rule):
        return cause
    for row in cause.rows:
        possible.intersection_update(_traits(row))
    having, failed, passed = _rows_by_trait(cause.rows, _passing(rows))
    having = {trait: having[trait] for trait in having if trait in possible}
    rule = _best_rule(having, failed, passed) or ()
    others = (_rows_of(rule, having) & passed).bit_count() if rule else 0
    description = _described(cause.rows, _symptom(shrunk), _shared(cause.rows, rule, others))
    return dataclasses.replace(cause, rule=rule, description=description)


def _passing(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.verdict in ("pass", "imprecise")]


def _way_of_showing(row: Row) -> tuple[str, str]:
    """Returns a failure's symptom, and the kernel's own exception without its numbers."""
    exception = row.exception if row.raised_at else None
    return _symptom(row), re.sub(r"[-\d]+", "", exception or "")


def _traits(row: Row) -> Iterator[str]:
    yield from family_of(row.case).axes.traits(row)
    yield from (f"the configuration {name}" for name in row.autotuned)
    yield f"the probe {row.probe}"


def _symptom(row: Row) -> str:
    """Says how a failure shows. The text is empty for a plain wrong answer."""
    if row.status != "ok":
        place = row.raised_at
        return f"raised at {place}" if place else f"ending in {_article(row.status)}"
    tensors = row.tensors
    failed = (name for name, found in tensors.items() if found["verdict"] == "fail")
    if row.undefined_loads:
        return "from a load without `other`"
    return next((SYMPTOMS[name] for name in failed if name in SYMPTOMS), "")


def _article(status: str) -> str:
    return "an error" if status == "error" else f"a {status}"


def _split(
    failing: list[Row], passing: list[Row], symptom: str, *, is_one_cause: bool
) -> Iterator[Cause]:
    """Takes away the failures of the best rule, until no rule is better than chance."""
    rows = [*failing, *passing]
    having, left, passed = _rows_by_trait(failing, passing)
    while left and (best := _best_rule(having, left, passed)):
        rule, covered = _widened(best, having, left, passed)
        members = [row for index, row in enumerate(rows) if (covered & left) >> index & 1]
        if is_one_cause and len(members) < len(failing):
            yield _cause(failing, symptom, f"{len(members)} of them with {_listed(rule)}")
            return
        others = (covered & passed).bit_count()
        yield _cause(members, symptom, _shared(members, rule, others), rule)
        left &= ~covered
    rest = [row for index, row in enumerate(failing) if left >> index & 1]
    if len(rest) > len(passing) or (rest and symptom):
        where = "in most trials" if passing or len(rest) < len(failing) else "in every trial"
        yield _cause(rest, symptom, "" if symptom or len(rest) == 1 else where)
        return
    for probe, members in group_by(rest, lambda row: row.probe).items():
        yield _cause(members, symptom, f"in the probe {probe}")


def _rows_by_trait(failing: list[Row], passing: list[Row]) -> tuple[dict[str, int], int, int]:
    """Returns the rows that have each trait, those that fail, and those that pass, as bit masks."""
    rows = [*failing, *passing]
    having: dict[str, int] = {}
    for index, row in enumerate(rows):
        for trait in _traits(row):
            having[trait] = having.get(trait, 0) | 1 << index
    failed = (1 << len(failing)) - 1
    return having, failed, (1 << len(rows)) - 1 - failed


def _rows_of(rule: Rule, having: dict[str, int]) -> int:
    return functools.reduce(operator.and_, (having[trait] for trait in rule))


def _best_rule(having: dict[str, int], failed: int, passed: int) -> Rule | None:
    """Finds the few traits that best tell the failures from the passes, by a beam search."""
    traits = {trait: rows for trait, rows in having.items() if rows & failed}
    beam = {failed | passed: Rule()}  # the best rules so far, by the rows that they cover
    best, best_score = None, 0.0
    for length in range(1, _MOST_TRAITS + 1):
        longer: dict[int, Rule] = {}
        for covered, rule in beam.items():
            for trait, rows in traits.items():
                longer.setdefault(covered & rows, (*rule, trait))
        scores = {covered: _score(covered, failed, passed) for covered in longer}
        ranked = sorted(longer, key=scores.__getitem__, reverse=True)[:_BEAM]
        beam = {covered: longer[covered] for covered in ranked}
        if ranked and (score := scores[ranked[0]] - length * _COST_OF_A_TRAIT) > best_score:
            best, best_score = beam[ranked[0]], score
    return best


def _widened(rule: Rule, having: dict[str, int], failed: int, passed: int) -> tuple[Rule, int]:
    """Drops any trait that only says where the fault shows most. Also returns the rule's rows."""
    if len(rule) == 1:
        return rule, _rows_of(rule, having)
    for wider in itertools.combinations(rule, len(rule) - 1):
        gained = _rows_of(wider, having) & ~_rows_of(rule, having)
        fails, passes = (gained & failed).bit_count(), (gained & passed).bit_count()
        if fails and fails >= passes:
            return _widened(wider, having, failed, passed)
    return rule, _rows_of(rule, having)


def _score(covered: int, failed: int, passed: int) -> float:
    """Returns a rule's gain in log-likelihood, reduced if it is broad enough to span causes."""
    fails, passes = (covered & failed).bit_count(), (covered & passed).bit_count()
    all_fails, all_passes = failed.bit_count(), passed.bit_count()
    if fails * all_passes <= passes * all_fails:
        return 0.0
    inside, outside = _fit(fails, passes), _fit(all_fails - fails, all_passes - passes)
    return (inside + outside - _fit(all_fails, all_passes)) * math.sqrt(fails / (fails + passes))


def _fit(*counts: int) -> float:
    return sum(each * math.log(each / sum(counts)) for each in counts if each)


def _listed(phrases: Rule) -> str:
    ordered = sorted(
        phrases, key=lambda phrase: (phrase.startswith("the "), phrase.startswith("no "))
    )
    return " and ".join(filter(None, (", ".join(ordered[:-1]), ordered[-1])))


def _shared(rows: list[Row], rule: Rule, others: int) -> str:
    """Says what the failures share, and how many others that have it too have passed."""
    if not rule:
        return ""
    text = f"all with {_listed(rule)}" if len(rows) > 1 else f"with {_listed(rule)}"
    return f"{text}; {count(others, 'such trial')} passed" if others else text


def _described(rows: list[Row], symptom: str, shared: str) -> str:
    headline = f"{count(len(rows), 'failure')} {symptom}".strip()
    return f"{headline}, {shared}" if shared else headline


def _cause(rows: list[Row], symptom: str, shared: str, rule: Rule = ()) -> Cause:
    example = min(rows, key=lambda row: row.case.size)
    return Cause(rows, _described(rows, symptom, shared), example, rule)
