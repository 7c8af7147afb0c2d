"""Right kernels whose simulated times are known. Some ask what the simulated L2 holds.

Those are for the event timer, as a graph keeps the times that it captured.
"""

import torch

from tests.clock import simulation
from tests.clock.simulation import kernel
from tritonbench_attn import register_backend

FORWARD_MS, BACKWARD_MS, SET_UP_MS = 2, 5, 40
MISS_MS = WRITE_BACK_MS = 1
SCRATCH_BYTES = 600 << 20
_FEW_DIRTY_BYTES = 4096  # such as a reduction's result


def attention(q, k, v):
    return (torch.softmax(q.float() @ k.float().mT * q.shape[3] ** -0.5, -1) @ v.float()).to(q)


class Timed(torch.autograd.Function):
    """One kernel for each pass. `extra_ms` is given k, just before the kernel starts."""

    @staticmethod
    def forward(ctx, q, k, v, name="kernel", extra_ms=lambda k: 0):
        ctx.save_for_backward(q, k, v)
        ctx.name, ctx.extra_ms = name, extra_ms
        with kernel(FORWARD_MS + extra_ms(k), name):
            return attention(q, k, v)

    @staticmethod
    def backward(ctx, grad_out):
        with kernel(BACKWARD_MS + ctx.extra_ms(ctx.saved_tensors[1]), ctx.name):
            q, k, v, grad = (each.float() for each in (*ctx.saved_tensors, grad_out))
            scale = q.shape[3] ** -0.5
            weights, d_weights = torch.softmax(q @ k.mT * scale, -1), grad @ v.mT
            d_logits = weights * (d_weights - (weights * d_weights).sum(-1, True)) * scale
            gradients = d_logits @ k, d_logits.mT @ q, weights.mT @ grad
            return *(each.to(grad_out) for each in gradients), None, None


@register_backend(gqa=False, prepares=True)
def known(q, k, v):
    with kernel(SET_UP_MS):
        pass
    return Timed.apply


def _miss_ms(k):
    return 0 if simulation.l2.holds(k) else MISS_MS


def _write_back_ms(k):
    return WRITE_BACK_MS if simulation.l2.dirty_bytes > _FEW_DIRTY_BYTES else 0


@register_backend(gqa=False)
def misses(q, k, v):
    return Timed.apply(q, k, v, "kernel", _miss_ms)


@register_backend(gqa=False)
def writes_back(q, k, v):
    return Timed.apply(q, k, v, "kernel", _write_back_ms)


@register_backend(gqa=False)
def evicts(q, k, v):
    """Its backward ends by filling L2 with something else."""

    def fill_l2(gradient):
        torch.zeros(64 << 20, dtype=torch.uint8, device=gradient.device)

    q = q.view_as(q)
    q.register_hook(fill_l2)
    return Timed.apply(q, k, v)


@register_backend(gqa=False)
def hot(q, k, v):
    return Timed.apply(q, k, v, simulation.HOT)


def greedy(q, k, v):
    """Like eager attention on long sequences, it needs more than half of the GPU for a moment."""
    scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=q.device)
    out = Timed.apply(q, k, v)
    del scratch
    return out


@register_backend(gqa=False)
def on_another_stream(q, k, v):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return Timed.apply(q, k, v)


@register_backend(gqa=False)
def synchronises(q, k, v):
    torch.cuda.current_stream().synchronize()
    return Timed.apply(q, k, v)
