"""Tensors in other memory layouts, with NaN in the gaps.

`shared` and `one_number` also change the values. The others keep them.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import InputsT, garbage, same_bits

Layout = Callable[[Tensor], Tensor]


def plain(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def transposed(tensor: Tensor) -> Tensor:
    """Swaps heads and positions in memory, as a projection's output has them."""
    return plain(tensor.transpose(1, 2)).transpose(1, 2)


def sliced(tensor: Tensor) -> Tensor:
    """Makes a slice of a larger buffer, as of a fused projection. Rows stay aligned to 16 bytes."""
    _, heads, length, width = tensor.shape
    view = _within(tensor, 0, 1, 8, 32)[:, 1 : 1 + heads, 4 : 4 + length, 16 : 16 + width]
    return view.copy_(tensor)


def spaced(tensor: Tensor) -> Tensor:
    """Gives the last axis a stride of 2."""
    return _within(tensor, 0, 0, 0, tensor.shape[3])[..., ::2].copy_(tensor)


def shared(tensor: Tensor) -> Tensor:
    """Gives the batch a stride of 0."""
    return plain(tensor[:1]).expand(tensor.shape)


def one_number(tensor: Tensor) -> Tensor:
    """Gives every axis a stride of 0, as `out.sum().backward()` does."""
    return tensor.new_ones(()).expand(tensor.shape)


def repeated(tensor: Tensor) -> Tensor:
    """Gives the batch and the heads a stride of 0, wherever the values repeat."""
    narrow = tensor
    for axis in range(3):
        first = narrow.narrow(axis, 0, min(1, narrow.shape[axis]))
        narrow = first if same_bits(first.expand_as(narrow), narrow) else narrow
    return plain(narrow).expand(tensor.shape)


def relaid(inputs: InputsT, layouts: Mapping[str, Layout], backend_layout: str) -> InputsT:
    """Copies `inputs`, and gives each named tensor its layout, as the backend sees it."""
    inputs = inputs.clone(backend_layout)
    given = inputs.tensors | {"grad_out": inputs.grad_out}

    def tensor(name: str) -> Tensor:
        if backend_layout == "bshd" and name in (*inputs.by_token, "grad_out"):
            return _laid_out(given[name].transpose(1, 2), layouts[name]).transpose(1, 2)
        return _laid_out(given[name], layouts[name])

    return inputs.with_tensors(**{name: tensor(name) for name in layouts if name in given})


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """Applies a layout. A tensor with one number for each token gets a last axis for that."""
    return layout(tensor[..., None])[..., 0] if tensor.dim() == 3 else layout(tensor)


def _within(like: Tensor, *padding: int) -> Tensor:
    """Makes a NaN-filled buffer that is larger along each axis."""
    size = [length + extra for length, extra in zip(like.shape, padding, strict=True)]
    return torch.full(size, garbage(math.nan, like.dtype), dtype=like.dtype, device=like.device)
