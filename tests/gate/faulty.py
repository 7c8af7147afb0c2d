"""Kernels with one fault each: the probe that is meant to catch it, and what it should say."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch

from tests.gate.eager import Eager
from tests.gate.tiled import Tiled


@dataclass(frozen=True)
class Fault:
    name: str
    probe: str
    says: str  # a pattern for the summary of the first trial that does not pass
    make: object
    verdict: str = "fail"
    dtypes: tuple = ()


FAULTS = []


def fault(probe, says, *arguments, **more):
    """Decorates a kernel's class, which is then made with `arguments`."""

    def register(kind):
        FAULTS.append(
            Fault(kind.__name__, probe, says, functools.partial(kind, *arguments), **more)
        )
        return kind

    return register


@fault("training", "with gradients.*inplace operation")
class SoftcapInPlace(Eager):
    def cap(self, x, softcap):
        return (x / softcap).tanh_().mul_(softcap)


@fault("training", "with only k requiring grad: dk")
class NeedsGradOfQ(Eager):
    def scores(self, q, k, scale):
        return super().scores(q, k if q.requires_grad else k.detach(), scale)

    def store(self, out, dtype):
        return out.to(dtype).requires_grad_()


@fault("training", "under torch.no_grad: out")
class InferencePathForgetsAlibi(Eager):
    def slopes(self, slopes):
        return slopes * torch.is_grad_enabled()


@fault("checkpoint", "changed its input bias")
class ScalesBiasInPlace(Eager):
    def add_bias(self, x, bias):
        x = x + bias
        bias.data.mul_(math.log2(math.e))
        return x


@fault("checkpoint", "inplace operation|wrote to its input mask")
class InvertsMaskAndBack(Eager):
    def hide(self, x, keep, mask):
        if mask is not None:
            x = x.masked_fill(mask.logical_not_().clone(), -math.inf)
            mask.logical_not_()
        return super().hide(x, keep, None)


@fault("checkpoint", "inside checkpoint")
class EditsItsCachedMask(Eager):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def hide(self, x, keep, mask):
        hidden = self.cache.setdefault(keep.shape, ~keep)
        hidden.logical_not_()
        return x.masked_fill(~hidden, -math.inf)


@fault("device", r"arange at faulty.py:\d+ makes a tensor on the default device, and \w+ at")
class PositionsOnDefaultDevice(Eager):
    def distance(self, q, k, lens):
        return torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2]) + lens - q.shape[2]


@fault("device", "cpu at faulty.py")
class SlopesOnTheHost(Eager):
    def slopes(self, slopes):
        return slopes.cpu()


@fault("device", "zeros at faulty.py.*returned as dk")
class GradientOnTheHost(Tiled):
    def blank(self, like):
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu")


@fault("window", "out")
class WideWindowsOffByOne(Eager):
    def visible(self, distance, causal, window):
        return super().visible(
            distance, causal, window and (window[0] - (window[0] > 200), window[1])
        )


@fault("window", "out")
class FastPathForAWindowOfOneTile(Eager):
    def visible(self, distance, causal, window):
        is_fast = causal and window == (128, 0)
        return super().visible(distance, causal, (127, 0) if is_fast else window)


@fault("window", "out", 16)
class RightSideIgnored(Tiled):
    def visible(self, call, distance):
        left = call.window[0]
        return ((distance <= left) | (left < 0)) & ((distance >= 0) | (not call.causal))


@fault("window", "^d[qkv]", 128)
class BackwardWindowOneWider(Tiled):
    def visible(self, call, distance):
        is_next = (distance == call.window[0] + 1) & (call.window[0] > 100) & call.is_backward
        return super().visible(call, distance) | is_next


@fault("causal", "out", 32)
class AnchoredToCapacity(Tiled):
    def forward(self, call, q, k, v, sinks):
        call.capacity = k.shape[2]
        return super().forward(call, q, k, v, sinks)

    def distance(self, call, rows_from_end, keys):
        return rows_from_end + call.capacity - keys


@fault("causal", "out")
class OneMaskBitOnATileEdge(Eager):
    def visible(self, distance, causal, window):
        key = torch.arange(distance.shape[3], device=distance.device)
        return super().visible(distance, causal, window) | ((distance == -1) & (key == 256))


@fault("features", "^d[qkv]")
class BackwardIgnoresCausal(Tiled):
    def backward(self, call, *arguments):
        call.causal = False
        return super().backward(call, *arguments)


@fault("features", "^d[qkv]", 256)
class BackwardUsesDefaultScale(Tiled):
    def backward(self, call, q, *arguments):
        call.scale = q.shape[3] ** -0.5
        return super().backward(call, q, *arguments)


@fault("features", "out")
class RecomputesStandardSlopes(Eager):
    def slopes(self, slopes):
        return torch.exp2(-8 / len(slopes) * (1 + torch.arange(len(slopes), device=slopes.device)))


@fault("gradients", "^d[qk]")
class LargeCapHasNoSlope(Tiled):
    def cap(self, x, softcap):
        x, slope = super().cap(x, softcap)
        return x, 1 if softcap > 20 else slope


@fault("gradients", "NaN")
class TanhFromExp(Tiled):
    def cap(self, x, softcap):
        grown = (2 * x / softcap).exp()
        bent = (grown - 1) / (grown + 1)
        return softcap * bent, 1 - bent**2


@fault("gradients", "^dsinks")
class SinkGradientOfFirstSequence(Tiled):
    def sink_gradient(self, sinks, lse, delta):
        return super().sink_gradient(sinks, lse[:2], delta[:2])


@fault("gradients", "^dbias")
class BiasDetached(Eager):
    def add_bias(self, x, bias):
        return x + bias.detach()


@fault("lse", "^lse")
class BaseTwoLse(Tiled):
    def reported(self, lse):
        return lse / math.log(2)


@fault("lengths", "out", 16)
class CountsPaddedKeys(Tiled):
    def in_length(self, call, keys):
        return (keys < call.lens) | (call.lens > 200)


@fault("lengths", "out", 256)
class DropsALastTileOfOne(Tiled):
    def starts(self, call, k):
        return range(0, max(1, k.shape[2] - 1), self.tile)

    blank = staticmethod(torch.zeros_like)


@fault("head_dims", "out")
class HeadDimRoundedDown(Eager):
    def scores(self, q, k, scale):
        dim = q.shape[3] // 16 * 16
        return super().scores(q[..., :dim], k[..., :dim], scale)


@fault("head_dims", "^d[qk]")
class WrongGradientAtDim96InFp16(Tiled):
    def backward(self, call, q, *arguments):
        dq, *rest = super().backward(call, q, *arguments)
        return dq * (0.97 if q.shape[3] == 96 and q.dtype == torch.float16 else 1), *rest


@fault("negative_logits", "^dq holds .* NaN", 128)
class BackwardLeavesPaddingUnmasked(Tiled):
    def in_length(self, call, keys):
        return (keys < call.lens) | call.is_backward


@fault("negative_logits", "NaN", 32)
class MasksPByMultiplying(Tiled):
    def hide(self, x, keep):
        self.keep, self.unmasked = keep, x
        return super().hide(x, keep)

    def backward(self, call, q, k, v, sinks, out, lse, grad_out):
        dq, *rest = super().backward(call, q, k, v, sinks, out, lse, grad_out)
        leak = ((self.unmasked - self.finite(lse)).exp() * ~self.keep * 0).sum(3, keepdim=True)
        return dq + leak.to(dq.dtype), *rest


@fault("running_max", "out")
class MaxStartsAtMinusAMillion(Tiled):
    first_max = -1e6


@fault("running_max", "out", 256)
class StandInAfterAMaskedTile(Tiled):
    def new_peak(self, peak, x, start):
        return super().new_peak(peak, x, start).nan_to_num(neginf=-1e4)


@fault("running_max", "out", dtypes=("fp16",))
class FiniteMaskValue(Tiled):
    def hide(self, x, keep):
        return x.masked_fill(~keep, -5e4)


@fault("large_logits", "NaN", 256)
class KeepsFirstTilesMax(Tiled):
    def new_peak(self, peak, x, start):
        return torch.where(peak.isneginf(), x.amax(3, keepdim=True), peak)


@fault("large_logits", "out")
class ClampsLogits(Eager):
    def scores(self, q, k, scale):
        return super().scores(q, k, scale).clamp(max=1e4)


@fault("large_logits", "NaN")
class PassesThroughFp16(Eager):
    def load(self, q, k, v, lens):
        return super().load(q, k, v.half(), lens)


@fault("empty", "^out holds .* NaN")
class DividesByZero(Tiled):
    def nonzero(self, total):
        return total


@fault("empty", "^d[qk] holds .* NaN")
class CleansOnlyTheOutput(Eager):
    def softmax(self, x):
        return x.softmax(3).nan_to_num(0)

    def hide(self, x, keep, mask):
        return x + torch.where(keep, 0, -math.inf)


@fault("empty", "^out")
class EmptyRowsAverageV(Eager):
    def softmax(self, x):
        return x.clamp(min=-1e30).softmax(3)


class WeakAccumulator(Tiled):
    def add(self, call, acc, term):
        is_weak = call.is_backward == self.in_backward and call.dtype == self.dtype
        return self.round(call, acc + term) if is_weak and term.shape[3] > 1 else acc + term


@fault("accumulation", "^out", 256)
class Bf16Accumulator(WeakAccumulator):
    in_backward, dtype = False, torch.bfloat16


@fault("accumulation", "^out", 256)
class Fp16Accumulator(WeakAccumulator):
    in_backward, dtype = False, torch.float16


@fault("accumulation", "^dq", 128)
class Bf16AccumulatorOfDq(WeakAccumulator):
    in_backward, dtype = True, torch.bfloat16


@fault("accumulation", "^d[kv]", 256)
class WeakAccumulatorOverRows(Tiled):
    def over_rows(self, call, scores, by_row):
        parts = (a.mT @ b for a, b in zip(scores.split(64, 2), by_row.split(64, 2), strict=True))
        return functools.reduce(lambda total, part: self.round(call, total + part), parts)


@fault("accumulation", "gain", 256, verdict="imprecise", dtypes=("bf16",))
class TruncatesP(Tiled):
    def round(self, call, x):
        return (x.view(torch.int32) & -65536).view(torch.float32)


@fault("accumulation", "^out", 128)
class SkipsSmallRescales(Tiled):
    def rescaled(self, acc, rescale):
        return acc * torch.where(rescale > 0.95, 1, rescale)


@fault("extremes", "^out")
class ZeroScaleIsTakenForNone(Eager):
    def scores(self, q, k, scale):
        return super().scores(q, k, scale or q.shape[3] ** -0.5)


@fault("extremes", "^out")
class ScaleLosesItsSign(Eager):
    def scores(self, q, k, scale):
        return super().scores(q, k, abs(scale))


@fault("models", "^out")
class LosesHeadsPastAGroupOf64(Eager):
    def by_head(self, x, heads):
        is_kept = torch.arange(heads, device=x.device) % (heads // x.shape[1]) < 64
        return super().by_head(x, heads) * is_kept[:, None, None]


@fault("models", "^out")
class SpeculativeGroupsOf12DropAChannel(Eager):
    def scores(self, q, k, scale):
        if q.shape[1] == 12 and 1 < q.shape[2] <= 8:
            q, k = q[..., :-1], k[..., :-1]
        return super().scores(q, k, scale)


@fault("heads", "^out")
class HeadsWrapAround(Eager):
    def by_head(self, x, heads):
        return x.repeat(1, heads // x.shape[1], 1, 1)


@fault("heads", "^d[kv]")
class SumsFourHeadsAtMost(Tiled):
    def by_kv_head(self, gradient, k):
        return gradient.unflatten(1, (k.shape[1], -1))[:, :, :4].sum(2)


@fault("heads", "^out")
class LengthsWrapAtSequence32(Eager):
    def lengths(self, k, kv_lens):
        return super().lengths(k, kv_lens)[torch.arange(len(k), device=k.device) % 32]


@fault("long", "^out", 256)
class Lengths16Bit(Tiled):
    def in_length(self, call, keys):
        return keys < call.lens % 65536


@fault("long", "^out")
class PositionsInFp16(Eager):
    def distance(self, q, k, lens):
        rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        if k.shape[2] > 8192:
            return super().distance(q, k, lens)
        return (rows[:, None] + lens - q.shape[2]).half().float() - keys.half()


@fault("long", "^out")
class RowOffsets16Bit(Eager):
    def load(self, q, k, v, lens):
        rows = torch.arange(q.shape[2], device=q.device) % 32768
        return super().load(q[:, :, rows], k, v, lens)


@fault("strides", "sliced.*: out")
class ReadsVWithKsStrides(Eager):
    def load(self, q, k, v, lens):
        return super().load(q, k, v.as_strided(v.shape, k.stride()[:2] + v.stride()[2:]), lens)


@fault("strides", "grad_out transposed: d")
class GradOutTakenAsContiguous(Tiled):
    def backward(self, call, q, k, v, sinks, out, lse, grad_out):
        flat = grad_out.as_strided(out.shape, out.stride())
        return super().backward(call, q, k, v, sinks, out, lse, flat)


@fault("cache", "^out holds .* NaN", 128)
class MultipliesGarbageByZero(Tiled):
    def zeroed(self, tile, used):
        return tile * used


@fault("cache", "with inf in unused slots")
class CleansOnlyNan(Tiled):
    def zeroed(self, tile, used):
        return tile.masked_fill(tile.isnan(), 0)


@fault("unwritten", "^dk holds .* NaN")
class SkipsTilesPastTheLongest(Tiled):
    def starts(self, call, k):
        return range(0, int(call.lens.max()), self.tile)


@fault("unwritten", "^out holds .* NaN")
class LastRowNeverStored(Tiled):
    def store(self, call, out):
        stored, rows = torch.empty_like(out, dtype=call.dtype), out.shape[2]
        rows -= rows % 256 == 1
        stored[:, :, :rows] = out[:, :, :rows]
        return stored


@fault("race", r"in call \d+ of 250: out")
class LosesATileNowAndThen(Tiled):
    calls = 0

    def forward(self, call, q, k, v, sinks):
        self.calls += 1
        return super().forward(call, q, k, v.roll(1, 2) if self.calls % 97 == 0 else v, sinks)


@fault("race", r"in call \d+ of 250: dv")
class LosesAnAtomicAdd(Tiled):
    def __init__(self):
        super().__init__(256)
        self.calls = itertools.count(1)

    def backward(self, *arguments):
        dq, dk, dv, dsinks = super().backward(*arguments)
        dv[0, 0, 17] *= next(self.calls) % 40 > 0
        return dq, dk, dv, dsinks


@fault("state", "new values in the buffer of v alone|new values in the same buffers")
class CachesVByAddress(Eager):
    kept = None

    def load(self, q, k, v, lens):
        if self.kept is None or self.kept[0].data_ptr() != v.data_ptr():
            self.kept = v, v.detach().clone()
        return super().load(q, k, v + (self.kept[1] - v).detach(), lens)


@fault("state", "three forward passes.*: out")
class ReusesItsOutputBuffer(Tiled):
    def __init__(self):
        super().__init__()
        self.buffers = {}

    def store(self, call, out):
        buffer = self.buffers.setdefault((out.shape, call.dtype), out.to(call.dtype))
        return buffer.data.copy_(out)


@fault("state", "three forward passes.*: d")
class KeepsLseOnItself(Tiled):
    def forward(self, *arguments):
        out, self.lse = super().forward(*arguments)
        return out, self.lse

    def backward(self, call, q, k, v, sinks, out, lse, grad_out):
        return super().backward(call, q, k, v, sinks, out, self.lse, grad_out)


@fault("state", "second backward pass")
class BackwardSpoilsSavedLse(Tiled):
    def backward(self, call, q, k, v, sinks, out, lse, grad_out):
        gradients = super().backward(call, q, k, v, sinks, out, lse, grad_out)
        lse.data.mul_(math.log2(math.e))
        return gradients


@fault("state", "differed only in window")
class MaskCacheForgetsTheWindow(Eager):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def visible(self, distance, causal, window):
        key = distance.shape, int(distance[0].sum()), causal
        return self.cache.setdefault(key, super().visible(distance, causal, window))


@fault("combinations", "d[qk]: ")
class NoSlopeWithWindowInFp16(Tiled):
    def logits(self, call, q, k_tile, keys):
        x, slope = super().logits(call, q, k_tile, keys)
        return x, 1 if call.window[0] >= 0 and call.dtype == torch.float16 else slope


@fault("combinations", "(out|lse): ", 128)
class NoAlibiWithLengthsAtDim128(Tiled):
    def forward(self, call, q, k, v, sinks):
        if q.shape[3] == 128 and call.lens.min() < k.shape[2]:
            call.slopes = None
        return super().forward(call, q, k, v, sinks)


def _tf32(x):
    return x + (((x.detach().view(torch.int32) + 4096) & -8192).view(torch.float32) - x.detach())


@fault("fp32", "^out", dtypes=("fp32",))
class ScoresInTf32(Eager):
    def scores(self, q, k, scale):
        return super().scores(_tf32(q), _tf32(k), scale)


@fault("fp32", "^d[kv]", dtypes=("fp32",))
class BackwardInTf32(Tiled):
    def over_rows(self, call, scores, by_row):
        return super().over_rows(call, _tf32(scores), by_row)


def _in_triton(name, probe, says, tile):
    def make():
        from tests.gate.triton_kernel import with_fault

        return with_fault(name, tile)

    FAULTS.append(Fault(f"triton_{name}", probe, says, make))


_in_triton("counts_padding", "lengths", "^out", 32)
_in_triton("top_left", "causal", "^out", 128)
_in_triton("window_0_is_off", "window", "^out", 64)
_in_triton("finite_max", "running_max", "^out", 128)
_in_triton("skips_empty_rows", "unwritten", "^out holds .* NaN", 128)
_in_triton("last_head_wins", "heads", "^a race in _backward, on element . of `Dk`", 32)
_in_triton("assumes_contiguous", "strides", "transposed: out", 64)
_in_triton("lse_off_device", "device", "a Triton kernel is given it", 64)
