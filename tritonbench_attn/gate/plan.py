"""Works out which trials a kernel gets, on which cases, in which dtypes and with which passes."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tritonbench_attn.backends.selection import FWD_ONLY_REASON, unavailable_reason
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.axis import DTYPE, GRADIENTS
from tritonbench_attn.gate.catalog import (
    BATCHINGS,
    CASES,
    COMBINATIONS,
    INVARIANCE,
    choose_probes,
    probes_of,
)
from tritonbench_attn.gate.covering import Space
from tritonbench_attn.gate.generator import Generator, main_dtypes
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.gate.quick import quick_steps
from tritonbench_attn.gate.steps import Plan, Step
from tritonbench_attn.gate.trial import BaseScope, BaseTrial
from tritonbench_attn.problem import BaseCase, Mode, Problem
from tritonbench_attn.reasons import Reason, Stop, joined

# A round's trials are numbered from a multiple of this, so a rerun need not make the earlier ones.
_NUMBERS_A_ROUND = 1000
_ROUNDS_AT_FULL = 3
_LARGE_BYTES, _LARGE_SIZE = 2**25, 2**24
_OUR_FLEX_ATTENTION = "tritonbench_attn_operators.backends.flex"
_TOO_SLOW = Reason(
    Stop.TOO_SLOW,
    "each case costs it a compilation on the CPU: name the probe, or use --level full",
)
Given = Sequence[tuple[str, BaseCase]]  # the user's cases, each with its operator
Unfitted = tuple[Step, BaseTrial]  # a step before its case is fitted to the kernel


class Planner:
    """Makes the steps for one kernel, and finds the trial of a step again."""

    def __init__(self, kernel: Kernel, config: CheckConfig) -> None:
        self._kernel, self._config = kernel, config
        self._backend = kernel.backend
        self._family = family_of(kernel.backend)
        self._generator = Generator(kernel, config.seed)
        self._scope = BaseScope(
            kernel.backend, kernel.device, config.level == "full", self._generator
        )
        self._is_fwd_only = kernel.backend.is_fwd_only(kernel.device)
        self._rounds = _ROUNDS_AT_FULL if self._scope.is_full else 1
        self._own_trials = functools.cache(self._list_own_trials)
        self._round = functools.cache(self._list_round)

    def plan(self, problems: Sequence[Problem]) -> Plan:
        """Lists the kernel's steps. `problems` are the user's own, if the config has any."""
        config = self._config
        own = [problem for problem in problems if problem.case.family == self._backend.family]
        if problems and not own:
            raise UsageError(
                f"{self._backend.name} computes {self._backend.family} attention, and the cases "
                f"are of {problems[0].case.family} attention"
            )
        given = list(dict.fromkeys((problem.op, problem.case) for problem in own))
        probes = choose_probes(config, self._backend.family)
        drafts = [list(self._drafts(probe, given)) for probe in probes]
        if config.trial is not None and not any(drafts):
            raise UsageError(f"{self._backend.name} has no such trial of {config.probes[0]}")
        if obstacle := self._obstacle():
            first = [step for of_probe in drafts for step, _ in of_probe][:1]
            steps = [dataclasses.replace(step, obstacle=obstacle) for step in first]
        else:
            steps = [step for of_probe in drafts for step in self._fitted(of_probe)]
        chosen = steps
        if config.level == "quick" and config.trial is None and not obstacle:
            chosen = quick_steps(steps, self.trial_of, self._family.axes, self._generator.space)
        convention = getattr(self._backend.function, "convention", None)
        left = sum(not step.obstacle for step in steps) - sum(not step.obstacle for step in chosen)
        return Plan(
            chosen,
            self._unclaimed(steps),
            convention,
            self._space(steps),
            left,
            self._backend.family,
        )

    def search(self, number: int) -> list[Step]:
        """Returns a round of generated trials beyond those of the plan. The first is number 0."""
        if self._obstacle():
            return []
        trials = self._round(self._rounds + number).items()
        return self._fitted(
            [d for n, trial in trials for d in self._in_dtypes(COMBINATIONS, n, trial)]
        )

    def trial_of(self, step: Step) -> BaseTrial:
        if step.op and _is_made_from_the_case(step.probe, step.number):
            return list(self._family.trials(step.probe, self._scope, step.case))[step.number - 1]
        if step.probe == COMBINATIONS:
            return self._family.generated_trial(step.case, step.handling, self._scope)
        return self._own_trials(step.probe)[step.number]

    def _obstacle(self) -> Reason | None:
        """Says why the kernel gets no trial at all."""
        is_named = self._backend.name in self._config.only
        if self._is_fwd_only and self._config.workload.is_backward_only and not is_named:
            return FWD_ONLY_REASON
        return unavailable_reason(self._backend, self._kernel.device)

    def _unclaimed(self, steps: Sequence[Step]) -> tuple[str, ...]:
        unclaimed = self._backend.list_unclaimed()
        if self._is_fwd_only:
            unclaimed.insert(0, "backward (fwd_only)")
        is_claimed = self._backend.batch_invariant or any(s.probe == INVARIANCE for s in steps)
        if not is_claimed and INVARIANCE in probes_of(self._backend.family):
            unclaimed.append("batch_invariant")
        return tuple(unclaimed)

    def _space(self, steps: Sequence[Step]) -> Space | None:
        """Returns what the generated trials are to cover, less the factors that the user fixed."""
        if self._config.trial or not any(step.probe == COMBINATIONS for step in steps):
            return None
        space = self._generator.space
        if self._config.workload.dtypes:
            space = space.without(DTYPE)
        if self._config.workload.modes:
            space = space.without(GRADIENTS)
        return space

    # Which trials there are.

    def _list_own_trials(self, probe: str) -> dict[int, BaseTrial]:
        return dict(enumerate(self._family.trials(probe, self._scope), 1))

    def _list_round(self, number: int) -> dict[int, BaseTrial]:
        drawn = enumerate(self._generator.round(number), number * _NUMBERS_A_ROUND + 1)
        return {n: self._family.generated_trial(*each, self._scope) for n, each in drawn}

    def _numbered(self, probe: str) -> dict[int, BaseTrial]:
        """Returns the probe's own trials, or the one that --trial names."""
        wanted = self._config.trial
        if probe == COMBINATIONS:
            rounds = [wanted // _NUMBERS_A_ROUND] if wanted else range(self._rounds)
            trials = {n: trial for each in rounds for n, trial in self._round(each).items()}
        else:
            trials = self._own_trials(probe)
        return {number: trial for number, trial in trials.items() if wanted in (None, number)}

    def _drafts(self, probe: str, given: Given) -> Iterator[Unfitted]:
        config = self._config
        is_claimed = self._backend.batch_invariant or config.batch_invariant
        if probe == INVARIANCE and not (is_claimed or probe in config.probes):
            return
        if given and _is_made_from_the_case(probe, config.trial or 1):
            for op, case in given:
                for number, trial in enumerate(self._family.trials(probe, self._scope, case), 1):
                    if config.trial in (None, number):
                        yield from self._in_modes(Step(probe, number, case, Mode.FWD, op), trial)
        elif given and config.trial is not None:  # one trial's method, on the user's cases
            for (number, trial), (op, case) in itertools.product(
                self._numbered(probe).items(), given
            ):
                yield from self._in_modes(Step(probe, number, case, Mode.FWD, op), trial)
        else:
            yield from self._on_its_own_cases(probe)

    def _on_its_own_cases(self, probe: str) -> Iterator[Unfitted]:
        trials = self._numbered(probe)
        # Only our own adapter of torch's kernel is let off. A user's kernel gets every trial.
        is_ours = getattr(self._backend.function, "__module__", None) == _OUR_FLEX_ATTENTION
        is_slow = is_ours and not self._scope.has_real_gpu
        is_thinned = is_slow and not (self._scope.is_full or self._config.probes)
        for number, trial in trials.items():
            drafts = list(self._in_dtypes(probe, number, trial))
            is_kept = probe == "features" or number in (min(trials), max(trials))
            for step, _ in drafts:
                if is_thinned and not (is_kept and step.case == drafts[0][0].case):
                    yield dataclasses.replace(step, obstacle=_TOO_SLOW), trial
                else:
                    yield step, trial

    # In which dtypes and modes.

    def _in_dtypes(self, probe: str, number: int, trial: BaseTrial) -> Iterator[Unfitted]:
        for dtype in self._dtypes(trial, number):
            yield from self._in_modes(
                Step(probe, number, trial.case.in_dtype(dtype), Mode.FWD), trial
            )

    def _dtypes(self, trial: BaseTrial, number: int) -> list[str]:
        asked = self._config.workload.dtypes
        if trial.is_generated:
            return list(asked or [trial.case.dtype])
        dtypes = [
            dtype
            for dtype in asked or self._backend.claimed_dtypes
            if self._family.axes.uses(trial.case.in_dtype(dtype), trial.about)
        ]
        if trial.dtypes:
            return [dtype for dtype in dtypes if dtype in trial.dtypes]
        if asked or self._scope.is_full or not dtypes:
            return dtypes
        main = main_dtypes(dtypes)
        if trial.turn is not None:
            return [main[trial.turn % len(main)]]
        first = (number - 1) % len(main)
        return main[first:] + main[:first]

    def _in_modes(self, step: Step, trial: BaseTrial) -> Iterator[Unfitted]:
        asked = self._config.workload.modes
        is_forced = bool(asked) and self._backend.name in self._config.only
        can_train = not self._is_fwd_only and step.case.has_backward
        has_backward = trial.backward and step.case.has_backward and (can_train or is_forced)
        # In `fwd` a kernel that can train gets inputs that require grad, which this trial lacks.
        forward = Mode.FWD_NO_GRAD if can_train else Mode.FWD
        modes = [
            forward if mode.has_backward and not has_backward else mode
            for mode in asked or [Mode.FWD_BWD]
        ]
        backward = [mode for mode in modes if mode.has_backward]
        # One backward stands for every mode that requires grad, except in the trial of `run`.
        if backward and (step.probe, step.number) != (CASES, 1):
            modes = [backward[0], *(mode for mode in modes if mode is Mode.FWD_NO_GRAD)]
        for mode in dict.fromkeys(modes):
            yield dataclasses.replace(step, mode=mode), trial

    # On which cases.

    def _fitted(self, drafts: Sequence[Unfitted]) -> list[Step]:
        """Moves one probe's steps inside the kernel's declared limits, which can make two alike."""
        steps = []
        seen: set[tuple[Mode, BaseTrial]] = set()
        turns = Counter[str]()  # each dtype goes through every configuration of an autotuner
        for draft, trial in drafts:
            step = draft if draft.obstacle else self._fit(draft, trial)
            step = dataclasses.replace(step, handling=trial.handling, is_large=self._is_large(step))
            essence = step.mode, dataclasses.replace(trial, case=step.case, about=(), turn=None)
            if step.obstacle:
                steps.append(step)
            elif essence not in seen:
                steps.append(dataclasses.replace(step, config_turn=turns[step.case.dtype]))
                turns[step.case.dtype] += 1
                seen.add(essence)
        return steps

    def _is_large(self, step: Step) -> bool:
        """Whether it is a case of the user's that needs all the threads, or much memory."""
        has_much_data = self._family.input_bytes(step.case) > _LARGE_BYTES
        return bool(step.op) and (has_much_data or step.case.size > _LARGE_SIZE)

    def _fit(self, step: Step, trial: BaseTrial) -> Step:
        kernel = self._kernel
        if step.op:  # the user's own case is never moved, and may lie outside its limits
            return dataclasses.replace(step, obstacle=kernel.declared_refusal(step.case))
        fit = kernel.nearest_declared(step.case, trial.about)
        if fit.case is None:
            reason = joined(fit.reasons or [Reason(Stop.LIMIT, "it takes no such case")])
            is_claimed = kernel.claims(step.case) and self._backend.claims_features(
                step.case, trial.about
            )
            return dataclasses.replace(step, obstacle=reason, is_declined=is_claimed)
        mode = Mode.FWD if step.mode.has_backward and not fit.case.has_backward else step.mode
        return dataclasses.replace(step, case=fit.case, mode=mode, limits=fit.reasons)


def _is_made_from_the_case(probe: str, number: int) -> bool:
    """Whether a probe builds this trial around a case of the user's, if it is given one."""
    return probe == CASES or (probe == INVARIANCE and number <= len(BATCHINGS))
