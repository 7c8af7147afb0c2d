"""The slips of a wrapper that concern only the layout of its tensors."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.gate.trial import Slip
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, Observation, Procedure, call_once


def slip(text: str, trial: Any, allowing: Procedure) -> Slip:
    """Makes a slip of a trial, and of a procedure under which a kernel with that slip passes."""
    return Slip(text, trial, dataclasses.replace(trial, procedure=allowing))


def layout_slips(backend: BaseBackend, plain: Any) -> Iterator[Slip]:
    given, other = ("[B, H, S, D]", "[B, S, H, D]")
    if backend.layout == "bshd":
        given, other = other, given
    yield slip(
        f"it takes q, k and v as {other}, and they are given as {given}. Transpose them and the "
        "output, or change the `layout` of register_backend",
        plain,
        _in_the_other_layout,
    )
    yield slip(f"it returns {other}, where {given} is due", plain, _with_its_output_transposed)


def _in_the_other_layout(attempt: BaseAttempt) -> Evidence:
    layout = "bshd" if attempt.backend.layout == "bhsd" else "bhsd"
    backend = dataclasses.replace(attempt.backend, layout=layout)
    return call_once(dataclasses.replace(attempt, backend=backend))


def _with_its_output_transposed(attempt: BaseAttempt) -> Evidence:
    binding = attempt.bind()
    returned = binding.forward()
    out, *others = returned if isinstance(returned, tuple | list) else [returned]
    yield Observation(binding.answer([out.transpose(1, 2), *others]), attempt.inputs)
