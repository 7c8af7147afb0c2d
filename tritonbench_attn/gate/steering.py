"""Makes further trials from what the kernel's own conditions compared in the generated ones.

A condition such as `causal and keys > 3000` has terms. If a term's number has followed one of the
case's quantities from trial to trial, that quantity is its lever. A goal is one side of a term's
edge, here 3,000 or 3,001 keys, in a trial in which that term decides the condition. A goal that no
trial has met is reached by pulling the levers of an earlier trial.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritonbench_attn.errors import UsageError
from tritonbench_attn.gate.axis import Quantity
from tritonbench_attn.gate.levers import Lever, edges_of, find_lever
from tritonbench_attn.gate.steps import Step
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.tracing.trace import IN_TILES, Comparison, Condition, Reading, Trace

_TRIALS_OF_AN_OUTCOME = 4  # a fault in a branch need not show in the first trial that enters it
_STARTS = 14  # earlier trials from which a goal is tried
_MOST_TERMS, _MOST_LEVERS = 16, 3  # of a condition; pulled at once beside the goal's own
# In the units of `BaseCase.tiles`: for one trial, and for all that open branches or only try edges.
_MOST_TILES, _TILES_FOR_BRANCHES, _TILES_FOR_EDGES = 2500, 5000, 450
_TILES_OF_A_CALL = 20


class Seen(NamedTuple):
    step: Step
    reading: Reading


class _Goal(NamedTuple):
    term: int
    edge: int  # an index into `edges_of`


def steered_steps(
    traced: Sequence[tuple[Step, Trace]],
    quantities: Sequence[Quantity],
    is_taken: Callable[[BaseCase], bool],
    seed: int,
) -> list[Step]:
    """Returns the next steps. `traced` holds the generated steps so far, and the steered ones."""
    sightings: dict[Condition, list[Seen]] = {}
    for step, trace in traced:
        for condition, reading in trace.readings.items():
            if len(reading) <= _MOST_TERMS and any(isinstance(t, Comparison) for t in reading):
                sightings.setdefault(condition, []).append(Seen(step, reading))
    rng = random.Random(seed)
    # Neither the files' paths nor the order of the workers may change the result.
    conditions = sorted(sightings, key=lambda each: (each.line.number, each.text))
    rng.shuffle(conditions)
    targets = [_Target(each, sightings[each], quantities, is_taken, rng) for each in conditions]

    steps = {(step.number, step.case): step for step, _ in traced}
    known = len(steps)
    for opens_branches, budget in ((True, _TILES_FOR_BRANCHES), (False, _TILES_FOR_EDGES)):
        if not opens_branches and any(step.steered_to for step, _ in traced):
            break  # later rounds only go deeper into the branches that were opened
        for target in targets:
            for step in target.steps(opens_branches=opens_branches) if budget > 0 else ():
                cost = step.case.tiles + _TILES_OF_A_CALL
                if cost <= budget and (step.number, step.case) not in steps:
                    steps[step.number, step.case] = step
                    budget -= cost
    return list(steps.values())[known:]


@dataclass
class _Target:
    """One condition, and the trials that have met it or are about to."""

    condition: Condition
    sightings: list[Seen]
    quantities: Sequence[Quantity]
    is_taken: Callable[[BaseCase], bool]
    rng: random.Random

    def __post_init__(self) -> None:
        self._starts = list(self.sightings)
        self._levers: dict[int, Lever] = {}
        for term in range(len(self.sightings[0].reading)):
            found = [(seen.step.case, seen.reading[term]) for seen in self.sightings]
            compared = [(case, each) for case, each in found if isinstance(each, Comparison)]
            if lever := find_lever(compared, self.quantities, self.rng):
                self._levers[term] = lever

    def steps(self, *, opens_branches: bool) -> Iterator[Step]:
        """Yields steps for outcomes that few trials have had, or for edges that none has."""
        for goal in self._goals():
            if opens_branches and not self._has_rare_outcome():
                return
            if not opens_branches and any(self._meets(goal, s.reading) for s in self.sightings):
                continue
            for seen in self._ways_to(goal):
                if opens_branches and not self._is_rare(self._outcome(seen.reading)):
                    break
                self.sightings.append(seen)
                yield seen.step
                if not opens_branches:
                    break

    def _goals(self) -> Iterator[_Goal]:
        for term, lever in self._levers.items():
            readings = (seen.reading[term] for seen in self._starts)
            example = next(each for each in readings if isinstance(each, Comparison))
            yield from (_Goal(term, edge) for edge in range(len(edges_of(example, lever.side))))

    def _has_rare_outcome(self) -> bool:
        first = self.sightings[0].reading[0]
        is_tiling = isinstance(first, Comparison) and first.operator == IN_TILES
        return not is_tiling and (self._is_rare(True) or self._is_rare(False))

    def _is_rare(self, outcome: bool | None) -> bool:
        having = (seen for seen in self.sightings if self._outcome(seen.reading) == outcome)
        return len(list(itertools.islice(having, _TRIALS_OF_AN_OUTCOME))) < _TRIALS_OF_AN_OUTCOME

    def _outcome(self, reading: Reading) -> bool:
        """Terms that could not be read are taken to hold, as most conditions are conjunctions."""
        return self.condition.formula.holds([term is None or bool(term) for term in reading])

    def _decides(self, term: int, reading: Reading) -> bool:
        either = ((*reading[:term], truth, *reading[term + 1 :]) for truth in (False, True))
        return len(set(map(self._outcome, either))) == 2

    def _meets(self, goal: _Goal, reading: Reading) -> bool:
        compared, lever = reading[goal.term], self._levers[goal.term]
        if not isinstance(compared, Comparison):
            return False
        is_at_edge = compared[lever.side] == edges_of(compared, lever.side)[goal.edge]
        return is_at_edge and self._decides(goal.term, reading)

    def _ways_to(self, goal: _Goal) -> list[Seen]:
        """Returns trials that should meet the goal: the cheap ones, with a backward if they can."""
        able = [seen for seen in self._starts if any(self._flips_for(goal, seen.reading))]
        self.rng.shuffle(able)
        cheapest = sorted(able[_STARTS // 2 :], key=lambda seen: seen.step.case.tiles)
        starts = [*able[: _STARTS // 2], *cheapest[: _STARTS // 2]]
        ways = [way for start in starts if (way := self._way_from(start, goal))]
        ample = 3 * min((way.step.case.tiles for way in ways), default=0) + _TILES_OF_A_CALL
        return sorted(ways, key=lambda w: (w.step.case.tiles > ample, not w.step.mode.has_backward))

    def _flips_for(self, goal: _Goal, reading: Reading) -> Iterator[tuple[int, ...]]:
        """Yields the goal's term with each set of others that must turn over for it to decide."""
        movable = [term for term in self._levers if isinstance(reading[term], Comparison)]
        if goal.term not in movable:
            return
        movable.remove(goal.term)
        for count in range(_MOST_LEVERS + 1):
            for terms in itertools.combinations(movable, count):
                flipped = tuple(not each if i in terms else each for i, each in enumerate(reading))
                if self._decides(goal.term, flipped):
                    yield (goal.term, *terms)
                    return

    def _way_from(self, start: Seen, goal: _Goal) -> Seen | None:
        # One lever can move another's term, as a group moves queries times group.
        for order in itertools.permutations(next(self._flips_for(goal, start.reading))):
            try:
                seen = self._pulled_in_turn(start, order, goal)
            except UsageError:  # there is no such case
                continue
            case = seen.step.case
            is_possible = case.tiles <= _MOST_TILES and self._decides(goal.term, seen.reading)
            if is_possible and case != start.step.case and self.is_taken(case):
                step = dataclasses.replace(
                    seen.step, steered_to=str(self.condition.line), limits=()
                )
                return Seen(step, seen.reading)
        return None

    def _pulled_in_turn(self, start: Seen, terms: Sequence[int], goal: _Goal) -> Seen:
        seen = start
        for term in terms:
            compared, lever = seen.reading[term], self._levers[term]
            assert isinstance(compared, Comparison)
            edges = edges_of(compared, lever.side)
            if term == goal.term:
                wanted = edges[goal.edge]
            elif bool(compared) == bool(start.reading[term]):
                turned = (n for n in edges if bool(lever.moved(compared, n)) != bool(compared))
                wanted = next(turned, edges[0])
            else:
                continue
            is_upward = wanted == max(edges)
            seen = self._moved(seen, lever.pulled(seen.step.case, wanted, is_upward=is_upward))
        return seen

    def _moved(self, seen: Seen, case: BaseCase) -> Seen:
        """Returns the step on another case, with the reading that the levers foretell."""
        reading = list(seen.reading)
        for term, lever in self._levers.items():
            compared, value = reading[term], lever.value_in(case)
            if isinstance(compared, Comparison) and value not in (
                None,
                lever.value_in(seen.step.case),
            ):
                reading[term] = lever.moved(compared, value or 0)
        return Seen(dataclasses.replace(seen.step, case=case), tuple(reading))
