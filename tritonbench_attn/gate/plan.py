"""Which trials a kernel gets, in which dtypes and with which passes."""

import dataclasses
import importlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import HALF_DTYPES, Case, is_quantised
from tritonbench_attn.families.softmax.probes import cases, combinations, invariance
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.gate.catalog import BATCHINGS, CASES, COMBINATIONS, INVARIANCE, choose_probes
from tritonbench_attn.gate.trial import Scope, Trial
from tritonbench_attn.problem import Mode
from tritonbench_attn.workloads.workload import Problem

_TOO_SLOW = "each case costs it a compilation on the CPU: name the probe, or use --level full"


@dataclass(frozen=True)
class Step:
    """One trial in one dtype and one mode."""

    probe: str
    number: int  # of the trial within its probe, from 1
    trial: Trial
    case: Case
    mode: Mode
    op: str | None = None  # the user's operator, if the case is theirs and may not be changed
    skip_reason: str | None = None

    def seed(self, base: int) -> int:
        """Differs between trials, or a result cached by shape would look right."""
        if (self.probe, self.number) == (CASES, 1):
            return base  # the very values of `run`
        return zlib.crc32(f"{base} {self.probe} {self.number}".encode())


def plan(scope: Scope, config: CheckConfig, problems: Sequence[Problem] = ()) -> list[Step]:
    given = list(dict.fromkeys((problem.op, problem.case) for problem in problems))
    steps = [
        step for probe in choose_probes(config) for step in _steps(probe, scope, config, given)
    ]
    if steps or config.trial is None:
        return steps
    raise UsageError(f"{scope.backend.name} has no such trial of {config.probes[0]}")


def search(scope: Scope, config: CheckConfig) -> Iterator[Step]:
    """Generated trials beyond those of the plan, without end."""
    for round_ in itertools.count(len(combinations.rounds(scope))):
        trials = list(combinations.trials_of_round(scope, round_))
        if not trials:
            return
        for number, trial in trials:
            yield from _in_dtypes(COMBINATIONS, number, trial, scope, config)


def _steps(
    probe: str, scope: Scope, config: CheckConfig, given: Sequence[tuple[str, Case]]
) -> Iterator[Step]:
    is_claimed = scope.backend.batch_invariant or config.batch_invariant
    if probe == INVARIANCE and not (is_claimed or probe in config.probes):
        return
    if probe == CASES or (probe == INVARIANCE and given and (config.trial or 0) <= len(BATCHINGS)):
        for op, case in given:
            own = cases.trials_of(case, scope) if probe == CASES else invariance.trials_of(case)
            for number, trial in enumerate(own, 1):
                if config.trial in (None, number):
                    yield from _in_modes(
                        Step(probe, number, trial, case, Mode.FWD, op), scope, config
                    )
        return
    trials = list(_numbered(probe, scope, config))
    # Only our own adapter of torch's kernel is let off. A user's kernel gets every trial.
    is_thinned = scope.backend.name == "flex_attention" and not scope.has_real_gpu
    is_thinned &= not (scope.is_full or config.probes)
    for number, trial in trials:
        if config.trial is not None and given:
            for op, case in given:
                yield from _in_modes(Step(probe, number, trial, case, Mode.FWD, op), scope, config)
            continue
        steps = list(_in_dtypes(probe, number, trial, scope, config))
        is_kept = probe == "features" or number in (trials[0][0], trials[-1][0])
        for step in steps:
            is_run = not is_thinned or (is_kept and step.case == steps[0].case)
            yield step if is_run else dataclasses.replace(step, skip_reason=_TOO_SLOW)


def _numbered(probe: str, scope: Scope, config: CheckConfig) -> Iterator[tuple[int, Trial]]:
    """The probe's trials, or the one that --trial names."""
    wanted = config.trial if probe in config.probes else None
    if probe == COMBINATIONS:
        rounds = [wanted // combinations.NUMBERS_A_ROUND] if wanted else combinations.rounds(scope)
        trials = (each for n in rounds for each in combinations.trials_of_round(scope, n))
    else:
        module = importlib.import_module(f"tritonbench_attn.families.softmax.probes.{probe}")
        trials = (each for each in enumerate(module.trials(scope), 1))
    return (each for each in trials if wanted in (None, each[0]))


def _in_dtypes(
    probe: str, number: int, trial: Trial, scope: Scope, config: CheckConfig
) -> Iterator[Step]:
    for dtype in _dtypes(trial, number, scope, config.workload.dtypes):
        case = edits.in_dtype(trial.case, dtype)
        yield from _in_modes(Step(probe, number, trial, case, Mode.FWD), scope, config)


def _in_modes(step: Step, scope: Scope, config: CheckConfig) -> list[Step]:
    each = (step.probe, step.number) == (CASES, 1)
    modes = _modes(step.trial, step.case, scope, config, each=each)
    return [dataclasses.replace(step, mode=mode) for mode in modes]


def _modes(
    trial: Trial, case: Case, scope: Scope, config: CheckConfig, *, each: bool
) -> list[Mode]:
    """Unless `each` is wanted, one mode with a backward stands for all that require grad."""
    backend, asked = scope.backend, config.workload.modes
    is_fwd_only = backend.is_fwd_only(scope.device)
    has_backward = not is_fwd_only or bool(asked and backend.name in config.only)
    forward = Mode.FWD if is_fwd_only or is_quantised(case) else Mode.FWD_NO_GRAD
    runs_backward = has_backward and trial.backward and not is_quantised(case)
    modes = [m if runs_backward or not m.has_backward else forward for m in asked or [Mode.FWD_BWD]]
    if not each and (backward := [mode for mode in modes if mode.has_backward]):
        modes = [backward[0], *(mode for mode in modes if mode is Mode.FWD_NO_GRAD)]
    return list(dict.fromkeys(modes))


def _dtypes(trial: Trial, number: int, scope: Scope, asked: tuple[str, ...]) -> list[str]:
    dtypes = asked or scope.backend.claimed_dtypes
    if "kv_dtype" in trial.about:
        dtypes = tuple(dtype for dtype in dtypes if dtype in HALF_DTYPES)
    if trial.is_generated:
        return list(asked or [trial.case.dtype])
    if trial.dtypes:
        return [dtype for dtype in dtypes if dtype in trial.dtypes]
    if asked or scope.is_full or not dtypes:
        return list(dtypes)
    # fp32 and fp8 have probes of their own.
    main = [dtype for dtype in dtypes if dtype in HALF_DTYPES] or list(dtypes)
    first = (number - 1 if trial.turn is None else trial.turn) % len(main)
    return [main[first]] if trial.turn is not None else [*main[first:], *main[:first]]
