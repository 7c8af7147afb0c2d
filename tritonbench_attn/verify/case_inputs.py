"""The values that a case is run on, and the buffers in which backends see them."""

from functools import cached_property

import torch

from tritonbench_attn.backends.inputs import BaseInputs
from tritonbench_attn.family import family_of
from tritonbench_attn.problem import BaseCase, Mode


class CaseInputs:
    """Three draws of a case's values. A backend sees only the buffers that they are copied to."""

    def __init__(self, case: BaseCase, mode: Mode, device: torch.device, seed: int) -> None:
        self._seed = seed
        family = family_of(case)
        self.timed = family.timed_inputs(case, device, seed)
        # A long backward is first judged on a grad_out that is partly zeros. A GPU multiplies those
        # with less power, and so at a higher clock, so it is timed on the whole one.
        self.first = family.confined(self.timed) if mode.has_backward else self.timed
        self.loaded = self.first  # what the buffers should hold
        self._buffers: dict[str, BaseInputs] = {}

    @cached_property
    def second(self) -> BaseInputs:
        case = self.first.case
        return family_of(case).timed_inputs(case, self.first.device, self._seed + 1, is_second=True)

    def buffers(self, layout: str) -> BaseInputs:
        """Returns the buffers in one layout, which all backends in this process share."""
        if layout not in self._buffers:
            self._buffers[layout] = self.loaded.clone(layout)
        return self._buffers[layout]

    def load(self, values: BaseInputs) -> None:
        if values.grad_out is not self.loaded.grad_out:
            for buffers in self._buffers.values():
                buffers.overwrite(values)
        self.loaded = values

    def is_intact(self) -> bool:
        return not any(buffers.differing(self.loaded) for buffers in self._buffers.values())
