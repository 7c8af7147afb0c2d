"""Wrong results that were reported in public, each restated as one faulty step of `Complete`.

Outside its trigger each kernel is right. Where a report does not say which wrong values come out,
the docstring says what stands in for them.
"""

import math

import torch

from tests.gate.complete import Complete


def _is_decode(s):
    return all(queries == 1 for queries, _ in s.lengths)


def _is_dense(s):
    return s.cu_seqlens_q is None and s.kv_lens is None and s.page_table is None


def _group(s):
    return len(s.q) // len(s.k)


def _round_up(n, multiple):
    return math.ceil(n / multiple) * multiple


class ClampsTheRightWindow(Complete):
    """The source is Dao-AILab/flash-attention#895.

    A right window that is larger than the longest sequence of keys is cut to that length. With
    more queries than keys, the first rows then lose keys that they should see.
    """

    def visible(self, s):
        longest = max(keys for _, keys in s.lengths)
        if s.window and s.window[1] > longest:
            return super().visible(s) & (s.distance >= -longest)
        return super().visible(s)


class _RollsGradientColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, start, stop):
        ctx.columns = slice(start, stop)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[..., ctx.columns] = grad[..., ctx.columns].roll(1, -1)
        return grad, None, None


class StoresDvAtTheWidthOfDk(Complete):
    """The source is Dao-AILab/flash-attention#2552.

    The backward stores dV in runs of columns whose width was chosen for dK. The trigger is a head
    dim of at least 128, with a value head dim whose half tile is no multiple of that width, such as
    128 with 96. Part of dV is then misplaced: here, the columns left over in the first half tile.
    """

    def mix(self, s, weights, v):
        width = math.gcd(32, _round_up(s.q.shape[2], 16) // 2)
        half = _round_up(v.shape[2], 16) // 2
        if s.q.shape[2] >= 128 and half % width:
            v = _RollsGradientColumns.apply(v, half - half % width, half)
        return super().mix(s, weights, v)


class HeadBlocksStraddleGroups(Complete):
    """The source is ggml-org/llama.cpp#19115.

    Query heads are taken in blocks of 2, 4 or 8, and a block reads one key head. The trigger is a
    group size that the block does not divide, such as 3 or 12, with more than one key head. Some
    query heads then attend to another group's keys and values.
    """

    def by_head(self, s, x):
        group = _group(s)
        block = 8 if group > 4 else 4 if group > 2 else group
        if group % block == 0:
            return super().by_head(s, x)
        return x[torch.arange(len(s.q), device=x.device) // block * block // group]


class FoldsGroupsWithTheOldStrides(Complete):
    """The source is pytorch/pytorch#186434.

    A dense call with one query and grouped heads treats each group as rows of queries, but keeps
    the strides that q had before. Each such row is then read from a later sequence, and the output
    is finite garbage. Here, reads past the end of the batch wrap around.
    """

    def begin(self, call):
        batch, heads, queries, _ = call.q.shape
        group = heads // call.k.shape[1]
        if _is_dense(call) and queries == 1 and group > 1:
            b, h = (torch.arange(n, device=call.q.device) for n in (batch, heads))
            call.q = call.q.float()[(b[:, None] + h % group) % batch, h // group]


class ReadsTheTailOfTheLastPage(Complete):
    """The source is vllm-project/vllm#47305.

    In decoding, or without a causal mask, the values in the unused slots of a sequence's last page
    are loaded and given a weight of zero. If one of them is not finite, the output is NaN.
    """

    def begin(self, call):
        call.pool = call.v

    def mix(self, s, weights, v):
        out = super().mix(s, weights, v)
        if s.page_table is None or (s.causal and not _is_decode(s)):
            return out
        page, used = divmod(v.shape[1], s.pool.shape[2])
        if not used:
            return out
        tail = s.pool[int(s.page_table[s.b, page]), :, used:].detach().float()
        return out + (0 * self.by_head(s, tail)).sum(1, keepdim=True)


class DecodesWithAShortWindow(Complete):
    """The source is sgl-project/sglang#32087.

    A decoding step gathers as many keys as the left window, and forgets to count the current one.
    Once a sequence is longer than that, the oldest key in its window is dropped. Prefill is right.
    """

    def visible(self, s):
        if _is_decode(s) and s.window and s.window[0] >= 0:
            return super().visible(s) & (s.distance < s.window[0])
        return super().visible(s)


class CountsKeysInSixteenBits(Complete):
    """The source is facebookresearch/xformers#719.

    A length is cast to int16, so a sequence that is longer than 32768 gives NaN. The report has as
    many queries as keys, and does not say which length is cast. Here it is that of the keys.
    """

    def store(self, s, out, lse):
        return out * math.nan if len(s.key) > 32768 else out, lse


class WritesOneLsePerGroup(Complete):
    """The source is NVIDIA/cudnn-frontend#1083.

    With packed sequences of one query and grouped heads, the log-sum-exp is written only for the
    first head of each group. The output is right. Here, the unwritten entries hold zero.
    """

    def store(self, s, out, lse):
        if s.cu_seqlens_q is not None and _is_decode(s):
            is_unwritten = torch.arange(len(lse), device=lse.device) % _group(s) > 0
            lse = lse.masked_fill(is_unwritten[:, None], 0)
        return out, lse


class CapsAfterMasking(Complete):
    """The source is flashinfer-ai/flashinfer#350.

    The decoding kernel applies the softcap after it has masked the slots past the last key, so
    their logits become minus the cap and they take some of the weight. Here a tile has 64 slots,
    and those past the last key hold values of zero.
    """

    def softmax(self, s, x):
        if not (s.softcap and _is_decode(s)):
            return super().softmax(s, x)
        padding = x.new_full((*x.shape[:2], -len(s.key) % 64), -s.softcap)
        return torch.cat([x, padding], 2).softmax(2)[..., : x.shape[2]]


class LongDecodeForgetsTheBatch(Complete):
    """The source is ml-explore/mlx#4431, and #4077 there gives the conditions of the dispatch.

    One kernel takes single queries against at least 8192 keys, without a mask or sinks, in groups
    of 8 heads of dim 64 or 128. It was later given groups of 12 and 16 of dim 128. It leaves out
    the batch offset of K and V, so every sequence attends to the first one's keys and values.
    """

    def begin(self, call):
        (_, heads, queries, dim), (_, key_heads, keys, dim_v) = call.q.shape, call.v.shape
        extras = (call.mask, call.bias, call.window, call.alibi_slopes, call.sinks)
        is_plain = _is_dense(call) and all(extra is None for extra in extras)
        is_taken = (heads // key_heads, dim) in {(8, 64), (8, 128), (12, 128), (16, 128)}
        if is_plain and is_taken and dim == dim_v and queries == 1 and keys >= 8192:
            call.k, call.v = (x[:1].expand_as(x) for x in (call.k, call.v))


flash_attention_895 = ClampsTheRightWindow()
flash_attention_2552 = StoresDvAtTheWidthOfDk()
llama_cpp_19115 = HeadBlocksStraddleGroups()
pytorch_186434 = FoldsGroupsWithTheOldStrides()
vllm_47305 = ReadsTheTailOfTheLastPage()
sglang_32087 = DecodesWithAShortWindow()
xformers_719 = CountsKeysInSixteenBits()
cudnn_frontend_1083 = WritesOneLsePerGroup()
flashinfer_350 = CapsAfterMasking()
mlx_4431 = LongDecodeForgetsTheBatch()

REPORTS = {
    "flash_attention_895": (
        flash_attention_895,
        "--batch 1 --n-heads 2 --seq-len 64 --seq-len-kv 16 --d-head 64 --window-size 8,100",
    ),
    "flash_attention_2552": (
        flash_attention_2552,
        "--batch 1 --n-heads 2 --seq-len 32 --d-head 128 --d-head-v 96 --bwd",
    ),
    "llama_cpp_19115": (
        llama_cpp_19115,
        "--batch 1 --n-heads 6 --n-heads-kv 2 --seq-len 32 --d-head 64 --causal",
    ),
    "pytorch_186434": (
        pytorch_186434,
        "--batch 2 --n-heads 8 --n-heads-kv 2 --seq-len 1 --seq-len-kv 32 --d-head 128",
    ),
    "vllm_47305": (
        vllm_47305,
        "--op decoding_attention --n-heads 2 --n-heads-kv 2 --seq-len 1 --kv-lens 20,37"
        " --d-head 64 --page-size 16",
    ),
    "sglang_32087": (
        sglang_32087,
        "--op decoding_attention --n-heads 2 --n-heads-kv 2 --seq-len 1 --kv-lens 20,37"
        " --d-head 64 --window-size 7,0",
    ),
    "xformers_719": (
        xformers_719,
        "--batch 1 --n-heads 1 --seq-len 2 --seq-len-kv 33728 --d-head 32",
    ),
    "cudnn_frontend_1083": (
        cudnn_frontend_1083,
        "--op varlen_attention --n-heads 8 --n-heads-kv 2 --q-lens 1,1 --kv-lens 30,20 --d-head 64",
    ),
    "flashinfer_350": (
        flashinfer_350,
        "--op decoding_attention --n-heads 2 --n-heads-kv 2 --seq-len 1 --kv-lens 20,37"
        " --d-head 64 --softcap 2",
    ),
    "mlx_4431": (
        mlx_4431,
        "--batch 2 --n-heads 8 --n-heads-kv 1 --seq-len 1 --seq-len-kv 8192 --d-head 64",
    ),
}
