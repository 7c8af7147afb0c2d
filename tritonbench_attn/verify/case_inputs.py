"""The values that a case is run on, and the buffers in which backends see them."""

import dataclasses
from functools import cached_property

import torch

from tritonbench_attn.families.softmax.accuracy.oracle import confined
from tritonbench_attn.families.softmax.case import Case, is_quantised
from tritonbench_attn.families.softmax.inputs import Inputs, make_inputs
from tritonbench_attn.problem import Mode
from tritonbench_attn.verify.attempt import differing

# In a cache's unused slots: large, so that a leak shows, but finite, as in a server's cache.
# flash-attn 3 and 4 let NaN through from there, which only the gate's other trials hold against it.
_GARBAGE, _FP8_GARBAGE = 30.0, 448.0


class CaseInputs:
    """No backend ever sees `first`, `timed` or `second`: they are copied into the buffers."""

    def __init__(self, case: Case, mode: Mode, device: torch.device, seed: int) -> None:
        self._seed = seed
        self.timed = _finished(make_inputs(case, device, seed))
        # A long backward is first judged on a grad_out that is partly zeros. A GPU multiplies those
        # with less power, and so at a higher clock, so it is timed on the whole one.
        self.first = confined(self.timed) if mode.has_backward else self.timed
        self.loaded = self.first  # what the buffers should hold
        self._buffers: dict[str, Inputs] = {}

    @cached_property
    def second(self) -> Inputs:
        inputs = make_inputs(self.first.case, self.first.device, self._seed + 1)
        if inputs.case.capture:  # a seed does not change recorded tensors
            flipped = inputs.tensors["v"].float().flip(-1).to(inputs.tensors["v"].dtype)
            original = inputs.unquantized
            original = original and original | {"v": original["v"].flip(-1)}
            inputs = dataclasses.replace(inputs.with_tensors(v=flipped), unquantized=original)
        if inputs.case.dropout and not is_quantised(inputs.case):
            # On a few rows, dropout's noise would hide an answer that was kept from the first call.
            inputs = inputs.with_tensors(v=inputs.tensors["v"] / 64)
        return _finished(inputs)

    def buffers(self, layout: str) -> Inputs:
        """The backends in one process share these."""
        if layout not in self._buffers:
            self._buffers[layout] = self.loaded.clone(layout)
        return self._buffers[layout]

    def load(self, values: Inputs) -> None:
        if values.grad_out is not self.loaded.grad_out:
            for buffers in self._buffers.values():
                buffers.overwrite(values)
        self.loaded = values

    def is_intact(self) -> bool:
        return not any(differing(buffers, self.loaded) for buffers in self._buffers.values())


def _finished(inputs: Inputs) -> Inputs:
    return inputs.with_unused_slots(_FP8_GARBAGE if is_quantised(inputs.case) else _GARBAGE)
