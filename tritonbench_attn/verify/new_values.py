"""New values for every timed call, so that no work kept from an earlier call is of any use.

Each element is multiplied by a random sign and by a random factor a little under 1. That changes
every logit and every weight, and takes one pass over memory, where drawing anew would take many.
"""

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import BITS, BaseInputs, Tensors

_LEAST_FACTOR = 7 / 8  # none is over 1, so nothing can overflow


class NewValues:
    """Writes variations of `original` into `buffers`, with no trace in their version counters."""

    def __init__(self, original: BaseInputs, buffers: BaseInputs, *, backward: bool) -> None:
        self._original, self._buffers, self._backward = original, buffers, backward
        self._generator = torch.Generator(buffers.device)
        self._factors: dict[str, Tensor] = {}

    def write(self, seed: int) -> None:
        self._generator.manual_seed(seed)
        buffers = self._varied(self._buffers)
        for name, tensor in self._varied(self._original).items():
            self._factors[name] = self._draw(name, tensor)
            _multiply(tensor, self._factors[name], buffers[name].data)

    def read_back(self) -> None:
        """Reads what was written, so that a cache too small for it is left with clean lines."""
        for tensor in self._varied(self._buffers).values():
            if tensor.numel():
                tensor.data.view(BITS[tensor.element_size()]).amax()

    def latest(self) -> BaseInputs:
        """Returns a private copy of what was last written, for the reference."""

        def copies(tensors: Tensors) -> Tensors:
            return {
                name: _multiply(tensor, self._factors[name], torch.empty_like(tensor))
                for name, tensor in tensors.items()
                if name in self._factors
            }

        return self._original.transformed(copies)

    def _draw(self, name: str, like: Tensor) -> Tensor:
        """Draws a factor for each sum of an element's indices, so that few have to be drawn.

        A factor for each row and one for each channel could be taken out of a kept product.
        """
        count = sum(like.shape) + 1
        shares = torch.rand(2, count, generator=self._generator, device=like.device).float()
        factors = _LEAST_FACTOR + (1 - _LEAST_FACTOR) * shares[0]
        if not self._original.keeps_sign(name):
            factors = torch.where(shares[1] < 0.5, -factors, factors)
        dtype = like.dtype if like.element_size() > 1 else torch.bfloat16
        return factors.to(dtype).as_strided(like.shape, [1] * like.dim())

    def _varied(self, inputs: BaseInputs) -> dict[str, Tensor]:
        tensors = {name: inputs.tensors[name] for name in inputs.drawn}
        if self._backward:
            tensors["grad_out"] = inputs.grad_out
        return tensors


def _multiply(tensor: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    if tensor.element_size() == 1:  # fp8 has no arithmetic, and int8 no fractions
        return out.copy_(tensor.to(factors.dtype).mul_(factors))
    return torch.mul(tensor, factors, out=out)
