"""New values for every timed call, whose right answer is known without a new reference.

Negating a channel of both q and k leaves each logit as it was, and negating a channel of v negates
that channel of the output. Both are exact in every dtype. A backward that is timed alone must keep
its q, k and v, so it gets new signs on the rows of grad_out, which negate those rows of dq.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tritonbench_attn.problem.inputs import Inputs
from tritonbench_attn.problem.modes import Mode

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Signs:
    def __init__(self, buffers: Inputs, mode: Mode, seed: int) -> None:
        self._buffers, self._mode = buffers, mode
        self._generator = torch.Generator(buffers.device).manual_seed(seed)
        self._negated: dict[str, Tensor] = {}  # by tensor: 1 where it is negated
        self._is_applied = False

    def change(self) -> None:
        """Give the buffers new signs."""
        self.restore()
        case = self._buffers.case
        if self._mode is Mode.BWD:
            rows = self._draw(*self._buffers.grad_out.shape[:3], 1)
            self._negated = dict.fromkeys(("grad_out", "dq"), rows)
        else:
            keys, values = self._draw(case.d_head), self._draw(case.d_head_v)
            self._negated = dict.fromkeys(("q", "k", "dq", "dk"), keys)
            if case.v_from_k:  # which is negated with k
                values = self._negated["out"] = keys[: case.d_head_v]
            else:
                self._negated |= dict.fromkeys(("v", "out", "dv"), values)
            self._negated |= {"grad_out": values} if self._mode.has_backward else {}
        self._toggle()

    def read_back(self) -> None:
        """Reads what `change` wrote, so that a cache too small for it is left with clean lines."""
        for name, tensor in self._tensors().items():
            if name in self._negated and tensor.numel():
                tensor.view(_INTEGERS[tensor.element_size()]).amax()

    def restore(self) -> None:
        if self._is_applied:
            self._toggle()

    def undone(self, answer: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As much of the last call's answer as stands for the answer to the unchanged inputs."""
        self.restore()  # which also undoes an answer that is a view of an input
        known = {"dq": answer["dq"]} if self._mode is Mode.BWD else answer
        return {
            name: tensor if self._buffers.holds(tensor) else self._negate(name, tensor.clone())
            for name, tensor in known.items()
        }

    def _draw(self, *shape: int) -> Tensor:
        device = self._buffers.device
        return torch.randint(2, shape, generator=self._generator, dtype=torch.int8, device=device)

    def _tensors(self) -> dict[str, Tensor]:
        """Changing these leaves no trace in the buffers' version counters."""
        buffers = self._buffers.tensors | {"grad_out": self._buffers.grad_out}
        return {name: tensor.data for name, tensor in buffers.items()}

    def _toggle(self) -> None:
        for name, tensor in self._tensors().items():
            self._negate(name, tensor)
        self._is_applied = not self._is_applied

    def _negate(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._negated and not tensor.is_floating_point():
            tensor.mul_(1 - 2 * self._negated[name])
        elif name in self._negated:  # by its sign bit, as fp8 has no arithmetic
            integer = _INTEGERS[tensor.element_size()]
            sign_bits = self._negated[name].to(integer) * torch.iinfo(integer).min
            tensor.view(integer).bitwise_xor_(sign_bits)
        return tensor
