"""Attention and its gradients, in chunks of rows so that memory grows linearly with length.

In float64 this is the reference. At a lower `Precision` the same steps are a yardstick: they show
what honest rounding costs on these very inputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.families.softmax.accuracy.logits import Chunk, logits, visible
from tritonbench_attn.families.softmax.accuracy.noise import NoiseModel
from tritonbench_attn.families.softmax.accuracy.precision import Precision
from tritonbench_attn.families.softmax.accuracy.rough_noise import RoughNoise
from tritonbench_attn.families.softmax.accuracy.sample import Sample
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.masks import key_ranges

_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 20, 1 << 24  # scores held at once
_LEAST_COUNTED = 0.01  # of an even weight: a kernel may flush smaller ones to zero
EXACT = Precision()

FLOAT32_RESULTS = ("lse", "dsinks", "drelative_bias")  # whatever the dtype

Blocks = dict[str, list[Tensor]]  # by tensor name, as `Sample.blocks` lays them out
Extremes = dict[str, tuple[float, float]]
MakeNoise = Callable[[Case, dict[str, Tensor]], NoiseModel | RoughNoise]


@dataclass(frozen=True)
class Kept:
    """The weights that dropout keeps, of the rows of a sample."""

    masks: dict[int, Tensor]  # by sequence: [heads, rows, keys]
    scale: float


@dataclass
class Solution:
    values: Blocks = field(default_factory=dict)
    variances: Blocks = field(default_factory=dict)  # see NoiseModel
    most_keys: int = 0  # that one row sees
    has_ties: bool = False  # see NoiseModel
    weights: int = 0  # with `Kept`, those that are large enough to have been read back
    dropped: int = 0  # of those
    # If asked for: the least and the greatest of q, k, v and the logits, of those that are used.
    extremes: Extremes = field(default_factory=dict)


def solve(
    inputs: Inputs,
    sample: Sample,
    *,
    backward: bool,
    precision: Precision = EXACT,
    kept: Kept | None = None,
    noise: MakeNoise | None = None,
    with_extremes: bool = False,
) -> Solution:
    """Computes `out` and `lse`, and with `backward` the gradient of every learnable tensor.

    Without `kept` there is no dropout, whatever the case says. Without `noise`, no variances.
    """
    solution = Solution()
    with torch.no_grad():
        for b in sample.sequences:
            sequence = _Sequence(inputs, sample, b, precision, backward, kept, noise)
            sequence.extremes = solution.extremes if with_extremes else None
            solution.most_keys = max(solution.most_keys, sequence.solve())
            _gather(solution.values, sequence.results, inputs)
            if sequence.noise:
                _gather(solution.variances, sequence.noise.variances, inputs)
                solution.has_ties |= sequence.noise.has_ties
                solution.weights += sequence.weights
                solution.dropped += sequence.dropped
    for name, blocks in solution.values.items():
        if name not in FLOAT32_RESULTS:
            blocks[:] = map(precision.stored, blocks)
    return solution


def _gather(into: Blocks, parts: dict[str, Tensor], inputs: Inputs) -> None:
    is_shared = len(inputs.tensors.get("bias", ())) == 1
    summed = {"dsinks", "drelative_bias", "dbias" if is_shared else None}
    for name, part in parts.items():
        blocks = into.setdefault(name, [])
        if blocks and name in summed:
            blocks[0] = blocks[0] + part
        else:
            blocks.append(part)


def _widen(extremes: Extremes, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        finite = tensor[tensor.isfinite()]
        if finite.numel():
            ends = (*extremes.get(name, ()), float(finite.min()), float(finite.max()))
            extremes[name] = min(ends), max(ends)


class _Sequence:
    """One sequence's sampled heads. Query-side tensors are [heads, rows, ...]."""

    def __init__(
        self,
        inputs: Inputs,
        sample: Sample,
        b: int,
        precision: Precision,
        backward: bool,
        kept: Kept | None,
        noise: MakeNoise | None,
    ) -> None:
        case, tensors = inputs.case, inputs.tensors
        self.inputs, self.b, self.precision, self.backward = inputs, b, precision, backward
        self.n_queries, self.n_keys = case.lengths[b]
        self.runs, self.kept = sample.runs(self.n_queries), kept
        self.weights = self.dropped = 0
        self.extremes: Extremes | None = None
        self.heads = torch.tensor(sample.heads(case), device=inputs.device)
        kv_heads = torch.tensor(sample.kv_heads, device=inputs.device)

        def load(name: str, block: Tensor, heads: Tensor, group: int = 1) -> Tensor:
            values = block.to(precision.accumulator)
            if (descale := tensors.get(f"{name}_descale")) is not None:
                values = values * descale[b, heads // group, None, None]
                values = precision.stored(values) if precision.rounds_cache else values
            return values

        self.q = load("q", sample.query_block(inputs, tensors["q"], b), self.heads, case.group_size)
        self.k = load("k", inputs.key_slots(tensors["k"], b)[kv_heads], kv_heads)
        self.v = load("v", inputs.key_slots(tensors["v"], b)[kv_heads], kv_heads)
        self.grad_out = load("grad_out", sample.query_block(inputs, inputs.grad_out, b), self.heads)

        if precision.operands:
            for name in ("q", "k", "v", "grad_out"):
                setattr(self, name, precision.operands(name, getattr(self, name)))

        rows = self.q.shape[:2]
        self.grad_lse = self.q.new_zeros((*rows, 1))
        if inputs.grad_lse is not None:
            self.grad_lse += sample.query_block(inputs, inputs.grad_lse[..., None], b)
        shapes = self._result_shapes()
        self.results = {name: self.q.new_zeros(shape) for name, shape in shapes.items()}
        self.results["lse"].fill_(-math.inf)
        self.noise = noise(case, self.results) if noise else None

    def solve(self) -> int:
        """Fills in `results`. Returns the most keys that one row sees."""
        case, device = self.inputs.case, self.inputs.device
        first, stop = key_ranges(case, self.n_queries, self.n_keys, "cpu")
        ranges = first.to(device), stop.to(device)
        scores = _CPU_CHUNK if computes_on_cpu(device) else _ACCELERATOR_CHUNK
        step = max(1, scores // (len(self.heads) * max(1, self.n_keys)))
        solved = 0
        for part in (run[i : i + step] for run in self.runs for i in range(0, len(run), step)):
            rows, place = slice(part.start, part.stop), slice(solved, solved + len(part))
            solved = place.stop
            low = min(int(first[rows].min()), self.n_keys)
            keys = slice(low, max(low, min(int(stop[rows].max()), self.n_keys)))
            chunk = Chunk(self.inputs, self.b, self.heads, rows, keys, place)
            self._solve_chunk(chunk, visible(chunk, *ranges))
        if self.backward and case.v_from_k:
            self._add_dv_to_dk()
        most = int((stop - first).max()) if self.n_queries else 0
        return min(most, case.top_k or most)

    def _result_shapes(self) -> dict[str, tuple[int, ...]]:
        case, tensors = self.inputs.case, self.inputs.tensors
        rows = self.q.shape[:2]
        shapes: dict[str, tuple[int, ...]] = {"out": (*rows, case.d_head_v), "lse": (*rows, 1)}
        if not self.backward:
            return shapes
        shapes |= {"dq": self.q.shape, "dk": self.k.shape, "dv": self.v.shape}
        if case.sinks:
            shapes["dsinks"] = (len(self.heads), 1, 1)
        if case.bias == "relative":
            shapes["drelative_bias"] = (len(self.heads), 1, tensors["relative_bias"].shape[1])
        elif case.bias:
            sizes = map(min, rows, tensors["bias"].shape[1:3])  # 1 where it is broadcast
            shapes["dbias"] = (*sizes, case.seq_len_kv)
        return shapes

    def _add_dv_to_dk(self) -> None:
        """Adds dV into dK, as autograd does for a view once a kernel has stored each."""
        dk, dv = (self.precision.stored(self.results.pop(name)) for name in ("dk", "dv"))
        if self.noise:
            self.noise.add_dv_to_dk(dk, dv)
        self.results["dk"] = dk + torch.nn.functional.pad(dv, (0, dk.shape[-1] - dv.shape[-1]))

    def _solve_chunk(self, chunk: Chunk, keep: Tensor) -> None:
        precision, results, rows = self.precision, self.results, chunk.place
        scale = self.inputs.case.softmax_scale
        q, k, v = self.q[:, rows], self.k[:, chunk.keys], self.v[:, chunk.keys]
        if unit := precision.q_unit:
            scores = chunk.dot(precision.stored(q * (scale / unit)), k.mT) * unit
        else:
            scores = precision.intermediate(precision.intermediate(chunk.dot(q, k.mT)) * scale)
        x, slope = logits(chunk, scores, precision, with_slope=self.backward)
        x = x.masked_fill(~keep, -math.inf)
        if self.extremes is not None:
            _widen(self.extremes, q=q, k=k, v=v, logits=x)

        sink = chunk.sinks(x)
        peak = torch.cat([x, sink], -1).amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
        weights = (x - peak).exp_()
        total = weights.sum(-1, keepdim=True) + (sink - peak).exp()
        lse = results["lse"][:, rows] = peak + total.log()
        total, lse = total.masked_fill(total == 0, 1), lse.masked_fill(total == 0, 0)
        dropped = self._dropout(chunk)
        if precision.rounds_every_step:
            p = precision.stored(weights / total)
            out = chunk.dot(precision.stored(dropped(p)), v)
        else:
            if precision.adds_sink_last and weights.numel():
                top = weights.amax(-1, keepdim=True).clamp(min=1e-30)
                weights, total = weights / top, total / top
            out = chunk.dot(precision.weighted(dropped(weights)), v) / total
            p = (x - lse).exp_()  # a backward kernel rebuilds P from the log-sum-exp
        out = results["out"][:, rows] = precision.stored(out)
        if self.noise:
            self.noise.forward(chunk, q, k, v, p, dropped(p), slope, lse, out)
        if self.noise and self.kept:
            counted = p * p.shape[-1] > _LEAST_COUNTED
            self.weights += int(counted.sum())
            self.dropped += int((counted & (dropped(p) == 0)).sum())
        if not self.backward:
            return

        grad_out, grad_lse = self.grad_out[:, rows], self.grad_lse[:, rows]
        dp = precision.intermediate(dropped(chunk.dot(grad_out, v.mT)))
        delta = (p * dp if precision.rounds_every_step else grad_out * out).sum(-1, keepdim=True)
        delta = delta - grad_lse  # the slope of the log-sum-exp is P
        dx = precision.intermediate(p * (dp - delta))
        ds = precision.stored(dx * slope)
        p_sink = (sink - lse).exp()
        results["dq"][:, rows] = chunk.dot(ds, k) * scale
        results["dk"][:, chunk.keys] += chunk.dot_over_rows(ds, q) * scale
        dv = chunk.dot_over_rows(precision.weighted(dropped(p)), grad_out)
        results["dv"][:, chunk.keys] += dv
        chunk.add_bias_gradients(results, dx, -p_sink * delta)
        if self.noise:
            self.noise.backward(chunk, q, k, p, p_sink, dx, slope, out, grad_out, grad_lse)

    def _dropout(self, chunk: Chunk) -> Callable[[Tensor], Tensor]:
        if self.kept is None:
            return lambda weights: weights
        mask, scale = self.kept.masks[self.b][:, chunk.place, chunk.keys], self.kept.scale
        return lambda weights: weights * mask * scale
