"""Elements more than 2^31 and more than 2^32 from the start of their tensor."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from tritonbench_attn.backends.inputs import QKV
from tritonbench_attn.families.common import far_apart
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import general_mask
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, packed, shape
from tritonbench_attn.verify.poison import Poison

# So many that a tile of 256 spans under 2^31 elements: kernels rightly use 32 bits within a tile.
_ROWS = 1024


class FarApart(far_apart.FarApart):
    def _names(self, attempt: Attempt) -> set[str]:
        names = set(self.names)
        if attempt.case.kv_dtype:  # the buffer has one dtype
            names.discard("q")
        if attempt.case.v_from_k:
            names.discard("v")
        return names

    def _other_keywords(self, attempt: Attempt) -> dict[str, Tensor]:
        if "mask" in self.names and "mask" in attempt.backend.keywords_used(attempt.case):
            return {"mask": general_mask(attempt.case, attempt.device)}
        return {}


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
