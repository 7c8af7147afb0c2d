"""Elements more than 2^31 from the start of their tensor."""

import dataclasses
from collections.abc import Iterator

import torch

from tritonbench_attn.gate import edits
from tritonbench_attn.gate.flex_functions import source
from tritonbench_attn.gate.trial import Scope, Trial, packed, shape
from tritonbench_attn.problem.case import Case
from tritonbench_attn.problem.inputs import QKV
from tritonbench_attn.problem.masks import general_mask
from tritonbench_attn.registry.support import keywords_used
from tritonbench_attn.verify.attempt import Attempt, Evidence, NotApplicable
from tritonbench_attn.verify.poison import Poison

_FAR = 2**31


@dataclasses.dataclass(frozen=True)
class FarApart:
    """Small views of one huge buffer. On a CPU the pages between them are never touched.

    Each stride fits 32 bits, while the offset of the last index along `axis` does not.
    """

    names: tuple[str, ...]
    axis: int
    parts: str  # what that axis counts

    def __call__(self, attempt: Attempt) -> Evidence:
        inputs, keywords = attempt.copy(), {}
        if "mask" in self.names and "mask" in keywords_used(attempt.backend, attempt.case):
            keywords["mask"] = general_mask(attempt.case, attempt.device)
        given = {n: t for n, t in (inputs.tensors | keywords).items() if n in self.names}
        if attempt.case.kv_dtype:  # the buffer has one dtype
            given.pop("q", None)
        counts = {tensor.shape[self.axis] for tensor in given.values()}
        if attempt.backend.contiguous or min(counts, default=0) < 3:
            raise NotApplicable(f"it takes no strided {self.parts}")
        stride = edits.round_up(_FAR // (min(counts) - 1), 1024) + 1024
        parts = {name: tensor.movedim(self.axis, 0) for name, tensor in given.items()}
        room = sum(part[0].numel() for part in parts.values())
        buffer, offset = next(iter(given.values())).new_empty((max(counts) - 1) * stride + room), 0
        for name, part in parts.items():
            inner = torch.empty_like(part[0], device="meta").stride()  # without its gaps
            view = buffer.as_strided(part.shape, (stride, *inner), offset).copy_(part)
            given[name], offset = view.movedim(0, self.axis), offset + part[0].numel()
        attempt.step = f"with the {self.parts} of {', '.join(given)} {stride} elements apart"
        keywords = {name: given.pop(name) for name in keywords}
        binding = attempt.bind(inputs.with_tensors(**given), **keywords)
        yield from attempt.observe(binding, attempt.inputs)


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(case: Case, procedure: FarApart, *about: str) -> Trial:
        return Trial(
            case,
            procedure=procedure,
            about=about,
            dtypes=("bf16",),
            poison=Poison.OFF,
            shrinks=False,
        )

    yield trial(shape(batch=3, causal=True), FarApart(QKV, 0, "sequences"))
    if scope.has_real_gpu:  # K and V really hold that many elements
        huge = shape(16, 32768, batch=65, heads=(8, 8), dim=128)
        yield Trial(huge, None, backward=False, dtypes=("bf16",), poison=Poison.OFF, shrinks=False)
    yield trial(shape(heads=(3, 3)), FarApart(QKV, 1, "heads"))
    yield trial(shape(64, 64), FarApart(QKV, 2, "rows"))
    yield trial(packed((30, 30), (34, 34)), FarApart(QKV, 2, "rows"), "q_lens")
    paged = shape(3, 128, kv_lens=(128, 128), page_size=16)  # every page is in use
    yield trial(paged, FarApart(("k", "v"), 0, "pages"), "page_size")
    for axis, parts in enumerate(("sequences", "heads", "rows")):
        grid = {"batch": 3, "heads": (3, 1)}
        yield trial(shape(bias="full", **grid), FarApart(("bias",), axis, parts), "bias")
        yield trial(
            shape(mask_mod=source("stripes"), **grid), FarApart(("mask",), axis, parts), "mask"
        )
    quantised = dataclasses.replace(paged, kv_dtype="fp8")
    yield trial(quantised, FarApart(("k", "v"), 0, "pages"), "page_size", "kv_dtype")
