"""Which sequences, heads and rows are compared with the reference, and how they are laid out."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tritonbench_attn.problem.case import Case
from tritonbench_attn.problem.inputs import Inputs, tensor_shapes
from tritonbench_attn.virtual_gpu import computes_on_cpu

# Query-key pairs that the reference gets through in a second or two, and elements of its answer,
# each of which is held several times over in float64.
_CPU_LIMITS = (1 << 23, 1 << 23)
_ACCELERATOR_LIMITS = (1 << 29, 1 << 25)
# Rows are left out only when the fewest whole groups would pass those limits this many times over.
_LEEWAY = (32, 4)
_LEAST_ROWS = 256
ROW_RUNS = 16


@dataclass(frozen=True)
class Sample:
    """Whole KV groups of some sequences, so that every gradient in it is complete.

    With `rows`, dK and dV are complete only if the other rows have no gradient: see `confine`.
    """

    sequences: tuple[int, ...]
    kv_heads: tuple[int, ...]
    rows: int | None = None  # of each sequence, in runs that are spread evenly; None for all

    @classmethod
    def everything(cls, case: Case) -> Self:
        return cls(tuple(range(case.batch)), tuple(range(case.n_heads_kv)))

    @classmethod
    def affordable(cls, case: Case, device: torch.device, *, backward: bool) -> Self:
        """Everything where that is quick; else an even spread that holds the first and last."""
        limits = _CPU_LIMITS if computes_on_cpu(device) else _ACCELERATOR_LIMITS
        groups = cls._of_whole_groups(case, *limits, backward=backward)
        most = (limit * leeway for limit, leeway in zip(limits, _LEEWAY, strict=True))
        return groups._with_few_enough_rows(case, *most, backward=backward)

    @classmethod
    def of(cls, inputs: Inputs, *, backward: bool) -> Self:
        """As `affordable`, but with all that the gradient of a broadcast bias is summed over."""
        case, bias = inputs.case, inputs.tensors.get("bias")
        if backward and bias is not None and bias.shape != tensor_shapes(case)["bias"]:
            return cls.everything(case)
        return cls.affordable(case, inputs.device, backward=backward)

    @classmethod
    def _of_whole_groups(
        cls, case: Case, most_pairs: int, most_elements: int, *, backward: bool
    ) -> Self:
        width = case.d_head_v + backward * case.d_head
        shares = [  # of the limits, for one KV group of each sequence
            max(
                case.group_size * queries * keys / most_pairs,
                (case.group_size * queries + backward * case.seq_len_kv) * width / most_elements,
            )
            for queries, keys in case.lengths
        ]
        if sum(shares) * case.n_heads_kv <= 1:
            return cls.everything(case)
        groups = int(1 / max(shares))
        if backward and (case.sinks or case.bias in ("head", "relative")):
            sequences = set(range(case.batch))  # these gradients are sums over the batch
        else:
            sequences = set(_spread(case.batch, max(math.isqrt(groups), groups // case.n_heads_kv)))
            if case.kv_lens:
                sequences |= {shares.index(max(shares)), shares.index(min(shares))}
        return cls(tuple(sorted(sequences)), _spread(case.n_heads_kv, groups // len(sequences)))

    def _with_few_enough_rows(
        self, case: Case, most_pairs: int, most_elements: int, *, backward: bool
    ) -> Self:
        all_lengths, heads = case.lengths, len(self.heads(case))
        lengths = [all_lengths[b] for b in self.sequences]
        width = case.d_head_v + backward * case.d_head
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
        """The rows that are compared, of a sequence with this many. Its first and last are."""
        if self.rows is None or queries <= self.rows:
            return [range(queries)]
        length = self.rows // ROW_RUNS
        starts = (i * (queries - length) // (ROW_RUNS - 1) for i in range(ROW_RUNS))
        return [range(start, start + length) for start in starts]

    def confine(self, inputs: Inputs) -> Inputs:
        """`inputs`, with a `grad_out` of zero in the sampled heads' rows that are left out."""
        if self.rows is None:
            return inputs

        def confined(gradient: Tensor) -> Tensor:
            gradient, heads = gradient.clone(), self.heads(inputs.case)
            for b in self.sequences:
                block = inputs.query_rows(gradient, b)
                for before, after in itertools.pairwise(self.runs(block.shape[1])):
                    block[heads, before.stop : after.start] = 0
            return gradient

        grad_lse = None if inputs.grad_lse is None else confined(inputs.grad_lse)
        return dataclasses.replace(inputs, grad_out=confined(inputs.grad_out), grad_lse=grad_lse)

    def query_block(self, inputs: Inputs, tensor: Tensor, b: int) -> Tensor:
        """Sequence b's sampled [heads, rows, ...] of a tensor that is laid out like q."""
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
        """The sample's part of an answer: one [heads, positions, width] block a sequence."""
        case = inputs.case
        heads = self.heads(case)
        if name in ("dk", "dv"):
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
        """[rows, 3] on the CPU: the sequence, head and position of each row of `as_rows`."""
        heads = self.kv_heads if name in ("dk", "dv") else self.heads(case)
        is_by_query = name in ("out", "lse", "dq") or (name, case.bias) == ("dbias", "full")
        lengths = case.lengths

        def positions(b: int, block: Tensor) -> list[int]:
            runs = self.runs(lengths[b][0]) if is_by_query else [range(block.shape[1])]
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


def as_rows(blocks: list[Tensor]) -> Tensor:
    """[rows, width], in float64."""
    return torch.cat([block.flatten(0, 1) for block in blocks]).double()


def _spread(total: int, wanted: int) -> tuple[int, ...]:
    count = min(total, max(2, wanted))
    return tuple(round(i * (total - 1) / max(1, count - 1)) for i in range(count))
