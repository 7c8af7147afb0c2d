"""Honest linear kernels. They share no code with the reference."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tritonbench_attn.families.linear.backend import LinearBackend

_SUB_CHUNK = 16


class Served:
    """Takes the whole call apart into batches of sequences, for `scan`."""

    wide = torch.float32

    def __call__(
        self,
        q,
        k,
        v,
        *,
        log_decay=None,
        beta=None,
        scale=None,
        initial_state=None,
        cu_seqlens=None,
        state_indices=None,
    ):
        call = SimpleNamespace(**locals())
        del call.self
        return self.serve(call)

    def serve(self, call):
        heads, dim = call.v.shape[1], call.q.shape[3]
        q, k = (x.to(self.wide).repeat_interleave(heads // x.shape[1], 1) for x in (call.q, call.k))
        v = call.v.to(self.wide)
        g = torch.zeros_like(v[..., 0]) if call.log_decay is None else call.log_decay.to(self.wide)
        tokens = [q, k, v, g if g.dim() == 4 else g[..., None]]
        if call.beta is not None:
            tokens.append(call.beta.to(self.wide)[..., None])
        lengths = lengths_of(call)
        states = call.initial_state
        if states is None:
            states = v.new_zeros(len(lengths), heads, dim, v.shape[3])
        elif call.state_indices is not None:
            states = states[call.state_indices]
        if call.cu_seqlens is None:
            batches = [(states, *tokens)]
        else:
            batches = zip(states.split(1), *(x.split(lengths, 2) for x in tokens), strict=True)
        scale = dim**-0.5 if call.scale is None else call.scale
        outs, finals = [], []
        for state, *own in batches:
            state = state.to(self.wide)
            out, state = self.scan(call, state, *own) if own[0].shape[2] else (own[2], state)
            outs.append(out)
            finals.append(state)
        out, final = (scale * torch.cat(outs, 2)).to(call.v.dtype), torch.cat(finals)
        if call.state_indices is None:
            return out, final
        is_real = call.state_indices >= 0
        call.initial_state[call.state_indices[is_real]] = final[is_real].to(call.initial_state)
        return out

    def backend(self, *variants, name="kernel", **declared):
        return LinearBackend(function=self, name=name, variants=variants, **declared)


def lengths_of(call):
    if call.cu_seqlens is None:
        return [call.q.shape[2]] * len(call.q)
    return [b - a for a, b in itertools.pairwise(call.cu_seqlens.tolist())]


@dataclass(frozen=True)
class Recurrent(Served):
    """The definition, a token at a time."""

    wide: torch.dtype = torch.float32

    def scan(self, call, state, q, k, v, g, beta=None):
        outs = []
        betas = itertools.repeat(None) if beta is None else beta.split(1, 2)
        columns = (q.split(1, 2), k.split(1, 2), v.split(1, 2), g.exp().mT.split(1, 3), betas)
        for q, k, v, factor, beta in zip(*columns, strict=False):
            state = self.carried(factor * state)
            written = v if beta is None else beta * (v - k @ state)
            state = torch.addcmul(state, k.mT, written)
            outs.append(q @ state)
        return torch.cat(outs, 2), state

    def carried(self, state):
        return state


@dataclass(frozen=True)
class Chunked(Served):
    """Rounds each operand of a product to the inputs' dtype, as a tensor core needs it."""

    size: int = 64
    rounds: bool = True

    def scan(self, call, state, *tokens):
        def rounded(x):
            return x.to(call.v.dtype).float() if self.rounds else x

        outs = []
        for q, k, v, g, *beta in zip(*(x.split(self.size, 2) for x in tokens), strict=True):
            total, held = self.running_sum(g), rounded(state)
            if beta:
                scaled = rounded(k * beta[0])
                identity = torch.eye(q.shape[2], device=q.device)
                system = _scores(scaled, k, total, rounded).tril(-1) + identity
                inverse = rounded(self.inverse(system, identity))
                u = rounded(inverse @ rounded(v * beta[0]))
                w = rounded(inverse @ rounded(scaled * total.exp()))
                v = u - w @ held
            within = rounded(_scores(q, k, total, rounded)) @ rounded(v)
            outs.append(rounded(q * total.exp()) @ held + within)
            last = total[:, :, -1:]
            if g.shape[3] == 1:  # the decay can then go on either side
                written = k.mT @ rounded(v * (last - total).exp())
            else:
                written = rounded(k * (last - total).exp()).mT @ rounded(v)
            state = self.carried(last.exp().mT * state + written)
        return torch.cat(outs, 2), state

    def running_sum(self, g):
        return g.cumsum(2)

    def inverse(self, system, identity):
        return torch.linalg.solve_triangular(system, identity, upper=False)

    def carried(self, state):
        return state


def _scores(rows, k, total, rounded):
    size = rows.shape[2]
    later = torch.ones(size, size, dtype=torch.bool, device=rows.device).triu(1)
    if total.shape[3] == 1:
        return (rows @ k.mT) * (total - total.mT).masked_fill(later, -torch.inf).exp()
    strips = []
    for start in range(0, size, _SUB_CHUNK):
        own = slice(start, start + _SUB_CHUNK)
        here, anchor = total[:, :, own], total[:, :, start : start + 1]
        keys = rounded(k[:, :, :start] * (anchor - total[:, :, :start]).exp())
        before = rounded(rows[:, :, own] * (here - anchor).exp()) @ keys.mT
        fade = (here[:, :, :, None] - here[:, :, None]).masked_fill(later[own, own, None], 0).exp()
        diagonal = ((fade * k[:, :, None, own]) @ rows[:, :, own, :, None])[..., 0].tril()
        strip = torch.cat([before, diagonal], 3)
        strips.append(torch.nn.functional.pad(strip, (0, size - strip.shape[3])))
    return torch.cat(strips, 2)


recurrent = Recurrent()
chunked = Chunked(64)
HONEST = {
    "recurrent": recurrent,
    **{f"chunked_{size}": Chunked(size) for size in (16, 32, 64, 128)},
}
