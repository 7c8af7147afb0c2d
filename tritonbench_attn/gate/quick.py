"""The quick level: those steps of the default level that find the most for their cost.

They are chosen by two rules, from what the kernel claims. So a quick failure is a failure at the
default level too, under the same trial's number.
"""

import dataclasses
from collections.abc import Callable, Sequence

from tritonbench_attn.gate.axis import Axes
from tritonbench_attn.gate.catalog import CASES, COMBINATIONS
from tritonbench_attn.gate.covering import Gaps, Space
from tritonbench_attn.gate.steps import Step
from tritonbench_attn.gate.trial import BaseTrial
from tritonbench_attn.results.repeats import group_by

_BUDGET = 950  # for the generated steps, in the units of `Axes.cost`
_SMALL = 30_000  # a case's size: two heads of two tiles by two


def quick_steps(
    steps: Sequence[Step], trial_of: Callable[[Step], BaseTrial], axes: Axes, space: Space
) -> list[Step]:
    """Returns the chosen steps, in their order. The user's own cases are all kept."""
    generated = [step for step in steps if step.probe == COMBINATIONS and not step.op]
    written = [step for step in steps if step.probe not in (COMBINATIONS, CASES) and not step.op]
    chosen = {*_most_for_their_cost(generated, axes, space), *_one_of_each_kind(written, trial_of)}
    return _assembling_only_the_widest([step for step in steps if step.op or step in chosen])


def _assembling_only_the_widest(steps: Sequence[Step]) -> list[Step]:
    """Leaves the whole compiler, which is slow, to the step that is least likely to fit a GPU."""
    able = [step for step in steps if not (step.op or step.obstacle)]
    widest = max(able, key=lambda step: (step.mode.has_backward, step.case.tile_key), default=None)
    return [
        step if step.op or step is widest else dataclasses.replace(step, assembles=False)
        for step in steps
    ]


def _most_for_their_cost(steps: Sequence[Step], axes: Axes, space: Space) -> list[Step]:
    """Takes the step that adds the most pairs and triples of levels for its cost, over and over."""
    settings = {
        step: axes.setting_of(step.case, step.handling) for step in steps if not step.obstacle
    }
    left = [(step, setting, axes.cost(setting)) for step, setting in settings.items()]
    gaps, spent, chosen = Gaps(space), 0.0, []
    while left and spent < _BUDGET:
        worths = [gaps.worth_of(setting) / cost for _, setting, cost in left]
        step, setting, cost = left.pop(worths.index(max(worths)))
        gaps.fill(setting)
        spent += cost
        chosen.append(step)
    return chosen or list(steps[:1])  # whose row says why none can run


def _one_of_each_kind(steps: Sequence[Step], trial_of: Callable[[Step], BaseTrial]) -> list[Step]:
    """Takes one step for each way in which a probe chooses its values and calls the kernel."""
    kinds = group_by(steps, lambda step: (step.probe, trial_of(step).method))
    chosen: list[Step] = []
    for alike in kinds.values():
        able = [step for step in alike if not step.obstacle] or alike
        small = [step for step in able if step.case.size <= _SMALL]
        if not small:
            chosen.append(min(able, key=lambda step: step.case.size))
            continue
        # A larger case has more edges. The dtypes take turns.
        last_dtype = chosen[-1].case.dtype if chosen else None
        chosen.append(max(small, key=lambda step: (step.case.size, step.case.dtype != last_dtype)))
    return chosen
