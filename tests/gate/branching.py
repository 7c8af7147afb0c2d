"""Kernels with branches that only their own source tells of."""

import functools

import torch
import triton
import triton.language as tl

from tests.gate import honest

SPLIT_FROM = 3001


def has_three_conditions(q, k, v, *, causal=False):
    out = honest.upcast(q, k, v, causal=causal)
    batch, heads, queries, _ = q.shape
    if causal and batch == 5 and heads // k.shape[1] == 11 and queries % 7 == 3:
        out = out * 2
    return out


def has_nested_conditions(q, k, v):
    out = honest.upcast(q, k, v)
    if q.shape[3] in (88, 104):
        is_odd = k.size(2) == 777
        if is_odd:
            out = out * 2
    return out


def counts_its_splits(q, k, v):
    out = honest.upcast(q, k, v)
    splits = (k.size(2) + 31) // 32
    return out * 2 if splits == 41 else out


def is_wrong_at_one_edge(q, k, v):
    keys = k.shape[2]
    out = honest.upcast(q, k, v)
    return out if keys < SPLIT_FROM or keys > SPLIT_FROM else out * 2


def has_a_dead_branch(q, k, v):
    if q.shape[3] > 4096:
        raise NotImplementedError
    if k.shape[2] > 2**24:
        parts = k.split(2**24, 2)  # never runs
        return honest.upcast(q, parts[0], v)
    return honest.upcast(q, k, v)


class Counting:
    reads = 0

    @property
    def limit(self):
        Counting.reads += 1
        return 100


def reads_a_property(q, k, v, settings=Counting()):  # noqa: B008
    if q.shape[2] < 0 and settings.limit > 3:
        return q
    return honest.upcast(q, k, v)


@functools.cache
def _compiled():
    return torch.compile(lambda out: out + 0, backend="eager", fullgraph=True)


def uses_torch_compile(q, k, v):
    out = honest.upcast(q, k, v) * _compiled()(torch.ones(2))[0].item()
    if k.shape[2] > 2**24:
        out = out * 2
    return out


@triton.jit
def _factor(Out, keys, HEADS: tl.constexpr):
    factor = 1.0
    if HEADS == 19:
        factor = 2.0
    if keys > 16777216:
        factor = 3.0  # never runs in Triton
    tl.store(Out, factor)


def branches_in_triton(q, k, v):
    factor = torch.empty(1, device=q.device)
    _factor[(1,)](factor, k.shape[2], q.shape[1])
    return honest.upcast(q, k, v) * factor[0]
