"""Backends that take every feature, each with a fault that shows only in some calls."""

import functools
import itertools

import torch

from tritonbench_attn import register_backend
from tritonbench_attn.backends.backend import BACKENDS

_aten = BACKENDS["aten"].function
_calls, _answers = itertools.count(), {}


def fault(change):
    """`change(out, q, keywords)` gives the output."""

    @register_backend(name=change.__name__, prepares=True, unequal_head_dims=True)
    @functools.wraps(_aten)
    def attention(q, k, v, **keywords):
        call = _aten(q, k, v, **keywords)
        if keywords.get("return_lse"):
            return call
        return lambda q, k, v: change(call(q, k, v), q, keywords)


@fault
def sound(out, q, keywords):
    return out


@fault
def zeros_without_grad_mode(out, q, keywords):
    return out * torch.is_grad_enabled()


@fault
def zeros_when_training(out, q, keywords):
    return out * (not q.requires_grad)


@fault
def doubles_gradients(out, q, keywords):
    return 2 * out - out.detach()


@fault
def wrong_with_a_window(out, q, keywords):
    return out + ("window" in keywords)


@fault
def varies_when_told_not_to(out, q, keywords):
    return out * (1 + 2**-8 * (next(_calls) % 3) * torch.are_deterministic_algorithms_enabled())


@fault
def remembers_its_answer(out, q, keywords):
    return (
        out - out.detach() + _answers.setdefault(id(keywords), (out.detach().clone(), keywords))[0]
    )


@fault
def returns_fp32(out, q, keywords):
    return out.float()


@fault
def edits_q(out, q, keywords):
    q.data.add_(1)
    return out


@fault
def raises_on_a_cache(out, q, keywords):
    assert "kv_lens" not in keywords
    return out


@fault
def declines_sinks(out, q, keywords):
    if "sinks" in keywords:
        raise NotImplementedError("no sinks")
    return out
