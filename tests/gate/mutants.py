"""Random faults behind random triggers. Nothing here knows how the gate chooses its cases."""

import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.gate.complete import Complete
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.trials import memory_layouts
from tritonbench_attn.families.softmax.trials.flex_functions import source

# By topic, as a trigger takes at most one of each. `c` is what `facts` makes of a call.
CONDITIONS = {
    "dtype": [
        "c.q.dtype == torch.float16",
        "c.q.dtype == torch.bfloat16",
        "c.q_descale is not None",
    ],
    "causal": ["c.causal", "not c.causal"],
    "window": [
        "c.window is None",
        "c.left >= 0 > c.right",
        "c.left < 0 <= c.right",
        "c.left >= 0 <= c.right",
        "c.left > 128",
    ],
    "layout": [
        "c.kv_lens is not None and not c.page",
        "c.cu_seqlens_k is not None",
        "c.cu_seqlens_q is not None",
        "c.page > 0",
        "c.page == 1",
        "0 < c.page <= 16",
        "c.page >= 64",
        "c.page > 128",
    ],
    "queries": [
        "c.queries == 1",
        "1 < c.queries <= 16",
        "c.queries >= 64",
        "c.queries > 128",
        "c.queries % 64 == 1",
        "c.queries % 16 == 0",
    ],
    "keys": [
        "c.keys < 64",
        "c.keys > 512",
        "c.keys > 2048",
        "c.keys > 4096",
        "c.keys > 16384",
        "c.keys % 128 == 0",
        "c.keys % 32 != 0",
    ],
    "relation": ["c.queries == c.keys", "c.queries > c.keys", "c.queries < c.keys"],
    "head dim": [
        "c.dim <= 32",
        "c.dim == 64",
        "c.dim == 128",
        "c.dim > 128",
        "c.dim == 256",
        "c.dim % 32 != 0",
        "c.dim != c.v.shape[3]",
    ],
    "group": ["c.group == 1", "c.group > 1", "c.group >= 8", "c.group % 2 == 1 < c.group"],
    "KV heads": ["c.k.shape[1] == 1", "c.k.shape[1] > 1"],
    "batch": ["len(c.lengths) == 1", "len(c.lengths) > 1", "len(c.lengths) > 2"],
    "gradients": ["c.q.requires_grad", "not c.q.requires_grad"],
    "memory": [
        "not c.q.is_contiguous()",
        "not c.k.is_contiguous()",
        "c.k.shape[1] > 1 and c.k.stride(1) == 0",
    ],
    "bias": [
        "c.bias is not None",
        "c.bias is not None and c.bias.shape[1] < c.q.shape[1]",
        "c.bias is not None and len(c.bias) < len(c.q)",
    ],
    "mask": ["c.mask is not None", "c.mask is not None and c.mask.shape[1] > 1"],
    "lse": ["c.return_lse"],
    "dropout": ["c.dropout_p > 0"],
    **{name: [f"c.{name} is not None"] for name in ("scale", "softcap", "alibi_slopes", "sinks")},
}


def facts(call):
    queries, keys = map(max, zip(*call.lengths, strict=True))
    left, right = call.window or (-1, -1)
    page = 0 if call.page_table is None else call.k.shape[2]
    group, dim = call.q.shape[1] // call.k.shape[1], call.q.shape[3]
    return SimpleNamespace(
        **vars(call),
        queries=queries,
        keys=keys,
        left=left,
        right=right,
        page=page,
        group=group,
        dim=dim,
    )


_COMPILED = {text: compile(text, text, "eval") for texts in CONDITIONS.values() for text in texts}


def true_of(call):
    names = {"c": facts(call), "torch": torch}
    return frozenset(text for text, code in _COMPILED.items() if eval(code, names))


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
    "the mask is ignored": ("visible", _without("mask"), "c.mask is not None"),
    "the window is ignored": ("visible", _without("window"), "c.left >= 0 > c.right"),
    "heads take their neighbour's K and V": (
        "by_head",
        lambda step, s, x: step(s, x.roll(1, 0)),
        "c.k.shape[1] > 1",
    ),
    "the logits are a tenth too small": ("logits", lambda step, s, k: step(s, k * 0.9), None),
    "slopes are ignored": ("logits", _without("alibi_slopes"), "c.alibi_slopes is not None"),
    "the bias is ignored": ("logits", _without("bias"), "c.bias is not None"),
    "sinks are ignored": ("sink", _without("sinks"), "c.sinks is not None"),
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
        "c.return_lse",
    ),
    "dK is lost": (
        "logits",
        lambda step, s, k: step(s, _with_slope_of(k, k * 0)),
        "c.q.requires_grad",
    ),
    "the last key gets no dV": (
        "mix",
        lambda step, s, p, v: step(s, p, _with_slope_of(v, v * ~_last_row(v))),
        "c.q.requires_grad",
    ),
    "dS lacks its delta": (
        "softmax",
        lambda step, s, x: _with_slope_of(step(s, x), step(s, x).detach() * x.nan_to_num(neginf=0)),
        "c.q.requires_grad",
    ),
}


@dataclass(frozen=True)
class Mutant:
    fault: str
    trigger: frozenset[str]

    def __str__(self):
        return f"{self.fault}, if {' and '.join(sorted(self.trigger))}"

    def backend(self):
        name, wrapped, _ = FAULTS[self.fault]
        trigger = self.trigger

        class Faulty(Complete):
            def begin(self, call):
                call.is_triggered = trigger <= true_of(call)

        def step(self, s, *more):
            honest = getattr(super(Faulty, self), name)
            return wrapped(honest, s, *more) if s.is_triggered else honest(s, *more)

        setattr(Faulty, name, step)
        return make_backend(Faulty(), name="mutant")


class Watched(Complete):
    """Honest. `met` gains the conditions that hold in each call."""

    def __init__(self):
        self.met = []

    def begin(self, call):
        self.met.append(true_of(call))


def mutants(seed):
    """With one, two and three conditions in turn. Each is seen to be wrong on some call.

    The condition that a fault needs, such as a backward for a lost gradient, is one of them.
    """
    rng, watched = random.Random(seed), Watched()
    honest, topics = (
        make_backend(watched, name="honest"),
        {t: n for n, ts in CONDITIONS.items() for t in ts},
    )
    for count in itertools.cycle((1, 2, 3)):
        while True:
            fault, call = rng.choice(list(FAULTS)), _random_call(rng)
            right, needed = call(honest), FAULTS[fault][2]
            holding = [
                [text for text in texts if text in watched.met[-1]]
                for topic, texts in CONDITIONS.items()
                if topic != topics.get(needed)
            ]
            chosen = [needed] * bool(needed)
            chosen += map(rng.choice, rng.sample(list(filter(None, holding)), count - len(chosen)))
            mutant = Mutant(fault, frozenset(chosen))
            if mutant.trigger <= watched.met[-1] and _differ(right, call(mutant.backend())):
                yield mutant
                break


def _differ(right, found):
    return any(not torch.allclose(right[name], found[name], rtol=0.02, atol=0) for name in right)


def _random_call(rng):
    case = None
    while case is None or case.batch * case.n_heads * (case.seq_len + 64) * case.seq_len_kv > 1e7:
        try:
            case = _random_case(rng)
        except UsageError:
            case = None
    inputs = make_inputs(case, "cpu")
    if case.bias:
        narrow = inputs.tensors["bias"][: rng.choice((1, None)), : rng.choice((1, None))]
        inputs = inputs.with_tensors(bias=narrow)
    for name in ("q", "k", "v"):
        tensor = inputs.tensors[name]
        layouts = [
            tensor,
            tensor,
            memory_layouts.transposed(tensor),
            tensor[:, :1].expand_as(tensor),
        ]
        inputs = inputs.with_tensors(**{name: rng.choice(layouts)})
    learnable, lse = inputs.learnable * rng.randint(0, 1), rng.random() < 0.4

    def call(backend):
        torch.manual_seed(0)
        return Binding(backend, inputs, learnable, return_lse=lse).run(backward=bool(learnable))

    return call


def _random_case(rng):
    def length(most):
        size = round(most ** rng.random())
        return rng.choice((size, size, -(-size // 128) * 128, size // 64 * 64 + 1))

    def sometimes(value):
        return value if rng.random() < 0.35 else None

    batch, kv_heads, queries = rng.randint(1, 4), rng.choice((1, 2, 4)), length(400)
    keys = rng.choice((queries, length(40000), length(40000), length(40000), 17000 + length(9000)))
    dim = rng.choice((16, 32, 64, 64, 72, 80, 96, 128, 128, 192, 256))
    layout = rng.choice(("dense", "dense", "cache", "packed", "mixed", "paged", "paged"))
    return Case(
        batch,
        kv_heads * rng.choice((1, 1, 2, 3, 4, 7, 8)),
        kv_heads,
        queries,
        keys,
        dim,
        rng.choice((dim, dim, dim, 128)),
        dtype=rng.choice(("bf16", "fp16", "fp8")),
        causal=rng.random() < 0.5,
        window=rng.choice(
            (None, None, (length(5000), -1), (-1, length(99)), (length(5000), length(99) - 1))
        ),
        softcap=sometimes(30.0),
        scale=sometimes(0.1),
        alibi=bool(sometimes(True)),
        sinks=bool(sometimes(True)),
        bias=sometimes("full"),
        mask_mod=sometimes(source("stripes")),
        dropout=sometimes(0.1) or 0.0,
        q_lens=(queries, *(rng.randint(1, queries) for _ in range(batch - 1)))
        if layout in ("packed", "mixed")
        else None,
        kv_lens=None
        if layout == "dense"
        else (keys, *(rng.randint(1, keys) for _ in range(batch - 1))),
        packed_kv=layout == "packed",
        page_size=rng.choice((1, 8, 16, 32, 64, 128, 256, 512)) if layout == "paged" else None,
    )
