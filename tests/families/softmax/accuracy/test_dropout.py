import math

import pytest
import torch

from tritonbench_attn.families.softmax.accuracy.dropout import judge_dropout
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.verify.finding import worst_finding

CASE = Case(2, 4, 4, 96, 96, 32, 32, causal=True)


def answer(inputs, p, *, rescales=True, same_mask=True):
    q, k, v = (inputs.tensors[name].float().requires_grad_() for name in "qkv")
    hidden = torch.ones(q.shape[2], k.shape[2]).triu(1).bool()
    weights = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(hidden, -math.inf).softmax(-1)

    def attend():
        kept = weights * (torch.rand_like(weights) >= p)
        return (kept / (1 - p) if rescales else kept) @ v

    out = attend()
    gradients = torch.autograd.grad(
        out if same_mask else attend(), (q, k, v), inputs.grad_out.float()
    )
    named = zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True)
    return {name: tensor.detach().bfloat16() for name, tensor in named}


@pytest.mark.parametrize("case", [CASE, Case(1, 1, 1, 3, 3, 8, 8, causal=True)])
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_honest_dropout_passes(case, p):
    oracle = Oracle(make_inputs(case, "cpu"), backward=True)
    for seed in range(15):
        torch.manual_seed(seed)
        worst = worst_finding(judge_dropout(oracle, answer(oracle.inputs, p), p))
        assert worst.verdict == "pass", worst.summary


@pytest.mark.parametrize(
    ("p", "fault", "because"),
    [
        (0.0, {}, "the noise is"),
        (0.4, {}, "the noise is"),
        (0.2, {"rescales": False}, "on average"),
        (0.2, {"same_mask": False}, "the backward drops other weights"),
    ],
)
def test_each_fault_is_caught(p, fault, because):
    torch.manual_seed(0)
    oracle = Oracle(make_inputs(CASE, "cpu"), backward=True)
    worst = worst_finding(judge_dropout(oracle, answer(oracle.inputs, p, **fault), 0.2))
    assert worst.verdict == "fail" and because in worst.summary
