"""The tensors that a backend is called on, whichever kind of attention it computes."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor

from tritonbench_attn.problem import BaseCase

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}

QKV = ("q", "k", "v")
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by element size
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class BaseInputs(ABC):
    """Holds q, k, v and each tensor keyword, under their names in the calling convention.

    `grad_out` and the tensors of `by_token` are always indexed [B, H, S, ...], whatever their
    strides.
    """

    by_token: ClassVar[tuple[str, ...]] = QKV  # the tensors that follow a backend's layout

    case: BaseCase
    tensors: Tensors
    grad_out: Tensor

    @property
    def device(self) -> torch.device:
        return self.tensors["q"].device

    @property
    @abstractmethod
    def drawn(self) -> tuple[str, ...]:
        """The names of the tensors whose values are random, and may be changed freely."""

    @property
    def learnable(self) -> tuple[str, ...]:
        """The names of the tensors that have a gradient."""
        return self.drawn if self.case.has_backward else ()

    @property
    def in_place(self) -> dict[str, str]:
        """For each part of an answer that a backend leaves in one of its inputs, that input."""
        return {}

    def keeps_sign(self, name: str) -> bool:
        """Whether new values for this tensor must have the signs of the old ones."""
        # A captured case is there for its pattern of attention, which new signs would destroy.
        return self.case.is_captured

    def with_tensors(self, **tensors: Tensor) -> Self:
        """Returns these inputs with some tensors replaced. `grad_out` may be among them."""
        grad_out = tensors.pop("grad_out", self.grad_out)
        return dataclasses.replace(self, tensors=self.tensors | tensors, grad_out=grad_out)

    def transformed(self, change: Callable[[Tensors], Tensors]) -> Self:
        """Returns these inputs with the replacements that `change` gives for their tensors."""
        return self.with_tensors(**change(self.tensors | {"grad_out": self.grad_out}))

    def clone(self, layout: str = "bhsd") -> Self:
        """Returns a private copy, with its tokens' tensors contiguous in `layout`."""

        def relaid(tensor: Tensor) -> Tensor:
            if layout == "bhsd":
                return tensor.clone(memory_format=torch.contiguous_format)
            swapped = tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format)
            return swapped.transpose(1, 2)

        tensors = {
            n: relaid(t) if n in self.by_token else t.clone() for n, t in self.tensors.items()
        }
        return dataclasses.replace(self, tensors=tensors, grad_out=relaid(self.grad_out))

    def overwrite(self, source: "BaseInputs") -> None:
        """Puts the values of `source` in these buffers, with no trace in their version counters."""
        self.grad_out.data.copy_(source.grad_out)
        for name in self.drawn:
            self.tensors[name].data.copy_(source.tensors[name])

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of one of these."""
        address = tensor.untyped_storage().data_ptr()
        own = (*self.tensors.values(), self.grad_out)
        return any(each.untyped_storage().data_ptr() == address for each in own)

    def differing(self, other: "BaseInputs") -> list[str]:
        """Returns the names of the tensors of `other` whose bits are not the same here."""
        ours = self.tensors | {"grad_out": self.grad_out}
        theirs = other.tensors | {"grad_out": other.grad_out}
        return [name for name, tensor in theirs.items() if not same_bits(tensor, ours[name])]


InputsT = TypeVar("InputsT", bound=BaseInputs)


def garbage(value: float, dtype: torch.dtype) -> float:
    """Returns what stands for `value` in memory that no kernel should read. int8 has no NaN."""
    return torch.iinfo(dtype).max if dtype == torch.int8 else value


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors bit for bit, so that NaN equals NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    bits = BITS[first.element_size()]
    return torch.equal(first.detach().view(bits), second.detach().view(bits))
