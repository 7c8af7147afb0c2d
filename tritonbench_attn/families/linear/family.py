"""Linear attention as the engine meets it. `tritonbench_attn/family.py` describes each method.

The parent process imports this module, so each method imports what needs torch for itself.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tritonbench_attn.families.linear.axes import AXES
from tritonbench_attn.families.linear.backend import LinearBackend, names_a_gate
from tritonbench_attn.families.linear.case import COLUMNS, LinearCase
from tritonbench_attn.families.linear.probes import PROBES, PROBES_BY_MODULE
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.family import Family
from tritonbench_attn.gate.catalog import Probe
from tritonbench_attn.problem import DTYPE_BYTES, Mode
from tritonbench_attn.user_code.loading import with_keywords

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.families.linear.examiner import Examiner
    from tritonbench_attn.families.linear.inputs import LinearInputs
    from tritonbench_attn.families.linear.trial import Attempt, Scope, Trial
    from tritonbench_attn.gate.trial import Slip

_MODULES = {probe.name: module for module, probes in PROBES_BY_MODULE.items() for probe in probes}


class Linear:
    columns: Sequence[str] = COLUMNS
    probes: Sequence[Probe] = PROBES
    axes = AXES
    baseline = "linear_eager"
    results: Sequence[str] = ("out", "state")

    def recognises_case(self, stored: Mapping[str, Any]) -> bool:
        return stored.get("variant") is not None

    def read_case(self, stored: Mapping[str, Any]) -> LinearCase:
        return LinearCase.from_dict(stored)

    def recognises_function(self, function: Callable[..., Any]) -> bool:
        return names_a_gate(function)

    def backend_for(self, function: Callable[..., Any], name: str) -> LinearBackend:
        return LinearBackend(function=with_keywords(function), name=name)

    def count_work(self, case: LinearCase, device: torch.device) -> LinearCase:
        return case

    def input_bytes(self, case: LinearCase) -> int:
        sizes = {name: math.prod(shape) for name, shape in case.tensor_shapes().items()}
        sizes["final state"] = case.batch * case.n_heads * case.d_head * case.d_head_v
        in_its_dtype = sizes.pop("q") + sizes.pop("k") + 2 * sizes.pop("v")  # with grad_out
        return DTYPE_BYTES[case.dtype] * in_its_dtype + DTYPE_BYTES["fp32"] * sum(sizes.values())

    def blank_inputs(self, case: LinearCase, device: torch.device) -> LinearInputs:
        from tritonbench_attn.families.linear.inputs import blank_inputs

        return blank_inputs(case, device)

    def timed_inputs(
        self, case: LinearCase, device: torch.device, seed: int, *, is_second: bool = False
    ) -> LinearInputs:
        from tritonbench_attn.families.linear.inputs import make_inputs

        values = Values(has_state_gradient=case.initial_state, mixes_in_padding=False)
        return make_inputs(case, device, seed, values)

    def confined(self, inputs: LinearInputs) -> LinearInputs:
        return inputs  # the reference's work grows only as the kernel's does

    def attempt(
        self, backend: LinearBackend, case: LinearCase, mode: Mode, device: torch.device, seed: int
    ) -> Attempt:
        from tritonbench_attn.families.linear.trial import Attempt

        return Attempt(backend, case, mode, device, seed)

    def examiner(
        self,
        inputs: LinearInputs,
        *,
        backward: bool,
        tolerance: tuple[float, float] | None,
        is_quick: bool,
    ) -> Examiner:
        from tritonbench_attn.families.linear.examiner import Examiner

        return Examiner(inputs, backward=backward, tolerance=tolerance, is_quick=is_quick)

    def trials(self, probe: str, scope: Scope, case: LinearCase | None = None) -> Iterator[Trial]:
        module = importlib.import_module(f"{__package__}.probes.{_MODULES[probe]}")
        if case:
            yield from getattr(module, probe)(case)
            return
        for variant in scope.backend.claimed_variants:
            yield from getattr(module, probe)(variant, scope)

    def generated_trial(self, case: LinearCase, handling: Values, scope: Scope) -> Trial:
        from tritonbench_attn.families.linear.probes.generated import generated_trial

        return generated_trial(case, handling, scope)

    def slips(self, backend: LinearBackend) -> Iterator[Slip]:
        from tritonbench_attn.families.linear.slips import slips

        return slips(backend)


FAMILY: Family = Linear()
