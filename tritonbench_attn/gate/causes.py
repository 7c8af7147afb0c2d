"""Groups failures by cause: how they show, and what they share that the passing trials lack."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.families.softmax.trials.traits import traits_of
from tritonbench_attn.gate.catalog import BATCHINGS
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
    rows: list[Row]
    description: str
    example: Row

    def record(self) -> FailureGroup:
        smallest = (self.example.accuracy or {}).get("smallest")
        repro = smallest["repro"] if smallest else self.example.repro
        return {"description": self.description, "failures": len(self.rows), "repro": repro}


@dataclass(frozen=True)
class Diagnosis:
    examples: list[Row]  # each with its smallest case, if it can be shrunk
    slip: str | None  # a likely one in the wrapper


def causes_of(rows: Sequence[Row]) -> list[Cause]:
    """The largest first. Waived failures are in none."""
    passing = [row for row in rows if row.verdict in ("pass", "imprecise")]
    failing = [row for row in rows if row.is_failure]
    found = [
        cause
        for (symptom, message), alike in group_by(failing, _way_of_showing).items()
        for cause in _split(alike, passing, symptom, is_one_cause=bool(message))
    ]
    return sorted(found, key=lambda cause: (cause.example.verdict != "fail", -len(cause.rows)))


def _way_of_showing(row: Row) -> tuple[str, str]:
    """Its symptom, and an exception's message without the numbers."""
    message = "raised_at" in (row.details or {}) and re.search(r"\w+Error\b.*", row.reason or "")
    return _symptom(row), re.sub(r"[-\d]+", "", message[0]) if message else ""


def _symptom(row: Row) -> str:
    """Empty for a wrong answer."""
    if row.status != "ok":
        place = (row.details or {}).get("raised_at")
        return f"raised at {place}" if place else f"ending in {_article(row.status)}"
    tensors = (row.accuracy or {}).get("tensors", {})
    failed = (name for name, found in tensors.items() if found["verdict"] == "fail")
    if (row.details or {}).get("undefined_loads"):
        return "from a load without `other`"
    return next((SYMPTOMS[name] for name in failed if name in SYMPTOMS), "")


def _article(status: str) -> str:
    return "an error" if status == "error" else f"a {status}"


def _split(
    failing: list[Row], passing: list[Row], symptom: str, *, is_one_cause: bool
) -> Iterator[Cause]:
    """Takes away the failures of the best rule, until no rule is better than chance."""
    rows, having = [*failing, *passing], dict[str, int]()  # sets of rows, as bits
    for index, row in enumerate(rows):
        for trait in traits_of(row):
            having[trait] = having.get(trait, 0) | 1 << index
    left = (1 << len(failing)) - 1
    passed = (1 << len(rows)) - 1 - left
    while left and (best := _best_rule(having, left, passed)):
        rule, covered = _widened(best, having, left, passed)
        members = [row for index, row in enumerate(rows) if (covered & left) >> index & 1]
        shared = f"{'all ' * (len(members) > 1)}with {_listed(rule)}"
        if is_one_cause and len(members) < len(failing):
            yield _cause(failing, symptom, f"{len(members)} of them with {_listed(rule)}")
            return
        others = (covered & passed).bit_count()
        yield _cause(members, symptom, shared + f"; {others} more like them passed" * bool(others))
        left &= ~covered
    rest = [row for index, row in enumerate(failing) if left >> index & 1]
    if len(rest) > len(passing) or (rest and symptom):
        yield _cause(rest, symptom, "in most trials" * (not symptom))
        return
    for probe, members in group_by(rest, lambda row: row.probe).items():
        yield _cause(members, symptom, f"in the probe {probe}")


def _best_rule(having: dict[str, int], failed: int, passed: int) -> Rule | None:
    traits = {trait: rows for trait, rows in having.items() if rows & failed}
    beam, best, best_score = {failed | passed: Rule()}, None, 0.0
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
    """Without a trait that only says where the fault shows most, and the rows that it covers."""

    def rows_of(traits: Rule) -> int:
        return functools.reduce(operator.and_, (having[trait] for trait in traits))

    for wider in itertools.combinations(rule, len(rule) - 1) if len(rule) > 1 else ():
        gained = rows_of(wider) & ~rows_of(rule)
        fails, passes = (gained & failed).bit_count(), (gained & passed).bit_count()
        if fails and fails >= passes:
            return _widened(wider, having, failed, passed)
    return rule, rows_of(rule)


def _score(covered: int, failed: int, passed: int) -> float:
    """The gain in log-likelihood, less for a broad rule that may span several causes."""
    fails, passes = (covered & failed).bit_count(), (covered & passed).bit_count()
    all_fails, all_passes = failed.bit_count(), passed.bit_count()
    if fails * all_passes <= passes * all_fails:
        return 0.0
    inside, outside = _fit(fails, passes), _fit(all_fails - fails, all_passes - passes)
    return (inside + outside - _fit(all_fails, all_passes)) * math.sqrt(fails / (fails + passes))


def _fit(*counts: int) -> float:
    return sum(count * math.log(count / sum(counts)) for count in counts if count)


def _listed(phrases: Rule) -> str:
    ordered = sorted(
        phrases, key=lambda phrase: (phrase.startswith("the "), phrase.startswith("no "))
    )
    return " and ".join(filter(None, (", ".join(ordered[:-1]), ordered[-1])))


def _cause(rows: list[Row], symptom: str, shared: str) -> Cause:
    shrunk = [row for row in rows if "smallest" in (row.accuracy or {})]
    example = shrunk[0] if shrunk else min(rows, key=_work)
    failures = f"{len(rows)} failure{'s' * (len(rows) > 1)}"
    return Cause(rows, ", ".join(filter(None, (f"{failures} {symptom}".strip(), shared))), example)


def _work(row: Row) -> int:
    return row.case.n_heads * sum(queries * keys for queries, keys in row.case.lengths)
