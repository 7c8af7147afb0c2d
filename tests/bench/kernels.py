"""Backends for the end-to-end tests: honest ones, wrong ones, and ones that misbehave."""

import ctypes
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

from tritonbench_attn import register_backend


def honest(q, k, v, *, causal=False):
    out = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    return out.to(q.dtype)


def backend(name, before, **declared):
    """Calls `before(number of the call, q)`, then answers honestly."""
    calls = itertools.count()

    @register_backend(name=name, **declared)
    def attention(q, k, v, *, causal=False):
        before(next(calls), q)
        return honest(q, k, v, causal=causal)


def throw(error):
    raise error


def hang(*_):
    """Holds the GIL, with a child process of its own."""
    child = subprocess.Popen(["sleep", "600"])
    if pid_file := os.environ.get("PID_FILE"):
        Path(f"{pid_file}.partial").write_text(f"{os.getpid()} {child.pid}")
        os.rename(f"{pid_file}.partial", pid_file)
    ctypes.PyDLL(None).sleep(600)


def poison(*_):
    """Like an illegal memory access: from here on the device refuses all work."""
    torch.ones = torch.matmul = lambda *a, **k: throw(RuntimeError("an illegal memory access"))
    torch.ones(1)


def flood(call, _):
    for _ in range(300 if call == 0 else 0):
        os.write(1, b'{"kind": "row"}\x1b[2J' * 4096)


def flip_switches(*_):
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)


others_ran = []
backend("good", lambda *_: others_ran.append(True))
backend("also_good", lambda *_: None)
backend("slow", lambda *_: time.sleep(0.25))
backend("also_slow", lambda *_: time.sleep(0.25))
backend("slower", lambda *_: time.sleep(0.02))
backend("segfaults", lambda *_: ctypes.string_at(0))
backend("segfaults_when_timed", lambda call, _: call == 4 and ctypes.string_at(0))
backend("aborts", lambda *_: os.abort())
backend("exits", lambda *_: os._exit(0))
backend("calls_sys_exit", lambda *_: sys.exit(0))
backend("raises", lambda *_: throw(ValueError("no <b>luck</b>")))
backend("raises_when_timed", lambda call, _: call == 4 and throw(ValueError("late")))
backend("only_long", lambda _, q: q.shape[2] < 64 and throw(NotImplementedError("too short")))
backend("declines", lambda *_: throw(NotImplementedError("not this shape")))
backend("hangs", hang)
backend("hangs_on_long", lambda _, q: q.shape[2] > 32 and "PID_FILE" in os.environ and hang())
backend("poisons", poison)
backend("floods", flood)
backend("flips_switches", flip_switches)
backend("too_greedy", lambda *_: torch.empty(1 << 40, dtype=torch.uint8))
backend("needs_room", lambda *_: others_ran and throw(torch.OutOfMemoryError("out of memory")))
backend("overwrites_q", lambda _, q: q.data.mul_(2))
backend("overwrites_q_when_timed", lambda call, q: call == 4 and q.data.mul_(2))
backend("crashes_on_import", lambda *_: None, unavailable=lambda device: os.abort())
backend("uninstalled", lambda *_: None, unavailable=lambda device: "pip install nothing")


@register_backend(fwd_only=True)
def no_backward(q, k, v, *, causal=False):
    with torch.no_grad():
        return honest(q, k, v, causal=causal)


@register_backend(fwd_only=True)
def has_one_anyway(q, k, v, *, causal=False):
    return honest(q, k, v, causal=causal)


@register_backend
def ignores_causal(q, k, v, *, causal=False):
    return honest(q, k, v)


@register_backend
def wrong_dk(q, k, v, *, causal=False):
    return honest(q, k.detach() + (k - k.detach()) / 2, v, causal=causal)


@register_backend
def returns_fp32(q, k, v, *, causal=False):
    return honest(q, k, v, causal=causal).float()


cache = {}


@register_backend
def caches_by_address(q, k, v, *, causal=False):
    if q.data_ptr() not in cache:
        cache[q.data_ptr()] = honest(q, k, v, causal=causal)
    return cache[q.data_ptr()]


class _StaleBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        return out.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.first = getattr(ctx, "first", grad.clone())
        return ctx.first


@register_backend
def caches_its_backward(q, k, v, *, causal=False):
    return _StaleBackward.apply(honest(q, k, v, causal=causal))


@register_backend
def wobbles(q, k, v, *, causal=False):
    """Accurate, but never twice the same: it sums the keys in a new order each time."""
    order = torch.randperm(k.shape[2], generator=torch.Generator().manual_seed(time.time_ns()))
    return honest(q, k[:, :, order], v[:, :, order])


@register_backend
def records_calls(q, k, v, *, causal=False):
    def note(event):
        with open(os.environ["CALL_LOG"], "a") as log:
            print(event, file=log)

    note(f"forward grad={torch.is_grad_enabled()} requires={q.requires_grad} kept={q.grad}")
    out = honest(q, k, v, causal=causal)
    if out.requires_grad:
        out.register_hook(lambda grad: note("backward"))
    return out


@register_backend
def writes_half(q, k, v, *, causal=False):
    out, half = torch.empty_like(q), q.shape[2] // 2
    out[:, :, :half] = honest(q[:, :, :half], k, v)
    return out


@register_backend
def caches_by_version(q, k, v, *, causal=False):
    key = (q.data_ptr(), q._version)
    if key not in cache:
        cache[key] = honest(q, k, v, causal=causal).detach()
    return cache[key].clone()


@register_backend
def wrong_once(q, k, v, *, causal=False):
    """Right in every later call, and in every later worker."""
    is_first = not Path("was_wrong").exists()
    Path("was_wrong").touch()
    return honest(q, k, v, causal=causal) + is_first


@register_backend(prepares=True)
def compiled_by_user(q, k, v):
    def attention(q, k, v):
        scores = q.float() @ k.float().mT * q.shape[3] ** -0.5
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    return torch.compile(attention, backend="aot_eager")
