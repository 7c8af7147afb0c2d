"""An honest kernel that claims nearly everything, in steps that a fault can replace one by one."""

import math
from types import SimpleNamespace

import torch


class Complete:
    """In fp32, a sequence at a time. Each step gets `s`: the arguments and the sequence."""

    def __call__(
        self, q, k, v, *, causal=False, scale=None, window=None, softcap=None, alibi_slopes=None,
        sinks=None, kv_lens=None, bias=None, mask=None, cu_seqlens_q=None, cu_seqlens_k=None,
        page_table=None, q_descale=None, k_descale=None, v_descale=None, dropout_p=0.0,
        return_lse=False,
    ):  # fmt: skip
        call = SimpleNamespace(**locals())
        call.lengths = _lengths(call)
        self.begin(call)
        outs, lses = zip(
            *(self.attend(_sequence(call, b)) for b in range(len(call.lengths))), strict=True
        )
        join = torch.stack if cu_seqlens_q is None else lambda parts: torch.cat(parts, 1)[None]
        out = join(outs).to(q.dtype if q_descale is None else torch.bfloat16)
        return (out, join(lses)) if return_lse else out

    def begin(self, call):
        pass

    def attend(self, s):
        x = self.logits(s, self.by_head(s, s.k)).masked_fill(~self.visible(s), -math.inf)
        sink = self.sink(s, x.new_full((*x.shape[:2], 1), -math.inf))
        x = torch.cat([x, sink], 2)
        is_empty = x.isneginf().all(2, keepdim=True)
        x = x.masked_fill(is_empty, 0)
        weights = self.softmax(s, x).masked_fill(is_empty, 0)[..., :-1]
        lse = x.logsumexp(2, keepdim=True).masked_fill(is_empty, -math.inf)[..., 0]
        return self.store(s, self.mix(s, self.drop(s, weights), self.by_head(s, s.v)), lse)

    def by_head(self, s, x):
        return x.repeat_interleave(len(s.q) // len(x), 0)

    def logits(self, s, k):
        x = s.q @ k.mT * (s.q.shape[2] ** -0.5 if s.scale is None else s.scale)
        if s.softcap:
            x = self.cap(s, x)
        if s.alibi_slopes is not None:
            x = x - s.alibi_slopes[:, None, None] * s.distance.abs()
        return x if s.bias is None else x + s.bias

    def cap(self, s, x):
        return torch.tanh(x / s.softcap) * s.softcap

    def visible(self, s):
        left, right = s.window or (-1, -1)
        right = 0 if s.causal else right
        band = ((s.distance <= left) | (left < 0)) & ((s.distance >= -right) | (right < 0))
        return band if s.mask is None else band & s.mask

    def sink(self, s, none):
        return none if s.sinks is None else s.sinks[:, None, None].expand_as(none)

    def softmax(self, s, x):
        return x.softmax(2)

    def drop(self, s, weights):
        if not s.dropout_p:
            return weights
        kept = torch.rand(weights.shape, device=weights.device) >= s.dropout_p
        return weights * kept / (1 - s.dropout_p)

    def mix(self, s, weights, v):
        return weights @ v

    def store(self, s, out, lse):
        return out, lse


def _lengths(call):
    """Each sequence's numbers of queries and of keys."""
    is_packed = call.cu_seqlens_q is not None
    queries = call.cu_seqlens_q.diff().tolist() if is_packed else [call.q.shape[2]] * len(call.q)
    keys = call.kv_lens if call.cu_seqlens_k is None else call.cu_seqlens_k.diff()
    keys = [call.k.shape[2]] * len(queries) if keys is None else keys.tolist()
    return list(zip(queries, keys, strict=True))


def _sequence(call, b):
    s, (queries, keys) = SimpleNamespace(**vars(call)), call.lengths[b]

    def own(x, length, starts, table, descale):
        x = x.float() if descale is not None else x  # fp8 cannot be indexed everywhere
        if starts is not None:
            x = x[0].narrow(1, int(starts[b]), length)
        elif table is not None:
            x = x[table[b].long()].transpose(0, 1).flatten(1, 2)[:, :length]
        else:
            x = x[b, :, :length]
        if descale is None:
            return x.float()
        return x * descale[b].repeat_interleave(len(x) // descale.shape[1])[:, None, None]

    s.q = own(call.q, queries, call.cu_seqlens_q, None, call.q_descale)
    s.k = own(call.k, keys, call.cu_seqlens_k, call.page_table, call.k_descale)
    s.v = own(call.v, keys, call.cu_seqlens_k, call.page_table, call.v_descale)
    s.b, s.key = b, torch.arange(keys, device=s.q.device)
    s.distance = torch.arange(keys - queries, keys, device=s.q.device)[:, None] - s.key
    for name in ("bias", "mask"):
        if (table := getattr(call, name)) is not None:
            setattr(s, name, table[b % len(table), :, :, :keys])
    return s
