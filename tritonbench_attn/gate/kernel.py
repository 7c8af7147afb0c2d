"""The kernel under test: what it claims, and what it turns out to refuse."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.errors import NeedsGpuError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.fitting import Fit, Fitter
from tritonbench_attn.gate.requests import Host
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.reasons import Reason, Stop, joined
from tritonbench_attn.verify.exceptions import is_refusal
from tritonbench_attn.workloads.variants import narrowed
from tritonbench_attn.workloads.workload import Workload


class Kernel:
    """A backend on its device. It remembers which cases the backend refuses, and nothing else."""

    def __init__(self, host: Host, name: str, workload: Workload) -> None:
        self.backend, self.device = narrowed(host.backend(name), workload), host.device
        self._host, self._name = host, name
        self._declared = Fitter(self.backend, self.declared_refusal)
        self._tried = {
            backward: Fitter(self.backend, functools.partial(self._refusal, backward=backward))
            for backward in (False, True)
        }

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each call, so that a crash or a hang in it is blamed on the kernel."""
        return self._host.running(self._name)

    def restart_timeout(self) -> None:
        self._host.restart_timeouts()

    def claims(self, case: BaseCase) -> bool:
        return self.backend.unclaimed_part(case) is None

    def declared_refusal(self, case: BaseCase) -> Reason | None:
        reasons = unsupported_reasons(self.backend, case, self.device)
        return joined(reasons) if reasons else None

    def nearest_declared(self, wanted: BaseCase, about: tuple[str, ...]) -> Fit:
        """Returns the nearest case inside its declared limits, without calling it."""
        if self.declared_refusal(wanted) is None:
            return Fit(wanted)
        return self._declared.fit(wanted, about, jointly=True)

    def nearest_taken(
        self, wanted: BaseCase, about: tuple[str, ...], backward: bool
    ) -> Iterator[Fit]:
        """Yields two cases to try on a kernel that states its limits only by raising.

        Raises NeedsGpuError if the search meets that, as the kernel may fall back on other maths
        from then on.
        """
        for jointly in (False, True):
            yield self._tried[backward].fit(wanted, about, jointly=jointly)

    def _refusal(self, case: BaseCase, *, backward: bool) -> Reason | None:
        if reason := self.declared_refusal(case):
            return reason
        inputs = family_of(case).blank_inputs(case, self.device).clone(self.backend.layout)
        self.restart_timeout()
        try:
            with self.guard(), torch.enable_grad():
                learnable = inputs.learnable if backward else ()
                self.backend.bind(inputs, learnable).run(backward=bool(learnable))
        except NeedsGpuError:
            raise
        except (Exception, SystemExit) as error:
            # Any other error on a claimed case is a failure, which the trial itself will show.
            if is_refusal(error) or not self.claims(case):
                return Reason(Stop.REFUSED, summarize(error))
        return None
