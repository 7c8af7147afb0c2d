"""Block-sparse attention: its table, its counts, and the faults that the gate must find in it."""

import math

import pytest
import torch

from tests.gate.running import first, gate, problems_with
from tritonbench_attn import Case, UsageError
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.counts import count_work
from tritonbench_attn.families.softmax.inputs import make_inputs


class BlockSparse:
    def __call__(self, q, k, v, *, causal=False, block_mask=None, block_size=None):
        queries, keys = q.shape[2], k.shape[2]
        keep = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        self.below = keep = keep.tril(keys - queries) if causal else keep
        if block_mask is not None:
            rows, columns = (torch.arange(n, device=q.device) for n in (queries, keys))
            keep = self.masked(keep, self.table(block_mask), rows[:, None], columns, block_size)
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q.float() @ k.mT / math.sqrt(q.shape[3])
        return (self.weights(scores, keep) @ v).to(q.dtype)

    def table(self, table):
        return table

    def masked(self, keep, table, rows, columns, size):
        return keep & table[:, :, rows // size, columns // size]

    def weights(self, scores, keep):
        return scores.masked_fill(~keep, -1e30).softmax(3) * keep


class FirstHeadsTable(BlockSparse):
    def table(self, table):
        return table[:, :1]


class FirstSequencesTable(BlockSparse):
    def table(self, table):
        return table[:1]


class AlwaysKeepsTheDiagonal(BlockSparse):
    def table(self, table):
        return table | torch.eye(*table.shape[2:], dtype=torch.bool)


class ListsOnly256Blocks(BlockSparse):
    def table(self, table):
        return table & (torch.arange(table.shape[3]) < 256)


class OneKeyOver(BlockSparse):
    def masked(self, keep, table, rows, columns, size):
        return super().masked(keep, table, rows, (columns - 1).clamp(min=0), size)


class KeptBlocksAreFull(BlockSparse):
    def masked(self, keep, *blocks):
        return super().masked(torch.ones_like(keep), *blocks)


class EmptyRowsAreUniform(BlockSparse):
    def weights(self, scores, keep):
        return scores.masked_fill(~keep, -1e30).softmax(3) * self.below.any(1, keepdim=True)


class DenseBackward(BlockSparse):
    def weights(self, scores, keep):
        dense = super().weights(scores, self.below)
        return super().weights(scores, keep).detach() + dense - dense.detach()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [BlockSparse(), "aten"])
def test_an_honest_kernel_passes(kernel):
    assert not problems_with(gate(kernel, "blocks").rows(), ("pass", "imprecise"))


@pytest.mark.slow
@pytest.mark.parametrize("faulty", BlockSparse.__subclasses__())
def test_a_fault_in_the_table_is_found(faulty):
    assert first(gate(faulty(), "blocks").rows())


def test_generated_trials_cross_blocks_with_the_other_claims():
    steps = gate(BlockSparse(), "combinations").plan.steps
    sparse = [step.case for step in steps if step.case.block_size]
    assert {case.causal for case in sparse} == {True, False}
    assert {16, 64, 128} <= {case.block_size for case in sparse}


def test_only_both_keywords_are_a_claim():
    assert not make_backend(lambda q, k, v, block_mask=None: q).keywords
    assert not make_backend(lambda q, k, v, block_size=None: q).keywords
    both = make_backend(lambda q, k, v, block_mask=None, block_size=128: q)
    assert both.keywords == {"block_mask", "block_size"}


def test_the_table_has_the_density_and_the_sharing_that_were_asked_for():
    def table(**fields):
        case = Case(2, 4, 2, 500, 500, 8, 8, block_size=64, block_density=0.25, **fields)
        return make_inputs(case, "cpu").tensors["block_mask"]

    own, group, shared = table(), table(block_sharing="group"), table(block_sharing="all")
    assert own.shape == (2, 4, 8, 8) and (own.sum(3) == 2).all()
    assert own.diagonal(dim1=2, dim2=3).all()
    assert not own[:, 0].equal(own[:, 1])
    assert group[:, 0].equal(group[:, 1]) and not group[:, 1].equal(group[:, 2])
    assert (shared == shared[:1, :1]).all()


def test_only_the_kept_pairs_are_counted():
    dense = count_work(Case(2, 4, 4, 512, 512, 8, 8))
    sparse = count_work(Case(2, 4, 4, 512, 512, 8, 8, block_size=64, block_density=0.25))
    assert sparse.pairs * 4 == dense.pairs


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_density": 0.5}, "need block_size"),
        ({"block_size": 8, "block_density": 0.0}, "above 0 and at most 1"),
        ({"block_size": 8, "block_density": 25}, "above 0 and at most 1"),
        ({"block_size": 8, "block_sharing": "heads"}, "unknown block_sharing"),
        ({"block_size": 8, "kv_lens": (16,), "page_size": 4}, "no block mask"),
    ],
)
def test_an_impossible_block_mask_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        Case(1, 1, 1, 16, 16, 8, 8, **fields)
