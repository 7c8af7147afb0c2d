"""Random faults behind random triggers. Nothing here knows how the gate chooses its cases."""

import copy
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.families.linear.kernels import Chunked, lengths_of
from tests.gate.triggers import conditions_true_of, holds
from tritonbench_attn import LinearCase
from tritonbench_attn.families.common.memory_layouts import relaid, transposed
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.inputs import make_inputs
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.user_code.loading import load_module

_SOURCE = """
from tests.families.linear.mutants import Faulty


def is_triggered(c):
    return {trigger}


attention = Faulty({fault!r}, is_triggered)
"""
NUMBERS = {
    "c.dim": ("exact", "exact", "range", "remainder"),
    "c.dim_v": ("exact", "exact", "range"),
    "c.group": ("exact", "exact", "range"),
    "c.heads": ("exact", "range", "remainder"),
    "c.batch": ("exact", "range"),
    "c.tokens": ("exact", "range", "range", "remainder", "remainder"),
    "c.slots": ("range",),
    "c.batch * c.heads": ("range", "remainder"),
}
SWITCHES = [
    ["c.is_fp16", "c.is_bf16"],
    ["c.is_packed", "not c.is_packed"],
    ["c.has_an_empty_sequence", "c.is_ragged"],
    ["c.has_state", "not c.has_state"],
    ["c.has_pool", "c.has_padding"],
    ["c.dim == c.dim_v", "c.dim > c.dim_v", "c.dim < c.dim_v"],
    ["c.has_gradients", "not c.has_gradients"],
    ["not c.is_contiguous"],
    ["c.has_scale", "not c.has_scale"],
    ["c.has_strong_decay", "c.has_weak_decay"],
    ["c.has_beta_over_1"],
]
_MOST_WORK = 3e5  # heads times tokens times dims


def facts(call):
    lengths, slots = lengths_of(call), call.state_indices
    decay, beta = call.log_decay, call.beta
    return SimpleNamespace(
        dim=call.q.shape[3],
        dim_v=call.v.shape[3],
        heads=call.v.shape[1],
        group=call.v.shape[1] // call.q.shape[1],
        batch=len(lengths),
        tokens=max(lengths),
        slots=0 if slots is None else len(call.initial_state),
        is_fp16=call.q.dtype == torch.float16,
        is_bf16=call.q.dtype == torch.bfloat16,
        is_packed=call.cu_seqlens is not None,
        has_an_empty_sequence=0 in lengths,
        is_ragged=len(set(lengths)) > 1,
        has_state=call.initial_state is not None,
        has_pool=slots is not None,
        has_padding=slots is not None and bool((slots < 0).any()),
        has_gradients=call.q.requires_grad,
        is_contiguous=call.v.is_contiguous(),
        has_scale=call.scale is not None,
        has_strong_decay=decay is not None and bool(decay.min() < -10),
        has_weak_decay=decay is not None and bool(decay.median() > -0.01),
        has_beta_over_1=beta is not None and bool(beta.max() > 1),
    )


def _given(**changes):
    """A fault of the wrapper: the honest code gets other arguments."""

    def fault(kernel, call):
        other = copy.copy(call)
        vars(other).update({name: change(call) for name, change in changes.items()})
        return Chunked.serve(kernel, other)

    return "serve", fault


def _scanning(**changes):
    """A fault in what a sequence's scan reads."""

    def fault(kernel, call, *tensors):
        named = dict(zip(("state", "q", "k", "v", "g", "beta"), tensors, strict=False))
        named |= {name: change(named[name]) for name, change in changes.items()}
        return Chunked.scan(kernel, call, *named.values())

    return "scan", fault


def _giving(change):
    """A fault in what a sequence's scan gives."""
    return "scan", lambda kernel, *given: change(*Chunked.scan(kernel, *given))


def _zeroed(tensor, *index):
    tensor = tensor.clone()
    tensor[:, :, *index] = 0
    return tensor


def _without_gradient_at_the_end(tensor):
    return torch.cat([tensor[:, :, :-1], tensor[:, :, -1:].detach()], 2)


def _restarted(kernel, call, state, *tokens):
    """The last chunk starts from no state."""
    edge = (tokens[0].shape[2] - 1) // 64 * 64
    if not edge:
        return Chunked.scan(kernel, call, state, *tokens)
    first, _ = Chunked.scan(kernel, call, state, *(x[:, :, :edge] for x in tokens))
    last, state = Chunked.scan(kernel, call, state * 0, *(x[:, :, edge:] for x in tokens))
    return torch.cat([first, last], 2), state


def _state_one_token_early(kernel, call, state, q, k, *others):
    out, _ = Chunked.scan(kernel, call, state, q, k, *others)
    return out, Chunked.scan(kernel, call, state, q, _zeroed(k, -1), *others)[1]


def _own_write_unseen(kernel, call, state, q, k, v, g, beta=None):
    out, state = Chunked.scan(kernel, call, state, q, k, v, g, *([] if beta is None else [beta]))
    return out - (q * k).sum(3, keepdim=True) * (v if beta is None else beta * v), state


def _only_first_group(tensor):
    return tensor[:, :1].expand_as(tensor)


def _slot_0_skipped(call):
    return torch.where(call.state_indices == 0, -1, call.state_indices)


def _edge_moved(call):
    edges = call.cu_seqlens.clone()
    edges[1:-1] = (edges[1:-1] - 1).clamp(min=0)
    return edges


# For each fault: the method that it replaces, its code, and what a call needs in order to show it.
FAULTS = {
    "the output is 4% too large": (*_giving(lambda out, state: (1.04 * out, state)), ""),
    "the last token's output is zero": (*_giving(lambda o, s: (_zeroed(o, -1), s)), ""),
    "the last column is zero": (*_giving(lambda o, s: (_zeroed(o, ..., -1), s)), ""),
    "the final state's last row is zero": (*_giving(lambda o, s: (o, _zeroed(s, -1))), ""),
    "the final state lacks the last write": ("scan", _state_one_token_early, ""),
    "a token does not see its own write": ("scan", _own_write_unseen, ""),
    "the first token's value is lost": (*_scanning(v=lambda v: _zeroed(v, 0)), ""),
    "the last key channel is lost": (*_scanning(k=lambda k: _zeroed(k, ..., -1)), ""),
    "the last chunk starts from no state": ("scan", _restarted, "c.tokens > 64"),
    "the decay comes one token late": (*_scanning(g=lambda g: _zeroed(g.roll(1, 2), 0)), ""),
    "the decay is taken in base 2": (*_scanning(g=lambda g: 0.693 * g), ""),
    "every head has the first one's decay": (*_scanning(g=_only_first_group), "c.heads > 1"),
    "the heads' values are rotated": (*_scanning(v=lambda v: v.roll(1, 1)), "c.heads > 1"),
    "every head reads the first one's keys": (*_scanning(k=_only_first_group), "c.heads > c.group"),
    "the initial state is dropped": (*_scanning(state=lambda s: s * 0), "c.has_state"),
    "the initial state decays once more": (*_scanning(state=lambda s: s * 0.8), "c.has_state"),
    "the scale is ignored": (*_given(scale=lambda _: None), "c.has_scale"),
    "sequences end one token early": (*_given(cu_seqlens=_edge_moved), "c.is_ragged"),
    "the pool is never written": (
        *_given(initial_state=lambda c: c.initial_state.clone()),
        "c.has_pool",
    ),
    "slot 0 is taken for padding": (*_given(state_indices=_slot_0_skipped), "c.has_pool"),
    "padding writes the last slot": (
        *_given(state_indices=lambda c: c.state_indices % len(c.initial_state)),
        "c.has_padding",
    ),
    "the last token has no dk": (*_scanning(k=_without_gradient_at_the_end), "c.has_gradients"),
    "dq is 10% too small": (*_scanning(q=lambda q: 0.9 * q + 0.1 * q.detach()), "c.has_gradients"),
    "the last token has no dlog_decay": (
        *_scanning(g=_without_gradient_at_the_end),
        "c.has_gradients",
    ),
    "the initial state has no gradient": (*_scanning(state=torch.Tensor.detach), "c.has_gradients"),
    "the final state's gradient is ignored": (
        *_giving(lambda out, state: (out, state.detach() + 0 * state)),
        "c.has_gradients",
    ),
}
FAULTS_OF_DELTA_RULES = {
    "beta is 10% too small": (*_scanning(beta=lambda beta: 0.9 * beta), ""),
    "beta is clamped at 1": (*_scanning(beta=lambda beta: beta.clamp(max=1)), "c.has_beta_over_1"),
    "the inverse stops at its first term": ("inverse", lambda _, system, eye: 2 * eye - system, ""),
    "the last token has no dbeta": (
        *_scanning(beta=_without_gradient_at_the_end),
        "c.has_gradients",
    ),
}


def make_backend(function, **declared):
    return LinearBackend(function=function, **declared)


class Faulty(Chunked):
    """Has a fault in the calls of whose facts `is_triggered` says so."""

    def __init__(self, fault, is_triggered):
        method, code, _ = (FAULTS | FAULTS_OF_DELTA_RULES)[fault]
        self.is_triggered = is_triggered
        self.broken = type("Broken", (Chunked,), {method: code})()

    def serve(self, call):
        return self.broken.serve(call) if self.is_triggered(facts(call)) else super().serve(call)


class Watched(Chunked):
    """Honest. `calls` gains the facts of each call."""

    def __init__(self):
        self.calls = []

    def serve(self, call):
        self.calls.append(facts(call))
        return super().serve(call)


@dataclass(frozen=True)
class Mutant:
    variant: str
    fault: str
    conditions: tuple[str, ...]

    def __str__(self):
        return f"{self.variant}: {self.fault}, if {self.trigger}"

    @property
    def trigger(self):
        return " and ".join(self.conditions)

    def backend(self):
        """Its trigger is in no source file, like one in machine code."""
        return Faulty(self.fault, lambda c: holds(self.trigger, c)).backend(self.variant)

    def written_to(self, file):
        """Its trigger is a line of this file, like one in a Python wrapper."""
        file.write_text(_SOURCE.format(trigger=self.trigger, fault=self.fault))
        return load_module(str(file)).attention.backend(self.variant)


def mutants(seed, variants):
    """With one, two and three conditions in turn. Each is seen to be wrong on some call.

    The condition that a fault needs, such as a backward for a lost gradient, is one of them.
    """
    (variant,) = variants
    rng, watched = random.Random(f"{seed} {variant}"), Watched()
    faults = FAULTS | (FAULTS_OF_DELTA_RULES if variant in ("gdn", "kda", "delta") else {})
    for count in itertools.cycle((1, 2, 3)):
        while True:
            fault, call = rng.choice(list(faults)), _random_call(variant, rng)
            right, needed = call(watched.backend(variant)), faults[fault][2]
            if needed and not holds(needed, watched.calls[-1]):
                continue
            chosen = [needed] if needed else []
            true = conditions_true_of(watched.calls[-1], rng, NUMBERS, SWITCHES)
            others = rng.sample([each for each in true if each != needed], count - len(chosen))
            mutant = Mutant(variant, fault, (*chosen, *others))
            if _differ(right, call(mutant.backend())):
                yield mutant
                break


def _differ(right, found):
    return any(not torch.allclose(right[n], found[n], rtol=0.02, atol=1e-3) for n in right)


def _random_call(variant, rng):
    """Returns a function that makes one and the same random call of any backend."""
    case = _random_case(variant, rng)
    while case.size > _MOST_WORK:
        case = _random_case(variant, rng)
    values = Values(
        decay=rng.choice(("usual", "usual", "weak", "strong")),
        beta=rng.choice(("below 1", "up to 2")),
        has_state_gradient=rng.random() < 0.5,
    )
    inputs = make_inputs(case, torch.device("cpu"), 0, values)
    if rng.random() < 0.3:
        inputs = relaid(inputs, dict.fromkeys(inputs.by_token, transposed), "bhsd")
    learnable = rng.choice(((), inputs.learnable))
    return lambda backend: backend.bind(inputs, learnable).run(backward=bool(learnable))


def _random_case(variant, rng):
    def length(most):
        size = round(most ** rng.random())
        return rng.choice((size, size, size, -(-size // 64) * 64, size // 64 * 64 + 1))

    def head_dim():
        return rng.choice((16, 32, 64, 64, 96, 128, 128, 128, 192, 256, 8 * rng.randint(2, 32)))

    batch, key_heads = rng.choice((1, 1, 2, 3, 4, rng.randint(1, 64))), rng.choice((1, 1, 2, 4, 8))
    group = rng.choice((1, 1, 2, 2, 4, rng.randint(1, 16)))
    tokens, dim = rng.choice((1, length(5000), length(5000), length(5000))), head_dim()
    lens = [tokens, *(rng.choice((0, 1, *[rng.randint(1, tokens)] * 6)) for _ in range(batch - 1))]
    rng.shuffle(lens)
    has_pool = rng.random() < 0.3
    return LinearCase(
        *(variant, batch, key_heads * group, key_heads, tokens, dim, rng.choice((dim, head_dim()))),
        dtype=rng.choice(("bf16", "fp16")),
        scale=rng.choice((None, None, 1.0)),
        q_lens=rng.choice((None, lens)),
        initial_state=rng.random() < 0.5,
        pool_size=batch + rng.randint(0, 2 * batch) if has_pool else None,
        padding=rng.randint(0, batch // 2) if has_pool else 0,
    )
