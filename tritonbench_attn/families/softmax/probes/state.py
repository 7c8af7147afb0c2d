"""Sequences of calls. Every answer is judged only once the later calls have been made."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.families.common.training_calls import backward_twice, forwards_then_backwards
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.trial import (
    MANY_FEATURES,
    Scope,
    Trial,
    packed,
    shape,
)
from tritonbench_attn.verify.attempt import Evidence, Observation
from tritonbench_attn.verify.exceptions import is_refusal

_READ_ONCE = ("alibi_slopes", "key_indices", "block_mask")


def new_values_in_the_same_buffers(attempt: Attempt) -> Evidence:
    binding, case = attempt.bind(), attempt.case
    yield from attempt.observe(binding)
    attempt.activity = "with new values in the same buffers"
    if attempt.backend.prepares:  # it may have read lengths, slopes and masks once and for all
        fresh = attempt.another().inputs
        fixed = {n: t for n, t in attempt.inputs.tensors.items() if n in _READ_ONCE}
        fresh = dataclasses.replace(fresh, tensors=fresh.tensors | fixed)
    else:
        lengths = case.lengths if case.q_lens else case.lengths[::-1]
        fresh = attempt.another(edits.with_lengths(case, lengths)).inputs
    binding.inputs.grad_out.copy_(fresh.grad_out)
    for name, tensor in binding.inputs.tensors.items():
        tensor.copy_(fresh.tensors[name])
    yield from attempt.observe(binding, fresh)
    for name in ("v", "k"):  # a cache may be keyed by q alone
        if name in fresh.learnable:
            attempt.activity = f"with new values in the buffer of {name} alone"
            fresh = fresh.with_tensors(**{name: -fresh.tensors[name]})
            binding.inputs.tensors[name].copy_(fresh.tensors[name])
            yield from attempt.observe(binding, fresh)
    if case.page_size and not attempt.backend.prepares:
        attempt.activity = "with the pages moved, and their table changed in place"
        table = fresh.tensors["page_table"]
        moved = {
            name: fresh.tensors[name].view(torch.uint8).roll(1, 0).view(fresh.tensors[name].dtype)
            for name in ("k", "v")
        }
        moved["page_table"] = (table + 1) % table.numel()
        for name, tensor in moved.items():
            binding.inputs.tensors[name].copy_(tensor)
        yield Observation(attempt.run(binding), fresh)


def other_arguments_on_the_same_shape(attempt: Attempt) -> Evidence:
    """Varies one argument at a time, to meet a mask or plan cached under too short a key."""
    yield from attempt.observe(attempt.bind())
    for name, case in _neighbours(attempt.case):
        if case != attempt.case and not unsupported_reasons(attempt.backend, case, attempt.device):
            attempt.activity = f"after a call that differed only in {name}"
            other = attempt.another(case)
            try:
                yield from other.observe(other.bind())
            except NotImplementedError as error:
                if not is_refusal(error):
                    raise
    attempt.activity = "when the first call is made again"
    yield from attempt.observe(attempt.bind())


def _neighbours(case: Case) -> Iterator[tuple[str, Case]]:
    changes: dict[str, Any] = {
        "causal": not case.causal and case.prefix_len is None,
        "window": case.window and (case.window[0] // 2, case.window[1]),
        "scale": case.scale and case.scale / 2,
        "softcap": case.softcap and case.softcap / 2,
        "kv_lens": case.kv_lens and case.kv_lens[::-1],
    }
    for name, value in changes.items():
        yield name, dataclasses.replace(case, **{name: value})


def trials(scope: Scope) -> Iterator[Trial]:
    # Shapes of their own, so that no earlier probe has filled the caches.
    plain = shape(26, 74, heads=(2, 2))
    rich = shape(30, 78, **MANY_FEATURES | {"kv_lens": (78, 45), "window": (37, 11)})
    for turn, case in enumerate((plain, rich)):
        yield Trial(case, procedure=new_values_in_the_same_buffers, turn=turn)
        yield Trial(case, procedure=forwards_then_backwards, lse=True, turn=turn + 1)
        yield Trial(case, procedure=backward_twice, turn=turn)
        yield Trial(case, procedure=other_arguments_on_the_same_shape, turn=turn + 1)
    # Inference paths keep buffers and plans of their own, and so do the layouts of serving.
    served = packed((1, 82), (22, 47), packed_kv=False, page_size=16, causal=True)
    inference = [
        (shape(34, 82, heads=(2, 2)), (), ()),
        (shape(1, 86, **MANY_FEATURES | {"kv_lens": (86, 45), "window": (37, 11)}), (), ()),
        (shape(1, 82, kv_lens=(82, 47), page_size=16), ("page_size",), ()),
        (served, ("q_lens",), ()),
        (shape(38, 82, batch=2), (), ("fp8",)),
    ]
    procedures = (
        new_values_in_the_same_buffers,
        forwards_then_backwards,
        other_arguments_on_the_same_shape,
    )
    for turn, ((case, about, dtypes), procedure) in enumerate(
        itertools.product(inference, procedures)
    ):
        yield Trial(
            case,
            procedure=procedure,
            about=about,
            backward=False,
            lse=turn % 2 == 0,
            dtypes=dtypes,
            turn=turn,
        )
