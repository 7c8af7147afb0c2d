"""A kernel for serving, written from the manual alone, and copies with one fault each."""

import math

import torch

from tritonbench_attn.families.softmax.backend import make_backend


class Served:
    """A sequence at a time. In float64, so that the order of its sums does not reach its output."""

    precision = torch.float64

    def __call__(
        self, q, k, v, *, causal=False, window=None, chunk_size=None, sinks=None, kv_lens=None,
        cu_seqlens_q=None, cu_seqlens_k=None, page_table=None, k_descale=None, v_descale=None,
        key_indices=None, tree_mask=None,
    ):  # fmt: skip
        self.causal, self.window, self.chunk_size, self.sinks = causal, window, chunk_size, sinks
        self.dtype, outs = q.dtype, []
        self.batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        v = self.values(k, v)
        for b in range(self.batch):
            self.b = b
            own_q = _own(q, b, cu_seqlens_q).to(self.precision)
            own_k, own_v = (_own(x, b, cu_seqlens_k, page_table, kv_lens) for x in (k, v))
            if k_descale is not None:
                own_k, own_v = self.dequantised(own_k.float(), own_v.float(), k_descale, v_descale)
            keep = self.band(own_q.shape[1], own_k.shape[1], q.device)
            if key_indices is not None:
                keep = self.top_k(keep, _own(key_indices[:, None], b, cu_seqlens_q)[0].long())
            if tree_mask is not None:
                keep = self.tree(keep, tree_mask)
            outs.append(self.attend(own_q, own_k, own_v, keep).to(q.dtype))
        return torch.stack(outs) if cu_seqlens_q is None else torch.cat(outs, 1)[None]

    def values(self, k, v):
        return v

    def dequantised(self, k, v, k_descale, v_descale):
        return k * k_descale[self.b, :, None, None], v * v_descale[self.b, :, None, None]

    def band(self, queries, keys, device):
        p, j = (
            torch.arange(keys - queries, keys, device=device)[:, None],
            torch.arange(keys, device=device),
        )
        left, right = self.window or (-1, -1)
        right = 0 if self.causal else right
        keep = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
        return keep & self.same_chunk(p, j) if self.chunk_size else keep

    def same_chunk(self, p, j):
        return j // self.chunk_size == p // self.chunk_size

    def top_k(self, keep, indices):
        listed = keep.new_zeros(len(keep), keep.shape[1] + 1).scatter(1, indices + 1, True)
        return keep & listed[:, 1:]

    def tree(self, keep, tree_mask):
        cache = keep.new_ones(len(keep), keep.shape[1] - len(keep))
        return keep & torch.cat([cache, tree_mask[self.b]], 1)

    def attend(self, q, k, v, keep):
        k, v = (x.to(self.precision).repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        x = (q @ k.mT / math.sqrt(q.shape[2])).masked_fill(~keep, -math.inf)
        sink = (
            x.new_full((len(x), 1, 1), -1e30) if self.sinks is None else self.sinks[:, None, None]
        )
        return self.mix(torch.cat([x, sink.expand(-1, x.shape[1], 1)], 2).softmax(2)[..., :-1], v)

    def mix(self, weights, v):
        return weights @ v


def _own(x, b, starts, table=None, lens=None):
    """Sequence b's [H, length, D]."""
    if starts is not None:
        return x[0, :, starts[b] : starts[b + 1]]
    x = x[b] if table is None else x[table[b].long()].transpose(0, 1).flatten(1, 2)
    return x if lens is None else x[:, : lens[b]]


def backend(kernel, **declared):
    declared = {"kv_dtypes": ["fp8", "int8"], "unequal_head_dims": True} | declared
    return make_backend(kernel(), name=kernel.__name__, **declared)


class RoundsItsCache(Served):
    """Right too: as vLLM does, it scales K and V and rounds them to q's dtype."""

    precision = torch.float32

    def dequantised(self, *arguments):
        return (x.to(self.dtype) for x in super().dequantised(*arguments))


class Latent(Served):
    """Right too, where v is from k: it never reads v."""

    precision = torch.float32

    def values(self, k, v):
        if v.data_ptr() != k.data_ptr():
            raise NotImplementedError("v must be a view of k")
        return k[..., : v.shape[3]]


class FirstSequencesScale(Served):
    def dequantised(self, k, v, k_descale, v_descale):
        return super().dequantised(k, v, k_descale[:1].expand_as(k_descale), v_descale)


class SwappedScales(Served):
    def dequantised(self, k, v, k_descale, v_descale):
        return super().dequantised(k, v, v_descale, k_descale)


class LastColumnsOfK(Served):
    def values(self, k, v):
        return k[..., -v.shape[3] :] if v.data_ptr() == k.data_ptr() else v


class TakesVAsDense(Served):
    def values(self, k, v):
        is_latent = v.data_ptr() == k.data_ptr()
        return k.flatten()[: v.numel()].view(v.shape) if is_latent else v


class StopsAtTheFirstGap(Served):
    def top_k(self, keep, indices):
        return super().top_k(keep, indices.masked_fill((indices < 0).cumsum(1) > 0, -1))


class FirstKKeys(Served):
    def top_k(self, keep, indices):
        return keep & (keep.cumsum(1) <= indices.shape[1])


class IndicesOverrideTheMask(Served):
    """No indexer lists a hidden key, so only the gate finds this one."""

    def top_k(self, keep, indices):
        return super().top_k(torch.ones_like(keep), indices)


class FirstSequencesTree(Served):
    def tree(self, keep, tree_mask):
        return super().tree(keep, tree_mask[:1].expand_as(tree_mask))


class TreeOnTheFirstKeys(Served):
    def tree(self, keep, tree_mask):
        return keep & super().tree(torch.ones_like(keep), tree_mask).roll(len(keep), 1)


class ChunkAsAWindow(Served):
    def same_chunk(self, p, j):
        return (p - j).abs() < self.chunk_size


class ChunksFromTheFirstQuery(Served):
    def same_chunk(self, p, j):
        return super().same_chunk(p - p[:1], j - p[:1])


class Splits(Served):
    """Sums the keys in parts, each rounded to fp32, so that only their number changes its bits."""

    def mix(self, weights, v):
        size = self.part(*weights.shape[1:])
        parts = zip(weights.split(size, 2), v.split(size, 1), strict=True)
        return sum((part @ values).float() for part, values in parts)

    def part(self, queries, keys):
        return 64


class SplitsMoreWhenAlone(Splits):
    def part(self, queries, keys):
        return 32 if self.batch == 1 else 64


class SplitsLessWhenTheGpuIsFull(Splits):
    def part(self, queries, keys):
        return 128 if self.batch > 132 else 64


class SplitsTheFirstSequenceMore(Splits):
    def part(self, queries, keys):
        return 32 if self.b == 0 else 64


class SplitsADecodeMore(Splits):
    def part(self, queries, keys):
        return 32 if queries == 1 else 64


class SplitsEvenly(Splits):
    def part(self, queries, keys):
        return max(1, math.ceil(keys / 4))
