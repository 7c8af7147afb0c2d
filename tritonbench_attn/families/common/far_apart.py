"""A procedure that puts elements more than 2^31 or 2^32 from the start of their tensor."""

import dataclasses
import tempfile
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritonbench_attn.families.common.cases import round_up
from tritonbench_attn.hardware.devices import profiling
from tritonbench_attn.verify.attempt import (
    BaseAttempt,
    CouldNotFail,
    Evidence,
    NotApplicable,
    Observation,
    changed_inputs,
)
from tritonbench_attn.verify.finding import Finding

_ALIGNMENT = 1024  # elements
# After one of these a kernel works on a compact result, and torch has done the far reading.
_COPYING = ("copy_", "cat", "index", "index_select", "gather", "where", "add", "mul", "div")


@dataclasses.dataclass(frozen=True)
class FarApart:
    """Calls the kernel on small views of one huge buffer, whose other pages are never touched.

    Each stride fits 32 bits, while the last quarter of the indices along `axis` lie past
    `reach`.
    """

    names: tuple[str, ...]
    axis: int
    parts: str  # what that axis counts
    reach: int = 2**32

    def __call__(self, attempt: BaseAttempt) -> Evidence:
        if attempt.backend.contiguous:
            raise CouldNotFail("32-bit offsets, as it takes only contiguous tensors")
        try:
            answer, changes, is_copied = self._call(attempt)
        finally:
            if attempt.device.type != "cpu":  # or later tensors would be cut from the buffer
                torch.accelerator.empty_cache()
        yield from changes
        yield Observation(answer, attempt.inputs)
        if is_copied:  # the answer was right, but no offset could have made it wrong
            raise CouldNotFail("32-bit offsets into the tensors that it copies first")

    def _call(self, attempt: BaseAttempt) -> tuple[dict[str, Tensor], list[Finding], bool]:
        """Returns the answer, the inputs that it changed, and whether it copied all far ones."""
        inputs = attempt.copy()
        keywords = self._other_keywords(attempt)
        given = {n: t for n, t in (inputs.tensors | keywords).items() if n in self._names(attempt)}
        far = self._spread_out(given)
        strides = {tensor.stride(self.axis) for tensor in far.values()}
        attempt.activity = (
            f"with the {self.parts} of {', '.join(far)} {min(strides)} elements apart"
        )
        keywords = {name: far.pop(name) for name in keywords}
        with profiling(record_shapes=True) as profile:
            binding = attempt.bind(inputs.with_tensors(**far), **keywords)
            answer = attempt.run(binding)
        changes = list(changed_inputs(binding, attempt.inputs))
        return answer, changes, strides <= _copied_strides(profile)

    def _names(self, attempt: Any) -> Collection[str]:
        """Returns those of `names` that can lie in the buffer, in this attempt."""
        return self.names

    def _other_keywords(self, attempt: Any) -> dict[str, Tensor]:
        """Returns the tensors among `names` that a binding would otherwise make for itself."""
        return {}

    def _spread_out(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies tensors into the buffer. Each gets its own stride, by which a profile names it."""
        parts = {name: tensor.movedim(self.axis, 0) for name, tensor in tensors.items()}
        counts = [len(part) for part in parts.values()]
        if min(counts, default=0) < 2 + self.reach // 2**31:
            raise NotApplicable(f"it has too few {self.parts} to lie that far apart")
        room = round_up(max(part[0].numel() for part in parts.values()), _ALIGNMENT)
        least = round_up(self.reach // (3 * min(counts) // 4), _ALIGNMENT)
        widest = least + len(parts) * _ALIGNMENT
        size = (max(counts) - 1) * widest + len(parts) * room
        buffer = untouched(size, like=next(iter(parts.values())))
        far = {}
        for index, (name, part) in enumerate(parts.items()):
            inner = torch.empty_like(part[0], device="meta").stride()  # without its gaps
            strides = (least + (index + 1) * _ALIGNMENT, *inner)
            view = buffer.as_strided(part.shape, strides, index * room).copy_(part)
            far[name] = view.movedim(0, self.axis)
        return far


def untouched(size: int, like: Tensor) -> Tensor:
    """Returns a buffer that on a CPU takes memory only where it is used."""
    if like.device.type != "cpu":
        return like.new_empty(size)
    # A sparse file takes only the pages that are used, and no limit on memory counts the rest.
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size * like.element_size())
        return torch.from_file(file.name, shared=True, size=size, dtype=like.dtype, device="cpu")


def _copied_strides(profile: Any) -> set[int]:
    """Returns every stride of the tensors that torch's copying operators were given."""
    strides: set[int] = set()
    events = list(profile.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events += event.children
        if event.name.removeprefix("aten::") in _COPYING:
            for argument in tree_leaves(event.extra_fields.inputs):
                strides.update(getattr(argument, "strides", ()))
    return strides
