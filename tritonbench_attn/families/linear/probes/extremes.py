"""Probes of values at the ends of their ranges. One regime hides what another shows."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.families.linear.inputs import LinearInputs
from tritonbench_attn.families.linear.trial import Attempt, Scope, Trial, shape
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.verify.attempt import Evidence, Observation

_STEPS = 64  # of decoding


@dataclass(frozen=True)
class Gates:
    """A recipe that gives each gate one value, or nearly so. A variant may lack either."""

    log_decay: float | None = None
    beta: float | None = None

    def __call__(self, inputs: LinearInputs) -> None:
        for name in inputs.case.gates:
            if (value := getattr(self, name)) is not None:
                gate = inputs.tensors[name]
                gate.copy_(value * (1 - gate.abs().frac() / 8))


@dataclass(frozen=True)
class ThroughStrongDecay:
    """A recipe in which what survives one strong decay is all of an answer, so a clamp shows."""

    rate: float

    def __call__(self, inputs: LinearInputs) -> None:
        rate = min(self.rate, 7) if inputs.case.dtype == "fp16" else self.rate
        Gates(-rate)(inputs)
        inputs.tensors["q"][:, :, ::2] = 0
        inputs.tensors["v"][:, :, ::2] *= torch.e**rate


def with_rare_resets(inputs: LinearInputs) -> None:
    Gates(-0.01)(inputs)
    inputs.tensors["log_decay"][:, :, 5::47] = -1000


def with_one_key(inputs: LinearInputs) -> None:
    inputs.tensors["k"].copy_(inputs.tensors["k"][:, :, :1].clone())
    Gates(-0.001, 1.0)(inputs)


def slowly_forgetting(inputs: LinearInputs) -> None:
    """Makes each token's decay and write too small to change a state that is held in 16 bits."""
    step = torch.finfo(torch.float16 if inputs.case.dtype == "fp16" else torch.bfloat16).eps / 8
    Gates(-step, step)(inputs)
    if "beta" not in inputs.case.gates:
        inputs.tensors["v"] /= 256


def with_a_common_value(inputs: LinearInputs) -> None:
    """Makes the state grow steadily, until a write is far smaller than it."""
    Gates(-1e-4, 0.002)(inputs)
    inputs.tensors["v"].copy_((inputs.tensors["v"] / 4 + inputs.tensors["v"][:, :, :1]) / 4)


def after_a_large_sum(inputs: LinearInputs) -> None:
    """Lets weak decay follow strong, so that a coarse or a long running sum swallows it."""
    Gates(-0.02)(inputs)
    log_decay = inputs.tensors["log_decay"]
    log_decay[:, :, ::64] = -40
    log_decay[:, :, 256:-256] = -25


def step_by_step(attempt: Attempt) -> Evidence:
    """Hands the state through many calls of the case's length, and judges them as one sequence."""
    length, piece = attempt.case.seq_len, attempt.inputs
    steps = _STEPS if length == 1 else 4
    whole = attempt.another(attempt.case.with_lengths([steps * length])).inputs
    assert isinstance(whole, LinearInputs)
    attempt.activity = f"over {steps} calls, each of which starts from the state of the last"
    whole = whole.with_tensors(**{n: t for n, t in piece.tensors.items() if n == "state_indices"})
    state, outs = whole.tensors["initial_state"], []
    for start in range(0, steps * length, length):
        tokens = {
            name: tensor[:, :, start : start + length]
            for name, tensor in whole.tensors.items()
            if name in whole.by_token
        }
        given = piece.with_tensors(**tokens, initial_state=state).clone(attempt.backend.layout)
        answer = attempt.bind(given).run(backward=False)
        outs.append(answer.pop("out").clone())
        (state,) = answer.values()
    yield Observation(answer | {"out": torch.cat(outs, 2)}, whole)


def decay(variant: str, scope: Scope) -> Iterator[Trial]:
    if "log_decay" not in VARIANTS[variant]:
        return
    values = Values(has_state_gradient=scope.claims("initial_state"))
    case = shape(variant, 200, initial_state=True)
    for turn, log_decay in enumerate((0, -1.5, -6, -20, -100)):
        yield Trial(case, values, Gates(log_decay), turn=turn)
        yield Trial(shape(variant, 1, batch=3, pool_size=4), recipe=Gates(log_decay), turn=turn + 1)
    for rate in (7, 14):
        yield Trial(shape(variant, 150), recipe=ThroughStrongDecay(rate), backward=False)
    yield Trial(case, values, with_rare_resets)
    yield Trial(shape(variant, 70, 3, 130), Values(decay="strong"), about=("q_lens",), turn=0)


def correction(variant: str, scope: Scope) -> Iterator[Trial]:
    if "beta" not in VARIANTS[variant]:
        return
    case, alike = shape(variant, 200, dims=(64, 64), initial_state=True), Values(keys="alike")
    yield Trial(case, recipe=with_one_key)
    for turn, beta in enumerate((0, 0.01, 1, 1.9)):
        yield Trial(case, alike, Gates(-0.002, beta), turn=turn)


def scale(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, value in enumerate((0.0, -0.3, 0.01, 4.0)):
        yield Trial(shape(variant, 70, scale=value), about=("scale",), turn=turn)


def accumulation(variant: str, scope: Scope) -> Iterator[Trial]:
    case = shape(variant, 2048, heads=(1, 1))
    yield Trial(case, recipe=with_a_common_value, backward=False)
    yield Trial(shape(variant, 1024, heads=(1, 1), initial_state=True), recipe=slowly_forgetting)
    if "log_decay" in case.gates:
        yield Trial(
            dataclasses.replace(case, seq_len=4096), recipe=after_a_large_sum, backward=False
        )


def handover(variant: str, scope: Scope) -> Iterator[Trial]:
    def trial(length: int, about: str, **fields: object) -> Trial:
        case = shape(variant, length, heads=(1, 1), **fields)
        recipe = slowly_forgetting if length == 1 else None
        return Trial(
            case, recipe=recipe, procedure=step_by_step, about=(about,), backward=False, turn=0
        )

    for length in (1, 37):
        yield trial(length, "initial_state", initial_state=True)
        yield trial(length, "pool_size", pool_size=3)
