"""Linear attention in plain PyTorch and fp32, a chunk at a time: the default baseline."""

import torch
from torch import Tensor

from tritonbench_attn import register_backend

from ..batches import lengths_from
from .calls import Call, sequence_count

# With a decay for each channel, a chunk takes memory for each pair of tokens and each channel.
_CHUNK, _CHUNK_BY_CHANNEL = 64, 16


@register_backend(
    variants=["gdn", "kda", "gla", "mamba2", "delta"],
    dtypes=["bf16", "fp16", "fp32"],
    prepares=True,
)
def linear_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> Call:
    """Eager PyTorch in fp32, a chunk at a time."""
    factor = q.shape[3] ** -0.5 if scale is None else scale
    group = v.shape[1] // q.shape[1]
    count = sequence_count(q, cu_seqlens)
    lengths = None if cu_seqlens is None else lengths_from(cu_seqlens)
    requests = None if state_indices is None else (state_indices >= 0).nonzero()[:, 0]

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        state = initial_state
        if state is None:
            state = v.new_zeros(count, v.shape[1], q.shape[3], v.shape[3], dtype=torch.float32)
        elif state_indices is not None:
            state = state[state_indices]
        decay = torch.zeros_like(v[..., 0], dtype=torch.float32) if log_decay is None else log_decay
        tokens = [each.float().repeat_interleave(group, 1) for each in (q, k)]
        tokens += [v.float(), decay[..., None] if decay.dim() == 3 else decay]
        if beta is not None:
            tokens.append(beta[..., None])
        out, state = _packed(state, tokens, lengths) if lengths else _scan(state, tokens)
        if initial_state is not None and state_indices is not None:
            initial_state[state_indices[requests]] = state[requests]
        return (factor * out).to(v.dtype), state

    return call


def _packed(states: Tensor, tokens: list[Tensor], lengths: list[int]) -> tuple[Tensor, Tensor]:
    sequences = zip(states.split(1), *(each.split(lengths, 2) for each in tokens), strict=True)
    outs, finals = zip(*(_scan(state, own) for state, *own in sequences), strict=True)
    return torch.cat(outs, 2), torch.cat(finals)


def _scan(state: Tensor, tokens: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Takes q, k, v, log_decay and perhaps beta, each as [B, H, S, width]."""
    if tokens[0].shape[2] == 0:
        return tokens[2], state
    size = _CHUNK if tokens[3].shape[3] == 1 else _CHUNK_BY_CHANNEL
    outs = []
    for chunk in zip(*(each.split(size, 2) for each in tokens), strict=True):
        out, state = _chunk(state, *chunk)
        outs.append(out)
    return torch.cat(outs, 2), state


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = log_decay.cumsum(2)
    by_channel = total.mT
    between = (by_channel[..., :, None] - by_channel[..., None, :]).tril().exp().tril()

    def with_keys(rows: Tensor) -> Tensor:
        if log_decay.shape[3] == 1:
            return (rows @ k.mT) * between[:, :, 0]
        return (rows.mT[..., :, None] * k.mT[..., None, :] * between).sum(2)

    since = total.exp()
    if beta is not None:
        errors = beta * (v - (k * since) @ state)
        lower = beta * with_keys(k)
        v = torch.linalg.solve_triangular(lower, errors, upper=False, unitriangular=True)
    out = (q * since) @ state + with_keys(q) @ v
    until = (total[:, :, -1:] - total).exp()
    return out, state * since[:, :, -1, :, None] + (k * until).mT @ v
