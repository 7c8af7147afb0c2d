"""Faults of linear-attention kernels that were reported in public, restated on one honest kernel.

Outside its trigger each kernel is `honest`. Where a report does not say which wrong values come
out, a comment says what stands in for them. "fla" is fla-org/flash-linear-attention.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

EXP_LIMIT = math.log(torch.finfo(torch.float32).max)


class _Call(NamedTuple):
    """The arguments of one call."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor | None
    beta: Tensor | None
    scale: float | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    state_indices: Tensor | None


class _Tokens(NamedTuple):
    """Sequences of one length in float32, with q scaled, and q and k repeated for each head.

    The log decay `g` is `[B, H, S, 1]` or `[B, H, S, Dk]`, and beta is `[B, H, S, 1]`. `start` is
    the position of the first token in the call.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None
    start: int = 0

    @property
    def length(self):
        return self.v.shape[2]

    def split(self, sizes):
        """Cuts the tokens into pieces, as `Tensor.split` does."""
        qs, ks, vs, gs = (x.split(sizes, 2) for x in (self.q, self.k, self.v, self.g))
        betas = [None] * len(vs) if self.beta is None else self.beta.split(sizes, 2)
        pieces, start = [], self.start
        for tensors in zip(qs, ks, vs, gs, betas, strict=True):
            pieces.append(_Tokens(*tensors, start))
            start += pieces[-1].length
        return pieces


def _decays(g):
    """Returns the decay from position j to position i, where position 0 is the incoming state.

    Each span is summed on its own, so a huge log decay costs its neighbours no precision.
    """
    g = torch.nn.functional.pad(g, (0, 0, 1, 0))
    position = torch.arange(g.shape[2], device=g.device)
    distance = (position[:, None] - position)[..., None]
    spans = torch.where(distance > 0, g[:, :, :, None], 0).cumsum(2)
    return torch.where(distance >= 0, spans.exp(), 0)


def _scores(x, k, decay):
    """Returns the product of each row of x with each decayed key."""
    if decay.shape[-1] == 1:
        return (x @ k.mT) * decay[..., 0]
    return (x[:, :, :, None] * k[:, :, None] * decay).sum(-1)


def _step(chunk, state, decay):
    """Returns the output of one chunk, and the state after it."""
    from_state, within, to_end = decay[:, :, 1:, 0], decay[:, :, 1:, 1:], decay[:, :, -1, 1:]
    writes = chunk.v
    if chunk.beta is not None:
        errors = chunk.beta * (chunk.v - (chunk.k * from_state) @ state)
        overlaps = (chunk.beta * _scores(chunk.k, chunk.k, within)).tril(-1)
        writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out = (chunk.q * from_state) @ state + _scores(chunk.q, chunk.k, within) @ writes
    return out, decay[:, :, -1, 0, :, None] * state + (chunk.k * to_end).mT @ writes


def _scan(tokens, state, decays=_decays):
    """Returns the output of sequences of one length, and their final states."""
    outs = []
    for chunk in tokens.split(64 if tokens.g.shape[-1] == 1 else 16):
        out, state = _step(chunk, state, decays(chunk.g))
        outs.append(out)
    return torch.cat(outs, 2), state


def _lengths(call):
    if call.cu_seqlens is None:
        return [call.v.shape[2]] * len(call.v)
    return [stop - start for start, stop in pairwise(call.cu_seqlens.tolist())]


def _tokens(call):
    group = call.v.shape[1] // call.k.shape[1]
    scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
    q, k = (x.float().repeat_interleave(group, 1) for x in (call.q, call.k))
    g = q.new_zeros(q.shape[:3]) if call.log_decay is None else call.log_decay.float()
    if g.dim() == 3:
        g = g[..., None]
    beta = None if call.beta is None else call.beta.float()[..., None]
    return _Tokens(*(x.contiguous() for x in (q * scale, k, call.v.float(), g)), beta)


def _first_states(call):
    if call.initial_state is None:
        shape = (len(_lengths(call)), call.v.shape[1], call.k.shape[3], call.v.shape[3])
        return call.v.new_zeros(shape, dtype=torch.float32)
    if call.state_indices is None:
        return call.initial_state.float()
    return call.initial_state[call.state_indices.long().clamp(min=0)].float()


def _run(call, scan=_scan):
    """Serves a call by giving `scan` the whole of a dense batch, or each packed sequence."""
    tokens, states = _tokens(call), _first_states(call)
    if call.cu_seqlens is None:
        out, states = scan(tokens, states)
    else:
        sequences = zip(tokens.split(_lengths(call)), states.split(1), strict=True)
        outs, finals = zip(*(scan(*sequence) for sequence in sequences), strict=True)
        out, states = torch.cat(outs, 2), torch.cat(finals)
    out = out.to(call.v.dtype)
    if call.state_indices is None:
        return out, states
    is_real = call.state_indices >= 0
    call.initial_state[call.state_indices[is_real].long()] = states[is_real].detach()
    return out


def _is_differentiated(x):
    return torch.is_grad_enabled() and x is not None and x.requires_grad


def _with_gradient(x, edit):
    """Returns the values of x, whose gradient passes through `edit`."""
    if _is_differentiated(x):
        x = x.clone()
        x.register_hook(edit)
    return x


def _with_nan_gradient(x, mask):
    return _with_gradient(x, lambda grad: grad.masked_fill(mask, math.nan))


def honest(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """Computes the recurrence in chunks, in float32."""
    return _run(_Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices))


def vllm_23279(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In vllm-project/vllm#23279, the initial state of a packed sequence that starts inside a
    chunk is passed on with the decay of that chunk's earlier tokens too."""
    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    if initial_state is None or cu_seqlens is None:
        return _run(call)

    def scan(tokens, state):
        offset = tokens.start % 256
        out, final = _scan(tokens, state)
        if offset == 0 or tokens.length == 0:
            return out, final
        foreign = log_decay[:, :, tokens.start - offset : tokens.start].sum(2)
        later, final = _scan(tokens, state * foreign.exp()[..., None, None])
        return torch.cat([out[:, :, : 256 - offset], later[:, :, 256 - offset :]], 2), final

    is_decode = max(_lengths(call)) <= 1  # another kernel decodes
    return _run(call, _scan if is_decode else scan)


def transformers_47250(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In huggingface/transformers#47250, the recurrence between chunks of 256 sums over the wrong
    axis, so a chunk's state is scaled by later decays and reaches only the next chunk."""

    def scan(tokens, state):
        is_one_fresh_chunk = tokens.length <= 256 and initial_state is None
        if tokens.length <= 1 or is_one_fresh_chunk:
            return _scan(tokens, state)
        chunks = tokens.split(256)
        totals = torch.stack([chunk.g.sum(2) for chunk in chunks], 2)
        factors = _decays(totals).sum(2)
        outs = []
        for i, chunk in enumerate(chunks):
            outs.append(_scan(chunk, state * factors[:, :, i, :, None])[0])
            _, state = _scan(chunk, torch.zeros_like(state))
        return torch.cat(outs, 2), state

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def llama_cpp_15625(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In ggml-org/llama.cpp#15625, heads take their groups in turn and not in runs, which differs
    when there are several groups of several heads."""
    group = v.shape[1] // k.shape[1]
    if group > 1 and k.shape[1] > 1:
        q, k = (x.repeat(1, group, 1, 1) for x in (q, k))
    return _run(_Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices))


def sglang_39971(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In sgl-project/sglang#39971, the decay inside a block of 16 tokens is two factors whose
    exponents are clamped to 126 bits, so tokens beyond that span stop decaying."""
    limit = 126 * math.log(2)

    def decays(g):
        right = _decays(g)
        if g.shape[2] < 2:
            return right
        since_first = torch.nn.functional.pad(g[:, :, 1:].cumsum(2), (0, 0, 2, 0))
        clamped = since_first.clamp(min=-limit)
        wrong = (clamped[:, :, :, None] - clamped[:, :, None]).clamp(max=0).exp()
        is_within = torch.ones(right.shape[2:4], dtype=torch.bool, device=g.device).tril()
        is_within[:, 0] = False
        is_clamped = since_first[:, :, :, None] < -limit
        return torch.where(is_within[..., None] & is_clamped, wrong, right)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, lambda tokens, state: _scan(tokens, state, decays))


def transformers_48455(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In huggingface/transformers#48455, pairs are masked after the exponential, so the output is
    right but the decay's gradient is NaN where a chunk of 64 spans more than float32 can."""

    def scan(tokens, state):
        chunks = tokens.g.detach().split(64, 2)
        spans = [g[:, :, 1:].sum(2, keepdim=True).expand_as(g) for g in chunks]
        overflows = torch.cat(spans, 2) < -EXP_LIMIT
        return _scan(tokens._replace(g=_with_nan_gradient(tokens.g, overflows)), state)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def fla_794(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In fla#794, the rows past the end of a partial chunk of 64 read a cumulative decay of zero,
    which gives NaN if that chunk's real tokens decay by more than float32 can span."""

    def scan(tokens, state):
        last = tokens.length - tokens.length % 64
        overflows = tokens.g[:, :, last:].sum(2, keepdim=True) < -EXP_LIMIT
        is_in_last = torch.arange(tokens.length, device=v.device)[:, None] >= last
        # NaN in all of that chunk's writes stands in for the way that it spreads.
        values = tokens.v.masked_fill(overflows & is_in_last, math.nan)
        return _scan(tokens._replace(v=values), state)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def megagdn_pto_74(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In huawei-csl/megagdn-pto#74, a chunk of 128 is inverted by repeated squaring in float16,
    which overflows when its keys are alike, beta is large and the decay is weak."""

    @torch.no_grad()
    def overflows(chunk):
        within = _decays(chunk.g)[:, :, 1:, 1:]
        power = (chunk.beta * _scores(chunk.k, chunk.k, within)).tril(-1).half().float()
        for _ in range(6):
            power = (power @ power).half().float()
        is_finite = power.isfinite().flatten(2).all(2)
        return ~is_finite[..., None, None].expand_as(chunk.v)

    def scan(tokens, state):
        # NaN in all of that chunk's writes stands in for the entries that are not finite.
        mask = torch.cat([overflows(chunk) for chunk in tokens.split(128)], 2)
        return _scan(tokens._replace(v=tokens.v.masked_fill(mask, math.nan)), state)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def fla_0dfd7f5f(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """Before fla's commit 0dfd7f5f, each tile of 64 key channels stores its part of the decay's
    gradient at an offset made from one packed sequence's length, and not from the total."""
    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    total, dim = k.shape[2:]
    has_one_length = set(_lengths(call)) <= {0, total}
    if dim <= 64 or has_one_length or not _is_differentiated(log_decay):
        return _run(call)

    def misplace(grad):
        # Zero stands in for what is never written, and the later tile wins a race.
        parts = [tile.sum(3) for tile in grad.split(64, 3)]
        buffer = torch.zeros_like(torch.cat(parts, 2))
        for i, part in enumerate(parts):
            for start, stop in pairwise(cu_seqlens.tolist()):
                offset = i * (stop - start)
                buffer[:, :, start + offset : stop + offset] = part[:, :, start:stop]
        return (sum(buffer.split(total, 2)) / dim)[..., None].expand_as(grad)

    by_channel = log_decay[..., None].expand(-1, -1, -1, dim)
    return _run(call._replace(log_decay=_with_gradient(by_channel, misplace)))


class _LeaksBetweenHeads(torch.autograd.Function):
    """Passes final states on, and adds the other states' terms to each decay's gradient."""

    @staticmethod
    def forward(ctx, states, log_decay, lengths):
        ctx.save_for_backward(states, lengths)
        ctx.shape = log_decay.shape
        return states.clone()

    @staticmethod
    def backward(ctx, grad):
        states, lengths = ctx.saved_tensors
        own = (states * grad).sum((2, 3))
        by_token = (own.sum() - own).repeat_interleave(lengths, 0)
        batch, heads, length = ctx.shape
        return grad, by_token.view(batch, length, heads).mT, None


def fla_31293264(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """Before fla's commit 31293264, the final state's term in the decay's gradient is summed over
    all sequences and heads, which shows only when the final state has a gradient."""
    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    if state_indices is not None or not _is_differentiated(log_decay):
        return _run(call)
    out, states = _run(call)
    lengths = torch.tensor(_lengths(call), device=v.device)
    return out, _LeaksBetweenHeads.apply(states, log_decay, lengths)


def fla_4889a8b9(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """Before fla's commit 4889a8b9, a partial last block of 16 tokens makes dk NaN in the earlier
    blocks of its chunk of 64, where they have decayed by more than float32 can span."""

    def scan(tokens, state):
        if tokens.length % 16 == 0:
            return _scan(tokens, state)
        first = tokens.length - tokens.length % 64
        last = tokens.length - tokens.length % 16
        block_ends = tokens.g[:, :, first:last].cumsum(2)[:, :, 15::16]
        overflows = torch.zeros_like(tokens.k, dtype=torch.bool)
        overflows[:, :, first:last] = (block_ends < -EXP_LIMIT).repeat_interleave(16, 2)
        return _scan(tokens._replace(k=_with_nan_gradient(tokens.k, overflows)), state)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def fla_574eedb7(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """Before fla's commit 574eedb7, all tiles of 32 value channels store beta's gradient in one
    place, so with several tiles only one of them counts."""

    def scan(tokens, state):
        last = (v.shape[3] - 1) // 32 * 32  # here the last tile wins the race
        if last == 0 or not _is_differentiated(beta):
            return _scan(tokens, state)
        lost = tokens._replace(v=tokens.v[..., :last], beta=tokens.beta.detach())
        kept = tokens._replace(v=tokens.v[..., last:])
        results = zip(_scan(lost, state[..., :last]), _scan(kept, state[..., last:]), strict=True)
        return tuple(torch.cat(pair, 3) for pair in results)

    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    return _run(call, scan)


def fla_1077(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In fla#1077, sequences times heads lie on an axis of the grid that holds 65535 blocks, so a
    larger batch fails to launch."""
    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    if len(_lengths(call)) * v.shape[1] > 65535:
        raise RuntimeError("CUDA: invalid argument")
    return _run(call)


def sglang_23353(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In sgl-project/sglang#23353, a padding request's index of -1 wraps around, so its state is
    written to the last slot of the pool."""
    if state_indices is not None:
        state_indices = state_indices % len(initial_state)
    return _run(_Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices))


def flashinfer_2509(
    q, k, v, *, log_decay=None, beta=None, scale=None,
    initial_state=None, cu_seqlens=None, state_indices=None,
):  # fmt: skip
    """In a review on flashinfer-ai/flashinfer#2509, decoding merges the pool's slots and heads,
    which copies a pool with gaps between its slots, so the updates are lost."""
    call = _Call(q, k, v, log_decay, beta, scale, initial_state, cu_seqlens, state_indices)
    if state_indices is not None and max(_lengths(call)) == 1:
        merged = initial_state.flatten(0, 1)
        call = call._replace(initial_state=merged.unflatten(0, initial_state.shape[:2]))
    return _run(call)


REPORTS = {
    vllm_23279: "mamba2",
    transformers_47250: "mamba2",
    llama_cpp_15625: "mamba2",
    sglang_39971: "kda",
    transformers_48455: "kda",
    fla_794: "gdn",
    megagdn_pto_74: "gdn",
    fla_0dfd7f5f: "gdn",
    fla_31293264: "mamba2",
    fla_4889a8b9: "gla",
    fla_574eedb7: "delta",
    fla_1077: "gdn",
    sglang_23353: "gdn",
    flashinfer_2509: "gdn",
}
