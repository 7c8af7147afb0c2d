"""Recognises the usual slips of a wrapper, by finding the problem that the kernel does solve."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common.slips import layout_slips, slip
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.recipes import edges
from tritonbench_attn.families.softmax.trials.trial import Trial, shape
from tritonbench_attn.gate.trial import Slip
from tritonbench_attn.verify.attempt import Evidence, Observation, Procedure

_LN2 = math.log(2)
_SCALES: dict[str, Callable[[float], float]] = {
    "the logits are never scaled. With no `scale`, it is head_dim ** -0.5": lambda _: 1.0,
    "the scale is applied twice": lambda scale: scale**2,
    "it divides by the scale, which is a factor": lambda scale: 1 / scale,
    "it takes exp2 of the logits, and the scale lacks a factor of log2(e)": lambda s: s * _LN2,
    "the scale has a factor of log2(e) too many": lambda scale: scale / _LN2,
}


def slips(backend: Backend) -> Iterator[Slip]:
    causal = "causal" in backend.keywords  # some kernels have no other mask
    plain = Trial(shape(128, 128, heads=(2, 2), causal=causal))
    yield from layout_slips(backend, plain)
    for text, change in _SCALES.items():
        yield slip(text, plain, _solving(lambda c, f=change: {"scale": f(c.softmax_scale)}))  # type: ignore[misc]
    yield slip(
        "it ignores `scale`, and always uses head_dim ** -0.5",
        Trial(dataclasses.replace(plain.case, scale=0.3), about=("scale",)),
        _solving(lambda _: {"scale": None}),
    )
    yield slip(
        "its causal mask is top-left. Here it is bottom-right: the last query sees all keys",
        Trial(shape(128, 256, heads=(2, 2), causal=True), about=("causal",)),
        _solving(lambda case: {"kv_lens": (case.seq_len,)}),
    )
    windowed = Trial(dataclasses.replace(plain.case, window=(16, 0)), edges, about=("window",))
    for left, word in ((15, "few"), (17, "many")):
        yield slip(
            f"its window holds one key too {word}: query p must see keys p - left to p + right",
            windowed,
            _solving(lambda _, left=left: {"window": (left, 0)}),  # type: ignore[misc]
        )
    yield slip(
        "query head h reads KV head h % Hkv, as `repeat` gives. It is h // (Hq / Hkv), as "
        "`repeat_interleave` gives",
        Trial(shape(128, 128, heads=(4, 2), causal=causal)),
        _with_heads_dealt_round,
    )
    if "return_lse" in backend.keywords:
        yield slip(
            "its log-sum-exp is in base 2: multiply it by ln 2",
            dataclasses.replace(plain, lse=True),
            _with_its_lse_in_base_2,
        )


def _solving(changes: Callable[[Case], dict[str, Any]]) -> Procedure:
    def procedure(attempt: Attempt) -> Evidence:
        with contextlib.suppress(UsageError):  # the kernel's layout has no such case
            case = dataclasses.replace(attempt.case, **changes(attempt.case))
            inputs = dataclasses.replace(attempt.inputs, case=case)
            yield Observation(attempt.run(attempt.bind()), inputs)

    return procedure


def _with_heads_dealt_round(attempt: Attempt) -> Evidence:
    case, tensors = attempt.case, attempt.inputs.tensors
    dealt = {name: tensors[name].repeat(1, case.group_size, 1, 1) for name in "kv"}
    ungrouped = dataclasses.replace(case, n_heads_kv=case.n_heads)
    inputs = dataclasses.replace(attempt.inputs.with_tensors(**dealt), case=ungrouped)
    yield Observation(attempt.run(attempt.bind()), inputs)


def _with_its_lse_in_base_2(attempt: Attempt) -> Evidence:
    answer = attempt.run(attempt.bind())
    yield Observation(answer | {"lse": answer["lse"] * _LN2}, attempt.inputs)
