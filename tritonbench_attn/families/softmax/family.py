"""Softmax attention as the engine meets it. `tritonbench_attn/family.py` describes each method.

The parent process imports this module, so each method imports what needs torch for itself.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tritonbench_attn.families.softmax.axes import AXES
from tritonbench_attn.families.softmax.axes.handling import Handling
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import COLUMNS, Case
from tritonbench_attn.families.softmax.probes import PROBES
from tritonbench_attn.families.softmax.signatures import backend_for_signature
from tritonbench_attn.family import Family
from tritonbench_attn.gate.catalog import Probe
from tritonbench_attn.problem import DTYPE_BYTES, Mode

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.families.softmax.accuracy.examiner import Examiner
    from tritonbench_attn.families.softmax.attempt import Attempt
    from tritonbench_attn.families.softmax.inputs import Inputs
    from tritonbench_attn.families.softmax.trials.trial import Scope, Trial
    from tritonbench_attn.family import Work
    from tritonbench_attn.gate.trial import Slip


class Softmax:
    columns: Sequence[str] = COLUMNS
    probes: Sequence[Probe] = PROBES
    axes = AXES
    baseline = "aten"
    results: Sequence[str] = ("out", "lse")

    def recognises_case(self, stored: Mapping[str, Any]) -> bool:
        return True

    def recognises_function(self, function: Callable[..., Any]) -> bool:
        return True

    def read_case(self, stored: Mapping[str, Any]) -> Case:
        return Case.from_dict(stored)

    def backend_for(self, function: Callable[..., Any], name: str) -> Backend:
        return backend_for_signature(function, name)

    def count_work(self, case: Case, device: torch.device) -> Work:
        from tritonbench_attn.families.softmax.counts import count_work

        return count_work(case, device)

    def input_bytes(self, case: Case) -> int:
        from tritonbench_attn.families.softmax.inputs import tensor_shapes

        elements = sum(math.prod(shape) for shape in tensor_shapes(case).values())
        return elements * DTYPE_BYTES[case.out_dtype]

    def blank_inputs(self, case: Case, device: torch.device) -> Inputs:
        from tritonbench_attn.families.softmax.inputs import blank_inputs

        return blank_inputs(case, device)

    def timed_inputs(
        self, case: Case, device: torch.device, seed: int, *, is_second: bool = False
    ) -> Inputs:
        from tritonbench_attn.families.softmax.inputs import timed_inputs

        return timed_inputs(case, device, seed, is_second=is_second)

    def confined(self, inputs: Inputs) -> Inputs:
        from tritonbench_attn.families.softmax.accuracy.oracle import confined

        return confined(inputs)

    def attempt(
        self, backend: Backend, case: Case, mode: Mode, device: torch.device, seed: int
    ) -> Attempt:
        from tritonbench_attn.families.softmax.attempt import Attempt

        return Attempt(backend, case, mode, device, seed)

    def examiner(
        self,
        inputs: Inputs,
        *,
        backward: bool,
        tolerance: tuple[float, float] | None,
        is_quick: bool,
    ) -> Examiner:
        from tritonbench_attn.families.softmax.accuracy.examiner import Examiner

        return Examiner(inputs, backward=backward, tolerance=tolerance, is_quick=is_quick)

    def trials(self, probe: str, scope: Scope, case: Case | None = None) -> Iterator[Trial]:
        module = importlib.import_module(f"{__package__}.probes.{probe}")
        yield from module.trials_of(case, scope) if case else module.trials(scope)

    def generated_trial(self, case: Case, handling: Handling, scope: Scope) -> Trial:
        from tritonbench_attn.families.softmax.probes.combinations import generated_trial

        return generated_trial(case, handling, scope)

    def slips(self, backend: Backend) -> Iterator[Slip]:
        from tritonbench_attn.families.softmax.trials.slips import slips

        return slips(backend)


FAMILY: Family = Softmax()
