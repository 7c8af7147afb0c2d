"""The gate for one kernel: runs the steps of its plan, and gives a row for each."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tritonbench_attn.backends.backend import KEYWORDS, Backend
from tritonbench_attn.backends.selection import FWD_ONLY_REASON, unavailable_reason
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import NeedsGpuError, summarize
from tritonbench_attn.families.softmax.case import DTYPE_BYTES, KV_DTYPES, Case, is_quantised
from tritonbench_attn.families.softmax.trials.slips import likely_slip
from tritonbench_attn.gate.catalog import COMBINATIONS, INVARIANCE, Outline
from tritonbench_attn.gate.causes import SYMPTOMS, Diagnosis
from tritonbench_attn.gate.covering import Space
from tritonbench_attn.gate.fitting import Fit
from tritonbench_attn.gate.generator import Generator
from tritonbench_attn.gate.kernel import Host, Kernel
from tritonbench_attn.gate.outcomes import Outcomes
from tritonbench_attn.gate.plan import Step, plan, search
from tritonbench_attn.gate.rows import Rows
from tritonbench_attn.gate.shrink import shrink
from tritonbench_attn.gate.trial import Scope, Trial
from tritonbench_attn.launches.launch_log import Spread
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.attempt import CouldNotFail, NotApplicable
from tritonbench_attn.verify.verifier import Outcome, raised
from tritonbench_attn.workloads.workload import Problem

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
        self._config, host = config, host or Host()
        self._kernel = Kernel(backend, device, host)
        self._outcomes, self._spread = Outcomes(self._kernel, config, host), Spread()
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
        is_invariant = backend.batch_invariant or any(s.probe == INVARIANCE for s in self.steps)
        unclaimed = [
            *(["backward (fwd_only)"] if backend.is_fwd_only(device) else []),
            *(name for name in KEYWORDS if name not in claimed and not name.endswith(_DETAILS)),
            *(dtype for dtype in DTYPE_BYTES if dtype not in backend.claimed_dtypes),
            *(f"{dtype} cache" for dtype in KV_DTYPES if dtype not in backend.claimed_kv_dtypes),
            *["batch_invariant"] * (not is_invariant),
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
        if is_quantised(fit.case) and step.mode.has_backward:  # it takes no cache but such a one
            step = dataclasses.replace(step, mode=Mode.FWD)
        # Limits can turn two trials into one.
        trial = dataclasses.replace(step.trial, case=fit.case, about=(), turn=None)
        if (step.probe, step.mode, trial) not in self._seen:
            self._seen.add((step.probe, step.mode, trial))
            spread = Spread() if step.op else self._spread  # a user's case gets every one
            yield from self._run_case(step, fit.case, fit.reasons, spread)
            while spread.is_unfinished:
                yield from self._run_case(step, fit.case, fit.reasons, spread)
        if error := self._kernel.needs_gpu:  # it may have fallen back on other maths since
            self._kernel.needs_gpu = None
            yield Update(self._rows.skipped(step, fit.case, str(error)))

    def _run_case(
        self, step: Step, wanted: Case, limits: tuple[str, ...], spread: Spread
    ) -> Iterator[Update]:
        """While the kernel refuses, try its forward alone, and then the nearest cases."""
        refusal, has_row, is_declined = None, False, self._kernel.claims(wanted) or bool(step.op)
        for case, mode, more in self._candidates(step, wanted):
            if has_row and not mode.has_backward:
                if case == wanted:
                    continue
                break
            yield Update(self._rows.pending(step, case, mode), is_final=False)
            outcome = self._outcomes.of(step, case, mode, spread)
            if isinstance(outcome.error, CouldNotFail):
                yield Update(self._rows.unchecked(step, case, str(outcome.error)))
                return
            if outcome.error and outcome.status == "skipped":
                # Another case might avoid the machine code, and would then pass in its name.
                is_final = isinstance(outcome.error, NeedsGpuError)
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
                has_mode = fit.case and not (mode.has_backward and is_quantised(fit.case))
                if fit.case and has_mode and fit.case not in tried:
                    tried.add(fit.case)
                    yield fit.case, mode, fit.reasons

    def diagnose(self, examples: list[Row]) -> Diagnosis:
        return Diagnosis(list(map(self._shrunk, examples)), self._slip())

    def _shrunk(self, row: Row) -> Row:
        """A failed row of an earlier run of this gate, with its smallest case."""
        has_run = row.verdict == "fail" and row.status in ("ok", "error")
        if not (has_run and self._config.shrink) or "smallest" in (row.accuracy or {}):
            return row
        number, probe = int((row.details or {})["trial"] or 0), row.probe or ""
        config = dataclasses.replace(self._config, probes=(probe,), trial=number, minutes=0)
        steps = [step for step in self.steps if (step.probe, step.number) == (probe, number)]
        steps = [s for s in steps if s.case == row.case or not s.op] or plan(self._scope, config)
        step = next((step for step in steps if step.case.dtype == row.case.dtype), steps[0])
        if not step.trial.shrinks or row.case.capture:
            return row
        outcome = self._outcomes.of(step, row.case, Mode(row.mode), configs=row.configs)
        return self._with_smallest(row, step, outcome) if outcome.verdict == "fail" else row

    def _slip(self) -> str | None:
        def verdict(trial: Trial) -> str | None:
            case = dataclasses.replace(trial.case, dtype=self.steps[0].case.dtype)
            step = Step("slip", 0, trial, case, Mode.FWD_NO_GRAD)
            return self._outcomes.of(step, case, step.mode).verdict

        return likely_slip(self._kernel, verdict)

    def _report(
        self, step: Step, case: Case, mode: Mode, outcome: Outcome, notes: list[str | None]
    ) -> Iterator[Update]:
        row = self._rows.finished(step, case, mode, outcome, notes)
        may_shrink = self._config.shrink and step.trial.shrinks and not case.capture
        if row.verdict == "fail" and may_shrink and step.probe not in self._shrunk_probes:
            self._shrunk_probes.add(step.probe)
            yield Update(row, is_final=False)
            row = self._with_smallest(row, step, outcome)
        yield Update(row)

    def _with_smallest(self, row: Row, step: Step, original: Outcome) -> Row:
        started, runs = time.monotonic(), 0
        seconds = _SHRINK_SECONDS if self._shrinking_seconds < _ALL_SHRINKING_SECONDS else 1

        def fails(smaller: Case) -> bool:
            nonlocal runs
            is_spent = runs >= _SHRINK_RUNS or time.monotonic() - started > seconds
            if is_spent or self._kernel.declared_refusal(smaller):
                return False
            runs += 1
            outcome = self._outcomes.of(step, smaller, Mode(row.mode), configs=row.configs)
            return outcome.verdict == "fail" and _symptom(outcome) == _symptom(original)

        smallest = shrink(row.case, fails, keep=step.trial.about)
        self._shrinking_seconds += time.monotonic() - started
        return self._rows.with_smallest(row, step, smallest)


def _symptom(outcome: Outcome) -> object:
    """What a smaller case must keep, or it might show another fault."""
    failed = {finding.tensor for finding in outcome.findings if finding.verdict == "fail"}
    return type(outcome.error), outcome.places[:1], failed & SYMPTOMS.keys()
