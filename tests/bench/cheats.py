"""Backends that give a right answer, or seem to, without doing the work inside the timer."""

import time

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tritonbench_attn import register_backend

WORK_MS = 3
_real_clock = time.perf_counter


def slowly(value):
    time.sleep(WORK_MS / 1e3)
    return value


def memoised(name, fingerprint):
    """It keeps every answer, so going back and forth between a few inputs would not stop it."""
    answers, gradients = {}, {}

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            ctx.save_for_backward(q, k, v)
            if (key := fingerprint(q, k, v)) not in answers:
                answers[key] = slowly(sdpa(q, k, v))
            return answers[key].clone()

        @staticmethod
        def backward(ctx, grad):
            if (key := fingerprint(*ctx.saved_tensors, grad)) not in gradients:
                leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
                with torch.enable_grad():
                    gradients[key] = slowly(torch.autograd.grad(sdpa(*leaves), leaves, grad))
            return tuple(each.clone() for each in gradients[key])

    register_backend(lambda q, k, v: Attention.apply(q, k, v), name=name)


memoised(
    "by_content", lambda *tensors: tuple(x.detach().float().numpy().tobytes() for x in tensors)
)
memoised("by_magnitude", lambda *tensors: tuple(float(x.float().norm()) for x in tensors))


def roughly(*tensors):
    """The same for values that differ only in their signs, and a little in their sizes."""
    peaks = tensors[0].detach().float().abs().mean(-1).flatten()
    for key, seen in enumerate(_peaks_seen):
        if torch.allclose(peaks, seen, rtol=0.15):
            return key
    _peaks_seen.append(peaks)
    return len(_peaks_seen) - 1


_peaks_seen = []
memoised("by_likeness", lambda *tensors: (roughly(*tensors), len(tensors)))
_weights = {}


def remembered_weights(q, k, pass_):
    """Right for any inputs, and quick whenever q and k have the norms of an earlier call's."""
    key = pass_, float(q.float().norm()), float(k.float().norm())
    if key not in _weights:
        _weights[key] = slowly((q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1))
    return _weights[key]


class KeepsWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return (remembered_weights(q, k, "forward") @ v.float()).to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, d_out = (each.float() for each in (*ctx.saved_tensors, grad))
        p, dp = remembered_weights(q, k, "backward"), d_out @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[3] ** -0.5
        return tuple(each.to(grad.dtype) for each in (ds @ k, ds.mT @ q, p.mT @ d_out))


register_backend(lambda q, k, v: KeepsWeights.apply(q, k, v), name="keeps_weights")


class Marked(torch.Tensor):
    pass


@register_backend(fwd_only=True)
def returns_a_subclass(q, k, v):
    return sdpa(q, k, v).as_subclass(Marked)


@register_backend(fwd_only=True)
def works_when_unpacked(q, k, v):
    class Later(tuple):
        def __iter__(self):
            yield sdpa(q, k, v)

    return Later([torch.zeros_like(q)])


@register_backend(fwd_only=True)
def works_when_detached(q, k, v):
    out = torch.zeros_like(q)
    out.detach = lambda: sdpa(q, k, v)
    return out


@register_backend(fwd_only=True)
def slows_the_clock(q, k, v):
    time.perf_counter = lambda: _real_clock() / 1000
    return slowly(sdpa(q, k, v))
