"""For --plugin: the real Python of FlashInfer's GDN, over stand-ins for its sm_90 kernels."""

import itertools
import os
import site
import tempfile

import torch
from folders import folder_of, use
from torch.nn import functional

from tritonbench_attn_operators.backends.linear import flashinfer

site.addsitedir(str(folder_of("flash_v4")))  # for the CuTe DSL, which its Python imports
use("flashinfer")
workspace = tempfile.TemporaryDirectory()
os.environ["FLASHINFER_WORKSPACE_BASE"] = workspace.name
flashinfer.PREFILL.is_machine_code = flashinfer.DECODE.is_machine_code = False


def _step(state, q, k, v, factor, beta):
    """Updates one sequence's state of [H, V, K] for one token, and returns what q reads."""
    q, k = (x.float().repeat_interleave(len(v) // len(x), 0)[:, None] for x in (q, k))
    state *= factor[:, None, None]
    state += beta[:, None, None] * (v[..., None] - state @ k.mT) * k
    return (state @ q.mT)[..., 0]


def _prefill(out, last, q, k, v, first, factor, beta, starts, scale, *_, **slots):
    assert all(x is None or x.is_contiguous() for x in (out, last, q, k, v, first, factor, beta))
    assert factor.dtype == beta.dtype == torch.float32
    for sequence, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        slot = sequence if slots.get("state_indices") is None else slots["state_indices"][sequence]
        assert slot >= 0 or slots["output_state_indices"][sequence] == -1
        state = torch.zeros_like(last[0]) if first is None or slot < 0 else first[slot].clone()
        for t in range(start, stop):
            out[t] = scale * _step(state, q[t], k[t], v[t], factor[t], beta[t])
        if slot >= 0 and stop > start:
            last[slot] = state


def _split_prefill(out, last, q, k, v, *rest, initial_state, max_seqlen, **options):
    assert max_seqlen == rest[2].diff().max()
    _prefill(out, last, q, k, v, initial_state, *rest, **options)


def _decode(pool, a_log, a, dt_bias, q, k, v, b, out, *rest, initial_state_indices, **_):
    scale, normalises = rest[-2:]
    assert not normalises
    assert pool.is_contiguous() and a.itemsize == b.itemsize == 2
    factor = (-a_log.exp() * functional.softplus(a.float() + dt_bias)).exp()
    for request, slot in enumerate(initial_state_indices.tolist()):
        if slot >= 0:
            token = (x[request, 0] for x in (q, k, v, factor, b.float().sigmoid()))
            out[request, 0] = scale * _step(pool[slot], *token)


flashinfer.PREFILL.load().chunk_gated_delta_rule_sm90 = _prefill
flashinfer.PREFILL.load().cp_delta_rule_dsl_sm90 = _split_prefill
flashinfer.DECODE.load().run_pretranspose_decode = _decode
