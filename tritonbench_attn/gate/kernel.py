"""The kernel under test: what it claims, and what it turns out to refuse."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from tritonbench_attn.backends.backend import Backend
from tritonbench_attn.backends.binding import Binding
from tritonbench_attn.backends.selection import keywords_used, unsupported_reasons
from tritonbench_attn.errors import NeedsGpuError, is_refusal, summarize
from tritonbench_attn.families.softmax.case import FEATURES, Case
from tritonbench_attn.families.softmax.trials.recipes import blank_inputs
from tritonbench_attn.gate.fitting import Fit, Fitter
from tritonbench_attn.verify.verifier import Guard


@dataclass(frozen=True)
class Host:
    """What a worker process adds. Without one, a crash or a hang ends the caller too."""

    guard: Guard = contextlib.nullcontext
    restart_timeout: Callable[[], None] = lambda: None


class Kernel:
    def __init__(self, backend: Backend, device: torch.device, host: Host) -> None:
        self.backend, self.device, self._host = backend, device, host
        self.needs_gpu: NeedsGpuError | None = None  # met while its limits were sought
        self._declared = Fitter(backend, self.declared_refusal)
        self._tried = {
            backward: Fitter(backend, functools.partial(self._refusal, backward=backward))
            for backward in (False, True)
        }

    def declared_refusal(self, case: Case) -> str | None:
        return "; ".join(unsupported_reasons(self.backend, case, self.device)) or None

    def nearest_declared(self, wanted: Case, about: tuple[str, ...]) -> Fit:
        if self.declared_refusal(wanted) is None:
            return Fit(wanted)
        return self._declared.fit(wanted, about, jointly=True)

    def nearest_taken(self, wanted: Case, about: tuple[str, ...], backward: bool) -> Iterator[Fit]:
        """For a kernel that states its limits only by raising NotImplementedError."""
        return self._tried[backward].fits(wanted, about)

    def claims(self, case: Case) -> bool:
        """Some cases are tried though not claimed. The kernel may turn those down in any way."""
        has_dims = case.d_head == case.d_head_v or self.backend.unequal_head_dims
        return bool(has_dims) and case.dtype in self.backend.claimed_dtypes

    def claims_trial(self, case: Case, about: tuple[str, ...]) -> bool:
        """Whether it claims all that a trial is about."""
        needed = [FEATURES[name].keyword for name in about if name in FEATURES]
        used = keywords_used(self.backend, case)
        # A mask or a bias has two keywords, of which the case decides one.
        needed += [name for name in used if name in ("mask", "mask_mod") and "mask" in about]
        needed += [name for name in used if name == "relative_bias" and "bias" in about]
        missing = {name for name in needed if name in used} - self.backend.features
        has_cache = "kv_dtype" not in about or bool(self.backend.claimed_kv_dtypes)
        return self.claims(case) and has_cache and not missing

    def _refusal(self, case: Case, *, backward: bool) -> str | None:
        if reason := self.declared_refusal(case):
            return reason
        inputs = blank_inputs(case, self.device).clone(self.backend.layout)
        self._host.restart_timeout()
        try:
            with self._host.guard(), torch.enable_grad():
                learnable = inputs.learnable if backward else ()
                Binding(self.backend, inputs, learnable).run(backward=bool(learnable))
        except NeedsGpuError as error:  # no limit of the kernel's
            self.needs_gpu = error.with_traceback(None)
        except (Exception, SystemExit) as error:
            # Any other error on a claimed case is a failure, which the trial itself will show.
            if is_refusal(error) or not self.claims(case):
                return summarize(error)
        return None
