"""Probes of the sizes that are too costly for the generated trials."""

import dataclasses
from collections.abc import Iterator

import torch

from tritonbench_attn.backends.backend import USUAL_HEAD_DIMS
from tritonbench_attn.backends.inputs import QKV
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.families.common.far_apart import FarApart, untouched
from tritonbench_attn.families.linear.case import GATES, LinearCase
from tritonbench_attn.families.linear.trial import Attempt, Scope, Trial, shape
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.verify.attempt import (
    Evidence,
    NotApplicable,
    Observation,
    Procedure,
    call_once,
)
from tritonbench_attn.verify.poison import Poison

_MOST_DIMS = 64
# The heads of v and of k, and the dims of k and of v, in each variant's models.
_MODELS = {
    "gdn": [((32, 16), (128, 128)), ((48, 16), (128, 128)), ((30, 30), (96, 192))],
    "kda": [((32, 32), (128, 128)), ((64, 64), (128, 128))],
    "mamba2": [((128, 8), (128, 64)), ((128, 1), (256, 64)), ((48, 1), (128, 64))],
    "gla": [((4, 4), (256, 512)), ((16, 16), (128, 128))],
    "delta": [((16, 16), (128, 128)), ((8, 8), (256, 256))],
}


def in_a_huge_pool(attempt: Attempt) -> Evidence:
    """Moves the slots past 2^31 elements of a contiguous pool, whose rest is never touched."""
    inputs = attempt.inputs
    pool, slots = inputs.tensors["initial_state"], inputs.tensors["state_indices"]
    first = 2**31 // pool[0].numel() + 1
    huge = untouched((first + len(pool)) * pool[0].numel(), like=pool).view(-1, *pool.shape[1:])
    huge[first:] = pool
    attempt.activity = f"with its slots from {first} on, in a pool of {len(huge)}"
    given = attempt.copy().with_tensors(state_indices=torch.where(slots < 0, slots, slots + first))
    binding = attempt.bind(given, initial_state=huge)
    answer = binding.answer(binding.forward())
    yield Observation({"out": answer["out"], "pool": huge[first:].clone()}, inputs)


def unless_interpreted(attempt: Attempt) -> Evidence:
    """Calls a kernel on one sequence first, to see if Triton's interpreter would take minutes."""
    launches = interpreter.launch_count()
    small = attempt.another(attempt.case.with_lengths(attempt.case.lens[:1]))
    small.run(small.bind())
    if interpreter.launch_count() > launches:
        raise NotApplicable("so many programs take the interpreter minutes: use --level full")
    yield from call_once(attempt)


def sweep(variant: str, scope: Scope) -> Iterator[Trial]:
    """Tries each dim of k and of v in a prefill and in a pool, as lengths and groups count up."""
    dims = sorted(scope.backend.head_dims or USUAL_HEAD_DIMS)[:_MOST_DIMS]
    for index, dim in enumerate(dims):
        pair, heads = (dim, dims[index - len(dims) // 3]), (1 + index % 16, 1)
        prefill = shape(variant, 67 + index, heads=(2, 2), dims=pair, initial_state=True)
        yield Trial(prefill, Values(decay="strong", beta="up to 2"), turn=index)
        step = shape(variant, 1 + index, batch=2, heads=heads, dims=pair, pool_size=3)
        yield Trial(step, backward=False, turn=index + 1)


def models(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, (heads, dims) in enumerate(_MODELS[variant]):
        case = shape(variant, 1, batch=3, heads=heads, dims=dims, pool_size=4, padding=1)
        case = dataclasses.replace(case, scale=1.0 if variant == "mamba2" else None)
        yield Trial(case, backward=False, turn=turn)
        drafts = dataclasses.replace(case, batch=2, seq_len=4, pool_size=2, padding=0)
        yield Trial(drafts, backward=False, turn=turn + 1)
        prefill = shape(variant, 67, heads=heads, dims=dims, scale=case.scale, initial_state=True)
        yield Trial(prefill, backward=turn == 0, turn=turn)


def long(variant: str, scope: Scope) -> Iterator[Trial]:
    def trial(*lens: int, backward: bool = False, **fields: object) -> Trial:
        fields = {"heads": (1, 1), "dims": (16, 16), "initial_state": True} | fields
        about = ("q_lens",) if len(lens) > 1 else ()
        case = shape(variant, *lens, **fields)
        return Trial(case, Values(decay="weak"), about=about, backward=backward, turn=len(lens))

    yield trial(8300, backward=True)
    yield trial(66_000)
    yield trial(5, 33_000, 70)
    yield trial(*[1 + index % 5 for index in range(300)], backward=True)
    yield trial(1, batch=520, pool_size=600, padding=9)
    yield trial(1, batch=5, pool_size=70_000)
    # A grid holds 65,535 programs along two of its axes.
    crowd = trial(1, batch=4100, heads=(16, 16), initial_state=False)
    if scope.has_real_gpu or scope.is_full:
        yield crowd
        yield trial(16, batch=1030, heads=(64, 64), backward=True)
    else:
        yield dataclasses.replace(crowd, procedure=unless_interpreted)


def offsets(variant: str, scope: Scope) -> Iterator[Trial]:
    def trial(case: LinearCase, procedure: Procedure, *about: str) -> Trial:
        return Trial(
            case, procedure=procedure, about=about, turn=0, poison=Poison.OFF, shrinks=False
        )

    # One buffer has one dtype, so the gates and the states take turns with q, k and v.
    dense, decode = shape(variant, 70, batch=4, initial_state=True), shape(variant, 1, batch=4)
    yield trial(dense, FarApart(QKV, 0, "sequences"))
    yield trial(dense, FarApart((*GATES, "initial_state"), 0, "sequences", reach=2**31))
    yield trial(decode, FarApart(QKV, 0, "sequences"))
    yield trial(shape(variant, 70, heads=(4, 4)), FarApart(QKV, 1, "heads"))
    yield trial(shape(variant, 1024, heads=(1, 1)), FarApart(QKV, 2, "tokens"))
    packed = shape(variant, 256, 256, 256, 256, heads=(1, 1))
    yield trial(packed, FarApart(QKV, 2, "tokens"), "q_lens")
    for length in (1, 70):
        yield trial(shape(variant, length, batch=2, pool_size=3), in_a_huge_pool, "pool_size")
