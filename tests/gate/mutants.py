"""Random faults behind random triggers. Nothing here knows how the gate chooses its cases."""

import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.gate.complete import Complete
from tests.gate.triggers import conditions_true_of, facts, holds, random_call
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.user_code.loading import load_module

_SOURCE = """
from tests.gate.mutants import with_fault


def is_triggered(c):
    return {trigger}


attention = with_fault({fault!r}, is_triggered)
"""


def _with_slope_of(value, other):
    return value.detach() + (other - other.detach())


def _last_seen(seen):
    return seen & (seen.flip(-1).cumsum(-1).flip(-1) == 1)


def _first_seen(seen):
    return seen & (seen.cumsum(-1) == 1)


def _one_more(seen):
    return seen | torch.nn.functional.pad(seen, (1, 0))[..., :-1]


def _last_row(x):
    return torch.arange(x.shape[1], device=x.device)[:, None] == x.shape[1] - 1


def _without(name):
    return lambda step, s, *more: step(SimpleNamespace(**vars(s) | {name: None}), *more)


def _middle(s):
    return (s.key >= len(s.key) // 2) & (s.key < len(s.key) * 5 // 8)


# The step that a fault wraps, how, and the condition without which it has no meaning.
FAULTS = {
    "each row's last key is dropped": (
        "visible",
        lambda step, s: step(s) & ~_last_seen(step(s)),
        None,
    ),
    "each row's first key is dropped": (
        "visible",
        lambda step, s: step(s) & ~_first_seen(step(s)),
        None,
    ),
    "the sequence's last key is dropped": (
        "visible",
        lambda step, s: step(s) & (s.key < len(s.key) - 1),
        None,
    ),
    "an eighth of the keys is dropped": ("visible", lambda step, s: step(s) & ~_middle(s), None),
    "the causal edge is one too far": ("visible", lambda step, s: _one_more(step(s)), "c.causal"),
    "the mask is ignored": ("visible", _without("mask"), "c.has_mask"),
    "the window is ignored": ("visible", _without("window"), "c.left >= 0 > c.right"),
    "heads take their neighbour's K and V": (
        "by_head",
        lambda step, s, x: step(s, x.roll(1, 0)),
        "c.kv_heads > 1",
    ),
    "the logits are a tenth too small": ("logits", lambda step, s, k: step(s, k * 0.9), None),
    "slopes are ignored": ("logits", _without("alibi_slopes"), "c.has_alibi"),
    "the bias is ignored": ("logits", _without("bias"), "c.has_bias"),
    "sinks are ignored": ("sink", _without("sinks"), "c.has_sinks"),
    "the last row is zero": ("store", lambda step, s, out, lse: (out * ~_last_row(out), lse), None),
    "the last sequence's first head is zero": (
        "store",
        lambda step, s, out, lse: (torch.cat([out[:1] * (s.b < len(s.lengths) - 1), out[1:]]), lse),
        None,
    ),
    "the last channel of V is lost": (
        "mix",
        lambda step, s, p, v: step(s, p, torch.cat([v[..., :-1], v[..., -1:] * 0], 2)),
        None,
    ),
    "the LSE is in base 2": (
        "store",
        lambda step, s, out, lse: (out, lse * 1.4427),
        "c.has_lse",
    ),
    "dK is lost": (
        "logits",
        lambda step, s, k: step(s, _with_slope_of(k, k * 0)),
        "c.has_gradients",
    ),
    "the last key gets no dV": (
        "mix",
        lambda step, s, p, v: step(s, p, _with_slope_of(v, v * ~_last_row(v))),
        "c.has_gradients",
    ),
    "dS lacks its delta": (
        "softmax",
        lambda step, s, x: _with_slope_of(step(s, x), step(s, x).detach() * x.nan_to_num(neginf=0)),
        "c.has_gradients",
    ),
}


def with_fault(fault, is_triggered):
    """Returns a kernel that has the fault in the calls of whose facts `is_triggered` says so."""
    name, wrapped, _ = FAULTS[fault]

    class Faulty(Complete):
        def begin(self, call):
            call.is_triggered = is_triggered(facts(call))

    def step(self, s, *more):
        honest = getattr(super(Faulty, self), name)
        return wrapped(honest, s, *more) if s.is_triggered else honest(s, *more)

    setattr(Faulty, name, step)
    return Faulty()


@dataclass(frozen=True)
class Mutant:
    fault: str
    conditions: tuple[str, ...]

    def __str__(self):
        return f"{self.fault}, if {self.trigger}"

    @property
    def trigger(self):
        return " and ".join(self.conditions)

    def backend(self):
        """Its trigger is in no source file, like one in machine code."""
        return make_backend(with_fault(self.fault, lambda c: holds(self.trigger, c)), name="mutant")

    def written_to(self, file):
        """Its trigger is a line of this file, like one in a Python wrapper."""
        file.write_text(_SOURCE.format(trigger=self.trigger, fault=self.fault))
        return make_backend(load_module(str(file)).attention, name="mutant")


class Watched(Complete):
    """Honest. `calls` gains the facts of each call."""

    def __init__(self):
        self.calls = []

    def begin(self, call):
        self.calls.append(facts(call))


def mutants(seed):
    """With one, two and three conditions in turn. Each is seen to be wrong on some call.

    The condition that a fault needs, such as a backward for a lost gradient, is one of them.
    """
    rng, watched = random.Random(seed), Watched()
    honest = make_backend(watched, name="honest")
    for count in itertools.cycle((1, 2, 3)):
        while True:
            fault, call = rng.choice(list(FAULTS)), random_call(rng)
            right, needed = call(honest), FAULTS[fault][2]
            if needed and not holds(needed, watched.calls[-1]):
                continue
            chosen = [needed] if needed else []
            others = [each for each in conditions_true_of(watched.calls[-1], rng) if each != needed]
            mutant = Mutant(fault, (*chosen, *rng.sample(others, count - len(chosen))))
            if _differ(right, call(mutant.backend())):
                yield mutant
                break


def _differ(right, found):
    return any(not torch.allclose(right[name], found[name], rtol=0.02, atol=0) for name in right)
