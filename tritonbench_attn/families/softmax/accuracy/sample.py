"""Which sequences, heads and rows are compared with the reference, and how they are laid out."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs, tensor_shapes

# Query-key pairs that the reference gets through in a second or two, and elements of its answer,
# each of which is held several times over in float64.
_CPU_LIMITS = (1 << 23, 1 << 23)
_ACCELERATOR_LIMITS = (1 << 29, 1 << 25)
_SAMPLED_SHARE = 1 / 4  # of those limits, for a case that passes them: the screen sees the rest
# The same for a part that the screen takes at once, in a few milliseconds.
_CPU_PART, _ACCELERATOR_PART = (1 << 20, 1 << 21), (1 << 27, 1 << 26)
_LEAST_ROWS = 64
_BY_KEY = ("dk", "dv")
ROW_RUNS = 16


@dataclass(frozen=True)
class Sample:
    """A part of an answer: whole KV groups of some sequences, so that its gradients are complete.

    With `rows`, dK and dV are complete only if the other rows have no gradient: see `confine`.
    """

    sequences: tuple[int, ...]
    kv_heads: tuple[int, ...]
    rows: int | None = None  # of each sequence, in runs that are spread evenly; None for all
    first_row: int | None = None  # if given, the rows are one run from here

    @classmethod
    def everything(cls, case: Case) -> Self:
        return cls(tuple(range(case.batch)), tuple(range(case.n_heads_kv)))

    @classmethod
    def affordable(cls, case: Case, device: torch.device, *, backward: bool) -> Self:
        """Takes everything if that is quick, or else an even spread with the first and last."""
        limits = _CPU_LIMITS if computes_on_cpu(device) else _ACCELERATOR_LIMITS
        if sum(_shares(case, *limits, backward=backward)) * case.n_heads_kv <= 1:
            return cls.everything(case)
        pairs, elements = (limit * _SAMPLED_SHARE for limit in limits)
        groups = cls._of_whole_groups(case, pairs, elements, backward=backward)
        return groups._with_few_enough_rows(case, pairs, elements, backward=backward)

    @classmethod
    def of(cls, inputs: Inputs, *, backward: bool) -> Self:
        """Takes what is affordable, or all that the gradient of a broadcast bias is summed over."""
        if backward and _has_narrow_bias(inputs):
            return cls.everything(inputs.case)
        return cls.affordable(inputs.case, inputs.device, backward=backward)

    @classmethod
    def parts(cls, inputs: Inputs, *, backward: bool) -> list[Self]:
        """Splits a case into small samples, each with complete gradients."""
        case = inputs.case
        if backward and _has_narrow_bias(inputs):
            return [cls.everything(case)]
        limits = _CPU_PART if computes_on_cpu(inputs.device) else _ACCELERATOR_PART
        shares = _shares(case, *limits, backward=backward)
        batches: list[tuple[int, ...]] = [(b,) for b in range(case.batch)]
        if backward and _sums_over_batch(case):
            batches = [tuple(range(case.batch))]
        parts = []
        for sequences in batches:
            share = sum(shares[b] for b in sequences)
            step = max(1, int(1 / share)) if share else case.n_heads_kv
            for first in range(0, case.n_heads_kv, step):
                parts.append(cls(sequences, tuple(range(case.n_heads_kv)[first : first + step])))
        return parts

    def around(self, case: Case, name: str, b: int, head: int, position: int) -> "Sample":
        """Returns the smallest sample that judges one row of this one's block of sequence b."""
        if name in _BY_KEY:
            return Sample((b,), (self.kv_heads[head],))
        group = (self.kv_heads[head // case.group_size],)
        if not is_by_query(case, name):
            return Sample(self.sequences, group)
        return Sample((b,), group, _LEAST_ROWS, first_row=position - position % _LEAST_ROWS)

    @classmethod
    def _of_whole_groups(
        cls, case: Case, most_pairs: float, most_elements: float, *, backward: bool
    ) -> Self:
        shares = _shares(case, most_pairs, most_elements, backward=backward)
        groups = int(1 / max(shares))
        if backward and _sums_over_batch(case):
            sequences = set(range(case.batch))
        else:
            sequences = set(_spread(case.batch, max(math.isqrt(groups), groups // case.n_heads_kv)))
            if case.kv_lens:
                sequences |= {shares.index(max(shares)), shares.index(min(shares))}
        return cls(tuple(sorted(sequences)), _spread(case.n_heads_kv, groups // len(sequences)))

    def _with_few_enough_rows(
        self, case: Case, most_pairs: float, most_elements: float, *, backward: bool
    ) -> Self:
        all_lengths, heads = case.lengths, len(self.heads(case))
        lengths = [all_lengths[b] for b in self.sequences]
        width = _answer_width(case, backward=backward)
        share = heads * max(
            sum(queries * keys for queries, keys in lengths) / most_pairs,
            sum(queries for queries, _ in lengths) * width / most_elements,
        )
        longest = max(queries for queries, _ in lengths)
        if share <= 1 or longest <= _LEAST_ROWS:
            return self
        rows = max(_LEAST_ROWS, int(longest / share) // ROW_RUNS * ROW_RUNS)
        return dataclasses.replace(self, rows=rows)

    def runs(self, queries: int) -> list[range]:
        """Returns the rows that are compared, of a sequence with this many."""
        if self.rows is None or queries <= self.rows:
            return [range(queries)]
        if self.first_row is not None:
            start = min(self.first_row, queries - self.rows)
            return [range(start, start + self.rows)]
        length = self.rows // ROW_RUNS
        starts = (i * (queries - length) // (ROW_RUNS - 1) for i in range(ROW_RUNS))
        return [range(start, start + length) for start in starts]

    def confine(self, inputs: Inputs) -> Inputs:
        """Zeroes `grad_out` in those rows of the sampled heads that are left out."""
        if self.rows is None:
            return inputs

        def confined(gradient: Tensor) -> Tensor:
            gradient, heads = gradient.clone(), self.heads(inputs.case)
            for b in self.sequences:
                block = inputs.query_rows(gradient, b)
                ends = [range(0), *self.runs(block.shape[1]), range(block.shape[1], block.shape[1])]
                for before, after in itertools.pairwise(ends):
                    block[heads, before.stop : after.start] = 0
            return gradient

        grad_lse = None if inputs.grad_lse is None else confined(inputs.grad_lse)
        return dataclasses.replace(inputs, grad_out=confined(inputs.grad_out), grad_lse=grad_lse)

    def query_block(self, inputs: Inputs, tensor: Tensor, b: int) -> Tensor:
        """Returns sequence b's sampled [heads, rows, ...] of a tensor that is laid out like q."""
        return self._rows_of(inputs.query_rows(tensor, b))[self.heads(inputs.case)]

    def _rows_of(self, block: Tensor) -> Tensor:
        parts = [block[:, run.start : run.stop] for run in self.runs(block.shape[1])]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def heads(self, case: Case) -> list[int]:
        return [g * case.group_size + i for g in self.kv_heads for i in range(case.group_size)]

    def describe(self, case: Case) -> str:
        if self == self.everything(case):
            return "all heads"
        rows = "" if self.rows is None else f"{self.rows} rows of "
        return (
            f"{rows}{len(self.heads(case))} of {case.n_heads} heads "
            f"in {len(self.sequences)} of {case.batch} sequences"
        )

    def blocks(self, inputs: Inputs, name: str, tensor: Tensor) -> list[Tensor]:
        """Returns the sample's part of an answer: a [heads, positions, width] block a sequence."""
        case = inputs.case
        heads = self.heads(case)
        if name in _BY_KEY:
            return [inputs.key_slots(tensor, b)[list(self.kv_heads)] for b in self.sequences]
        if name == "dsinks":
            return [tensor[heads, None, None]]
        if name == "drelative_bias":
            return [tensor[heads, None]]
        if name == "dbias":
            sequences = self.sequences if len(tensor) > 1 else [0]
            heads = heads if tensor.shape[1] > 1 else [0]
            return [self._rows_of(tensor[b])[heads] for b in sequences]
        tensor = tensor[..., None] if name == "lse" else tensor
        return [self.query_block(inputs, tensor, b) for b in self.sequences]

    def coordinates(self, case: Case, name: str, blocks: list[Tensor]) -> Tensor:
        """Returns the sequence, head and position of each row of `as_rows`, on the CPU."""
        heads = self.kv_heads if name in _BY_KEY else self.heads(case)
        lengths = case.lengths

        def positions(b: int, block: Tensor) -> list[int]:
            by_query = is_by_query(case, name)
            runs = self.runs(lengths[b][0]) if by_query else [range(block.shape[1])]
            return list(itertools.chain(*runs))[: block.shape[1]]

        axes = [
            ([b], heads[: len(block)], positions(b, block))
            for b, block in zip(self.sequences, blocks, strict=False)
        ]
        return torch.cat(
            [
                torch.cartesian_prod(*(torch.tensor(i, dtype=torch.long, device="cpu") for i in a))
                for a in axes
            ]
        )


def is_by_query(case: Case, name: str) -> bool:
    """Whether each row of this tensor of an answer comes from one query."""
    return name in ("out", "lse", "dq") or (name, case.bias) == ("dbias", "full")


def as_rows(blocks: list[Tensor]) -> Tensor:
    """Joins blocks into one [rows, width] tensor in float64."""
    return torch.cat([block.flatten(0, 1) for block in blocks]).double()


def _shares(case: Case, most_pairs: float, most_elements: float, *, backward: bool) -> list[float]:
    """Returns the share of these limits that one KV group of each sequence takes."""
    width = _answer_width(case, backward=backward)
    key_rows = case.seq_len_kv if backward else 0  # of dK and dV
    return [
        max(
            case.group_size * queries * keys / most_pairs,
            (case.group_size * queries + key_rows) * width / most_elements,
        )
        for queries, keys in case.lengths
    ]


def _answer_width(case: Case, *, backward: bool) -> int:
    return case.d_head_v + case.d_head if backward else case.d_head_v


def _sums_over_batch(case: Case) -> bool:
    """Whether the case has a gradient that is summed over the batch."""
    return case.sinks or case.bias in ("head", "relative")


def _has_narrow_bias(inputs: Inputs) -> bool:
    """Whether the bias is broadcast along an axis that its case does not say."""
    bias = inputs.tensors.get("bias")
    return bias is not None and bias.shape != tensor_shapes(inputs.case)["bias"]


def _spread(total: int, wanted: int) -> tuple[int, ...]:
    count = min(total, max(2, wanted))
    return tuple(round(i * (total - 1) / max(1, count - 1)) for i in range(count))
