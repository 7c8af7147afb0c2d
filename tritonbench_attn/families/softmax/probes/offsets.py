"""Elements more than 2^31 and more than 2^32 from the start of their tensor."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritonbench_attn.backends.inputs import QKV
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import general_mask
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, packed, shape
from tritonbench_attn.hardware.devices import profiling
from tritonbench_attn.verify.attempt import (
    CouldNotFail,
    Evidence,
    NotApplicable,
    Observation,
    changed_inputs,
)
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.verify.poison import Poison

_ALIGNMENT = 1024  # elements
# So many that a tile of 256 spans under 2^31 elements: kernels rightly use 32 bits within a tile.
_ROWS = 1024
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

    def __call__(self, attempt: Attempt) -> Evidence:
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

    def _call(self, attempt: Attempt) -> tuple[dict[str, Tensor], list[Finding], bool]:
        """Returns the answer, the inputs that it changed, and whether it copied all far ones."""
        inputs, keywords = attempt.copy(), {}
        if "mask" in self.names and "mask" in attempt.backend.keywords_used(attempt.case):
            keywords["mask"] = general_mask(attempt.case, attempt.device)
        given = {n: t for n, t in (inputs.tensors | keywords).items() if n in self.names}
        if attempt.case.kv_dtype:  # the buffer has one dtype
            given.pop("q", None)
        if attempt.case.v_from_k:
            given.pop("v", None)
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

    def _spread_out(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies tensors into the buffer. Each gets its own stride, by which a profile names it."""
        parts = {name: tensor.movedim(self.axis, 0) for name, tensor in tensors.items()}
        counts = [len(part) for part in parts.values()]
        if min(counts, default=0) < 2 + self.reach // 2**31:
            raise NotApplicable(f"it has too few {self.parts} to lie that far apart")
        room = edits.round_up(max(part[0].numel() for part in parts.values()), _ALIGNMENT)
        least = edits.round_up(self.reach // (3 * min(counts) // 4), _ALIGNMENT)
        widest = least + len(parts) * _ALIGNMENT
        size = (max(counts) - 1) * widest + len(parts) * room
        buffer = _untouched(size, like=next(iter(parts.values())))
        far = {}
        for index, (name, part) in enumerate(parts.items()):
            inner = torch.empty_like(part[0], device="meta").stride()  # without its gaps
            strides = (least + (index + 1) * _ALIGNMENT, *inner)
            view = buffer.as_strided(part.shape, strides, index * room).copy_(part)
            far[name] = view.movedim(0, self.axis)
        return far


def _untouched(size: int, like: Tensor) -> Tensor:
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


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(case: Case, procedure: FarApart, *about: str) -> Trial:
        return Trial(
            case, procedure=procedure, about=about, turn=0, poison=Poison.OFF, shrinks=False
        )

    def huge(batch: int) -> Trial:
        """Makes a trial whose K and V really hold that many elements, which no copy changes."""
        case = shape(16, 32768, batch=batch, heads=(8, 8), dim=128)
        return Trial(case, None, backward=False, turn=0, poison=Poison.OFF, shrinks=False)

    # The one that needs the least memory. The others pass 2^31 on their way to 2^32.
    yield trial(shape(batch=3, causal=True), FarApart(QKV, 0, "sequences", reach=2**31))
    if scope.has_real_gpu:
        yield huge(65)
    yield trial(shape(heads=(4, 4)), FarApart(QKV, 1, "heads"))
    yield trial(shape(16, _ROWS, heads=(1, 1)), FarApart(("k", "v"), 2, "rows"))
    sequences = [(_ROWS // 4, _ROWS // 4)] * 4
    yield trial(packed(*sequences, heads=(1, 1)), FarApart(QKV, 2, "rows"), "q_lens")
    paged = shape(3, _ROWS // 2, kv_lens=(_ROWS // 2,) * 2, page_size=16)  # every page is in use
    yield trial(paged, FarApart(("k", "v"), 0, "pages"), "page_size")
    grids = {
        "sequences": shape(batch=4),
        "heads": shape(heads=(4, 1)),
        "rows": shape(_ROWS, 16, heads=(1, 1)),
    }
    for axis, (parts, grid) in enumerate(grids.items()):
        biased = dataclasses.replace(grid, bias="full")
        yield trial(biased, FarApart(("bias",), axis, parts), "bias")
        masked = dataclasses.replace(grid, mask_mod=source("stripes"))
        yield trial(masked, FarApart(("mask",), axis, parts), "mask")
    quantised = dataclasses.replace(paged, kv_dtype="fp8")
    yield trial(quantised, FarApart(("k", "v"), 0, "pages"), "page_size", "kv_dtype")
    yield trial(grids["sequences"], FarApart(QKV, 0, "sequences"))
    yield trial(grids["rows"], FarApart(("q",), 2, "rows"))
    # A decode is often another kernel, with offsets of its own.
    keys = ("k", "v")
    yield trial(shape(1, 150, kv_lens=(150, 67, 40, 99)), FarApart(QKV, 0, "sequences"))
    yield trial(shape(1, 150, heads=(4, 4)), FarApart(QKV, 1, "heads"))
    yield trial(shape(1, _ROWS, heads=(1, 1)), FarApart(keys, 2, "rows"))
    yield trial(edits.resized(paged, 1, paged.seq_len_kv), FarApart(keys, 0, "pages"), "page_size")
    yield trial(edits.resized(paged, 40, paged.seq_len_kv), FarApart(keys, 0, "pages"), "page_size")
    for axis, parts in enumerate(("sequences", "heads")):
        grid = edits.resized(grids[parts], 1, 150)
        yield trial(
            dataclasses.replace(grid, bias="full"), FarApart(("bias",), axis, parts), "bias"
        )
        masked = dataclasses.replace(grid, mask_mod=source("stripes"))
        yield trial(masked, FarApart(("mask",), axis, parts), "mask")
    if scope.has_real_gpu and scope.is_full:
        yield huge(129)
