"""The gate for one kernel: runs the steps of its plan, and gives a row for each."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import MachineCodeError, summarize
from tritonbench_attn.gate.catalog import COMBINATIONS, Outline
from tritonbench_attn.gate.covering import Space
from tritonbench_attn.gate.fitting import Fit
from tritonbench_attn.gate.generator import Generator
from tritonbench_attn.gate.kernel import Host, Kernel
from tritonbench_attn.gate.plan import Step, plan, search
from tritonbench_attn.gate.rows import Rows
from tritonbench_attn.gate.shrink import shrink
from tritonbench_attn.gate.trial import Scope
from tritonbench_attn.gate.values import draw
from tritonbench_attn.problem.case import DTYPE_BYTES, Case
from tritonbench_attn.problem.modes import Mode
from tritonbench_attn.registry.backend import KEYWORDS, Backend
from tritonbench_attn.registry.support import FWD_ONLY_REASON, unavailable_reason
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.attempt import Attempt, NotApplicable
from tritonbench_attn.verify.verifier import Judge, Outcome, raised, verify
from tritonbench_attn.workloads.request import Problem

# Shrinking ends early for a kernel that is slow, or that fails nearly every probe.
_SHRINK_RUNS, _SHRINK_SECONDS, _ALL_SHRINKING_SECONDS = 120, 10, 30
_MASKS = frozenset(("mask", "mask_mod"))  # either will do
_DETAILS = ("max_seqlen_q", "max_seqlen_k", "_descale")  # keywords that only accompany a feature


@dataclass(frozen=True)
class Update:
    row: Row
    is_final: bool = True  # if not, it is what to record should the process die before the next


class Gate:
    """`problems` are those of the config's workload. `command` loads and selects this kernel."""

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        config: CheckConfig,
        problems: Sequence[Problem] = (),
        command: Sequence[str] = (),
        host: Host | None = None,
    ) -> None:
        self._config, self._host = config, host or Host()
        self._kernel = Kernel(backend, device, self._host)
        self._seen: set[object] = set()
        self._shrunk_probes: set[str] = set()
        self._shrinking_seconds = 0.0

        is_fwd_only = backend.is_fwd_only(device)
        self._rows = Rows(backend.name, config, tuple(command), is_fwd_only)
        self._obstacle = unavailable_reason(backend, device)
        if is_fwd_only and config.workload.is_backward_only and backend.name not in config.only:
            self._obstacle = FWD_ONLY_REASON
        generator = Generator(self._kernel, config.seed)
        self._scope = Scope(backend, device, config.level == "full", generator)
        self.steps = plan(self._scope, config, problems)
        if self._obstacle:
            del self.steps[1:]

    def outline(self) -> Outline:
        backend, device = self._kernel.backend, self._kernel.device
        claimed = backend.features | ({"mask", "mask_mod"} if _MASKS & backend.features else set())
        unclaimed = [
            *(["backward (fwd_only)"] if backend.is_fwd_only(device) else []),
            *(name for name in KEYWORDS if name not in claimed and not name.endswith(_DETAILS)),
            *(dtype for dtype in DTYPE_BYTES if dtype not in backend.claimed_dtypes),
        ]
        return Outline(
            tuple(step.probe for step in self.steps),
            tuple(unclaimed),
            getattr(backend.function, "convention", None),
            self._space(),
        )

    def _space(self) -> Space | None:
        """Without the factors that the user has fixed."""
        workload = self._config.workload
        if self._config.trial or not any(step.probe == COMBINATIONS for step in self.steps):
            return None
        fixed = ["dtype"] * bool(workload.dtypes) + ["gradients"] * bool(workload.modes)
        return self._scope.generator.space.without(*fixed)

    def all_steps(self) -> Iterator[Step]:
        """Those of the plan, and then more for as long as --minutes says."""
        yield from self.steps
        if self._config.minutes and not self._obstacle:
            end = time.monotonic() + 60 * self._config.minutes
            more = search(self._scope, self._config)
            yield from itertools.takewhile(lambda _: time.monotonic() < end, more)

    def rows(self) -> Iterator[Row]:
        for step in self.all_steps():
            yield from (update.row for update in self.run(step) if update.is_final)

    def run(self, step: Step) -> Iterator[Update]:
        if reason := self._obstacle or step.skip_reason:
            yield Update(self._rows.skipped(step, step.case, reason))
            return
        if step.op:
            reason = self._kernel.declared_refusal(step.case)
            fit = Fit(None, (reason,)) if reason else Fit(step.case)
        else:
            fit = self._kernel.nearest_declared(step.case, step.trial.about)
        if fit.case is None:
            reason = "; ".join(fit.reasons) or "it takes no such case"
            # The user's own cases may lie outside its limits. A probe's are moved inside them.
            is_declined = not step.op and self._kernel.claims_trial(step.case, step.trial.about)
            yield Update(self._rows.skipped(step, step.case, reason, is_declined=is_declined))
            return
        # Limits can turn two trials into one.
        trial = dataclasses.replace(step.trial, case=fit.case, about=(), turn=None)
        if (step.probe, step.mode, trial) not in self._seen:
            self._seen.add((step.probe, step.mode, trial))
            yield from self._run_case(step, fit.case, fit.reasons)
        if error := self._kernel.machine_code:  # it may have fallen back on other maths since
            self._kernel.machine_code = None
            yield Update(self._rows.skipped(step, fit.case, str(error)))

    def _run_case(self, step: Step, wanted: Case, limits: tuple[str, ...]) -> Iterator[Update]:
        """While the kernel refuses, try its forward alone, and then the nearest cases."""
        refusal, has_row, is_declined = None, False, self._kernel.claims(wanted) or bool(step.op)
        for case, mode, more in self._candidates(step, wanted):
            if has_row and not mode.has_backward:
                if case == wanted:
                    continue
                break
            yield Update(self._rows.pending(step, case, mode), is_final=False)
            outcome = self._outcome(step, case, mode)
            if outcome.error and outcome.status == "skipped":
                # Another case might avoid the machine code, and would then pass in its name.
                is_final = isinstance(outcome.error, MachineCodeError)
                is_pointless = (
                    isinstance(outcome.error, NotApplicable) and not step.trial.is_generated
                )
                if is_final or (refusal is None and is_pointless):
                    refusal, is_declined = outcome.summary, False
                    break
                refusal = refusal or summarize(outcome.error)
            elif self._rows.is_forced(step.mode) and not mode.has_backward:
                refused = raised(Outcome(), RuntimeError(refusal))
                yield Update(self._rows.finished(step, case, step.mode, refused, []))
                return
            else:
                has_row = True
                notes = [*limits, *more, f"no backward: {refusal}" if mode != step.mode else None]
                yield from self._report(step, case, mode, outcome, notes)
                is_whole = mode.has_backward == step.mode.has_backward
                if is_whole or case != wanted or outcome.verdict == "fail":
                    break
            yield Update(self._rows.pending(step, wanted, step.mode), is_final=False)
        if not has_row:
            yield Update(self._rows.skipped(step, wanted, refusal or "", is_declined=is_declined))

    def _candidates(self, step: Step, wanted: Case) -> Iterator[tuple[Case, Mode, tuple[str, ...]]]:
        backend, device = self._kernel.backend, self._kernel.device
        modes = [step.mode, *[Mode.FWD] * step.mode.has_backward]
        if backend.needs_grad(modes[-1], device):
            modes.append(Mode.FWD_NO_GRAD)
        yield from ((wanted, mode, ()) for mode in modes)
        for mode in () if step.op else modes:
            tried = {wanted, None}
            for fit in self._kernel.nearest_taken(wanted, step.trial.about, mode.has_backward):
                if fit.case and fit.case not in tried:
                    tried.add(fit.case)
                    yield fit.case, mode, fit.reasons

    def _outcome(self, step: Step, case: Case, mode: Mode) -> Outcome:
        kernel, trial = self._kernel, step.trial
        lse = trial.lse and "return_lse" in kernel.backend.features
        seed, values = step.seed(self._config.seed), functools.partial(draw, trial.values)
        attempt = Attempt(kernel.backend, case, mode, kernel.device, seed, values, lse)
        judge = Judge(backward=attempt.backward, is_quick=not step.op)
        self._host.restart_timeout()
        outcome = verify(attempt, trial.procedure(attempt), self._host.guard, trial.poison, judge)
        if outcome.status == "error" and not step.op and not kernel.claims(case):
            unclaimed = case.dtype if case.d_head == case.d_head_v else "a v of another head dim"
            return raised(outcome, NotApplicable(f"{unclaimed} is not claimed, and it raises"))
        return outcome

    def _report(
        self, step: Step, case: Case, mode: Mode, outcome: Outcome, notes: list[str | None]
    ) -> Iterator[Update]:
        row = self._rows.finished(step, case, mode, outcome, notes)
        may_shrink = self._config.shrink and step.trial.shrinks and not case.capture
        if row.verdict == "fail" and may_shrink and step.probe not in self._shrunk_probes:
            self._shrunk_probes.add(step.probe)
            yield Update(row, is_final=False)
            smallest = self._shrink(step, case, mode, outcome)
            row = self._rows.with_smallest(row, step, smallest)
        yield Update(row)

    def _shrink(self, step: Step, case: Case, mode: Mode, original: Outcome) -> Case:
        started, runs = time.monotonic(), 0
        seconds = _SHRINK_SECONDS if self._shrinking_seconds < _ALL_SHRINKING_SECONDS else 1

        def fails(smaller: Case) -> bool:
            nonlocal runs
            is_spent = runs >= _SHRINK_RUNS or time.monotonic() - started > seconds
            if is_spent or self._kernel.declared_refusal(smaller):
                return False
            runs += 1
            outcome = self._outcome(step, smaller, mode)
            return outcome.verdict == "fail" and type(outcome.error) is type(original.error)

        smallest = shrink(case, fails, keep=step.trial.about)
        self._shrinking_seconds += time.monotonic() - started
        return smallest
