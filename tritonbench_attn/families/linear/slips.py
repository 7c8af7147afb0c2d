"""Recognises the usual slips of a wrapper, by finding the inputs on which the kernel is right."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from torch import Tensor

from tritonbench_attn.families.common.slips import layout_slips, slip
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.trial import Attempt, Trial, shape
from tritonbench_attn.gate.trial import Slip
from tritonbench_attn.verify.attempt import Evidence, Observation, Procedure

# For each slip, the input that makes up for it, and how. The trial's head dim is 64.
_MISREADINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "it takes log_decay as the factor, and it is that factor's logarithm": (
        "log_decay",
        Tensor.exp,
    ),
    "it takes exp2 of log_decay, which is a natural logarithm": (
        "log_decay",
        lambda log_decay: log_decay / math.log(2),
    ),
    "it applies a sigmoid to beta, which has had one": ("beta", Tensor.logit),
    "the output is never scaled. With no `scale`, it is head_dim ** -0.5": ("q", lambda q: q / 8),
    "the scale is applied twice": ("q", lambda q: q * 8),
}


def slips(backend: LinearBackend) -> Iterator[Slip]:
    if not (backend.is_clear and backend.claimed_variants):
        return
    plain = Trial(shape(backend.claimed_variants[0], 128, dims=(64, 64)))
    yield from layout_slips(backend, plain)
    for text, (name, change) in _MISREADINGS.items():
        if name in plain.case.tensor_shapes():
            yield slip(text, plain, _given(name, change))
    yield slip(
        "its states are [N, H, Dv, Dk], where [N, H, Dk, Dv] is due",
        dataclasses.replace(plain, case=dataclasses.replace(plain.case, initial_state=True)),
        _with_its_states_transposed,
    )


def _given(name: str, change: Callable[[Tensor], Tensor]) -> Procedure:
    def procedure(attempt: Attempt) -> Evidence:
        given = attempt.copy()
        given = given.with_tensors(**{name: change(given.tensors[name])})
        yield Observation(attempt.run(attempt.bind(given)), attempt.inputs)

    return procedure


def _with_its_states_transposed(attempt: Attempt) -> Evidence:
    given = attempt.copy()
    if attempt.case.initial_state:
        given = given.with_tensors(initial_state=given.tensors["initial_state"].mT.contiguous())
    answer = attempt.run(attempt.bind(given))
    yield Observation({n: t if n == "out" else t.mT for n, t in answer.items()}, attempt.inputs)
