"""Gets a step's outcome, and steers the Triton launches that the kernel makes in it."""

import functools
from collections.abc import Callable, Collection

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.case import DTYPE_BYTES, Case
from tritonbench_attn.families.softmax.trials.recipes import draw
from tritonbench_attn.gate.kernel import Host, Kernel
from tritonbench_attn.gate.plan import Step
from tritonbench_attn.launches.launch_log import LaunchLog, Spread
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.records import SEPARATOR
from tritonbench_attn.verify.attempt import Attempt, NotApplicable
from tritonbench_attn.verify.verifier import Judge, Outcome, raised, verify


class Outcomes:
    def __init__(self, kernel: Kernel, config: CheckConfig, host: Host) -> None:
        self._kernel, self._config, self._host = kernel, config, host
        self._needing_zeros: set[str] = set()  # lines that load without `other`

    def of(
        self,
        step: Step,
        case: Case,
        mode: Mode,
        spread: Spread | None = None,
        configs: tuple[str, ...] = (),
    ) -> Outcome:
        """A load without `other` gives NaN. If only that fails the trial, it is run with zeros."""
        spread, known = spread or Spread(), () if self._config.strict else self._needing_zeros
        rank = functools.partial(spread.rank, step.seed(self._config.seed))
        run = functools.partial(self._run, step, case, mode, rank, configs)
        outcome, log = run(lambda line: line not in known)
        if outcome.verdict == "fail" and log.poisoned:
            zeroed, _ = run(lambda _: False)
            if zeroed.verdict not in ("pass", "imprecise"):
                outcome = zeroed
            elif lines := self._culprits(log.poisoned, run):
                outcome = outcome if self._config.strict else zeroed
                outcome.details["undefined_loads"] = SEPARATOR.join(lines)
        spread.count(log)
        return outcome

    def _culprits(
        self,
        lines: Collection[str],
        run: Callable[[Callable[[str], bool]], tuple[Outcome, LaunchLog]],
    ) -> list[str]:
        """None if NaN does not fail it again: the first failure was then of another kind."""

        def fails(poisoned: Collection[str]) -> bool:
            return run(poisoned.__contains__)[0].verdict == "fail"

        found = [line for line in lines if line in self._needing_zeros]
        found = found or [line for line in lines if fails([line])]
        found = found or (list(lines) if len(lines) > 1 and fails(lines) else [])
        self._needing_zeros.update(found)
        return found

    def _run(
        self,
        step: Step,
        case: Case,
        mode: Mode,
        rank: Callable[[str], tuple[int, ...]],
        configs: tuple[str, ...],
        poisons: Callable[[str], bool],
    ) -> tuple[Outcome, LaunchLog]:
        kernel, trial, config = self._kernel, step.trial, self._config
        target, size = TARGETS.get(config.arch or ""), case.id if step.op else _tile_size(case)
        log = LaunchLog(configs or config.configs, rank, poisons, target, size)
        lse = trial.lse and "return_lse" in kernel.backend.features
        seed, values = step.seed(config.seed), functools.partial(draw, trial.values)
        attempt = Attempt(kernel.backend, case, mode, kernel.device, seed, values, lse, log)
        judge = Judge(backward=attempt.backward, is_quick=not step.op)
        self._host.restart_timeout()
        outcome = verify(attempt, trial.procedure(attempt), self._host.guard, trial.poison, judge)
        outcome.details |= attempt.launch_details()
        if not (outcome.findings or outcome.error):
            outcome = raised(outcome, NotApplicable("it has nothing to check in this case"))
        if outcome.status == "error" and not step.op and not kernel.claims(case):
            unclaimed = case.dtype if case.d_head == case.d_head_v else "a v of another head dim"
            outcome = raised(outcome, NotApplicable(f"{unclaimed} is not claimed, and it raises"))
        return outcome, log


def _tile_size(case: Case) -> tuple[object, ...]:
    """All of a case that decides much of a kernel's shared memory."""
    width = (max(64, case.d_head, case.d_head_v) - 1).bit_length()
    is_aligned = case.d_head % 16 == 0  # aligned loads are pipelined
    return DTYPE_BYTES[case.dtype], width, is_aligned, case.kv_dtype
