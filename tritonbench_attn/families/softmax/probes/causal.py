"""The causal edge, read back for every row, with fewer, as many and more queries than keys."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.signatures import Sdpa
from tritonbench_attn.families.softmax.trials.recipes import edges
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence


def top_left(attempt: Attempt) -> Evidence:
    """Adds keys or rows after a causal square, which by SDPA's convention changes nothing in it."""
    sdpa = attempt.backend.function
    assert isinstance(sdpa, Sdpa)

    def longer(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor[:, :, :37].detach()], 2)

    def with_more_keys(q: Tensor, k: Tensor, v: Tensor) -> object:
        return sdpa.native(q, longer(k), longer(v), **sdpa.options(q, k, True, {}))

    def with_more_rows(q: Tensor, k: Tensor, v: Tensor) -> object:
        return sdpa.native(longer(q), k, v, **sdpa.options(q, k, True, {}))[:, :, : q.shape[2]]

    for what, call in (("keys than rows", with_more_keys), ("rows than keys", with_more_rows)):
        attempt.activity = f"with is_causal=True, which is top-left, and more {what}"
        binding = attempt.bind()
        binding.call = call
        yield from attempt.observe(binding)


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(case: Case, turn: int | None = None) -> Trial:
        return Trial(dataclasses.replace(case, causal=True), edges, about=("causal",), turn=turn)

    yield trial(shape(300, 300, heads=(1, 1)))
    yield trial(shape(batch=2))
    yield trial(shape(150, 40), turn=0)
    yield trial(shape(kv_lens=(150, 67)), turn=1)
    yield trial(shape(1, 150, kv_lens=(129, 64, 1)), turn=0)
    yield trial(shape(3, 257), turn=1)
    yield trial(shape(128, 384, heads=(1, 1)), turn=0)
    yield trial(shape(64, 64, kv_lens=(64, 41)), turn=1)
    if isinstance(scope.backend.function, Sdpa):
        square = shape(64, 64, causal=True)
        yield Trial(square, edges, top_left, about=("causal",), turn=0, shrinks=False)
