"""Gradients under dropout and through the LSE, state without gradients, and fp8 claims."""

import dataclasses

import pytest
import torch

from tests.gate import honest
from tests.gate.complete import Complete
from tests.gate.running import CPU, first, gate
from tests.gate.test_hardware_rounding import as_run
from tritonbench_attn import check
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.trials.recipes import draw, typical
from tritonbench_attn.families.softmax.trials.trial import packed, shape
from tritonbench_attn.problem import Mode


class NoDqWithDropout(Complete):
    def logits(self, s, k):
        s.q = s.q * 0 + s.q.detach() if s.dropout_p else s.q
        return super().logits(s, k)


class UndroppedDp(Complete):
    """dV is right, while dS is computed as if nothing had been dropped."""

    def drop(self, s, weights):
        return super().drop(s, weights).detach() + (weights - weights.detach())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [NoDqWithDropout(), UndroppedDp(), honest.complete], ids=type)
@pytest.mark.parametrize(
    "case",
    [
        shape(50, 70, batch=2, causal=True, dropout=0.2),
        shape(300, 400, heads=(6, 2), dim=16, dropout=0.2),  # read from dV, on some of the rows
        packed((40, 200), (0, 3), (70, 33), dim=16, dropout=0.5),
        shape(3, 70, kv_lens=(70, 9), page_size=16, sinks=True, dropout=0.1),
    ],
    ids=lambda case: case.id,
)
def test_gradients_under_dropout_are_exact(kernel, case):
    outcome = as_run(kernel, case, Mode.BWD)
    if kernel is honest.complete:
        assert outcome.verdict == "pass" and "exactly on the weights" in outcome.checked.text
    else:
        assert outcome.verdict == "fail" and "dq" in outcome.summary


def test_the_dropout_probe_checks_gradients_too():
    assert "dq" in first(gate(NoDqWithDropout(), "dropout").rows()).accuracy["summary"]


def test_dropout_that_no_seed_brings_back_is_said_to_be_unchecked():
    own = torch.Generator().manual_seed(0)

    class OwnGenerator(Complete):
        def drop(self, s, weights):
            kept = torch.rand(weights.shape, generator=own) >= s.dropout_p
            return weights * kept / (1 - s.dropout_p)

    (row,) = gate(OwnGenerator(), "dropout", trial=3).rows()
    assert row.verdict == "pass" and "gradients under dropout" in row.unchecked


class DropsLseGradient(Complete):
    def store(self, s, out, lse):
        return out, lse.detach() + 0 * out[..., 0]


class LseGradientSkipsSinks(Complete):
    def store(self, s, out, lse):
        s.sinks = None if s.sinks is None else s.sinks.detach()
        return out, lse if s.sinks is None else Complete().attend(s)[1]


@pytest.mark.parametrize(
    ("kernel", "tensor"), [(DropsLseGradient(), "dq"), (LseGradientSkipsSinks(), "dsinks")]
)
def test_a_wrong_gradient_through_the_lse_fails(kernel, tensor):
    summary = first(gate(kernel, "lse").rows()).accuracy["summary"]
    assert summary.startswith(f"with a loss that uses the log-sum-exp: {tensor}")


def test_an_lse_without_a_gradient_is_reported_and_passes():
    says = "not checked: a gradient through its log-sum-exp"
    assert says in check(honest.tiled_64, device="cpu", probes=["lse"])
    assert says not in check(honest.complete, device="cpu", probes=["lse"])


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_the_gradient_of_a_broadcast_bias_is_summed(axes):
    inputs = draw(typical, shape(9, 20, batch=3, heads=(4, 2), causal=True, bias="full"), CPU, 0)
    bias = inputs.tensors["bias"][tuple(slice(1 if n in axes else None) for n in range(3))]
    inputs = inputs.with_tensors(bias=bias)
    backend = make_backend(honest.complete, name="kernel")
    answer = Binding(backend, inputs.clone(), inputs.learnable).run(backward=True)
    oracle = Oracle(inputs, backward=True)
    assert {finding.verdict for finding in oracle.judge(answer)} == {"pass"}
    assert oracle.judge({"dbias": answer["dbias"].roll(1, 3)})[0].verdict == "fail"


def test_an_output_that_is_reused_only_in_inference_fails():
    buffers = {}

    def attention(q, k, v):
        out = honest.upcast(q, k, v)
        return (
            out if out.requires_grad else buffers.setdefault((out.shape, out.dtype), out).copy_(out)
        )

    row = first(gate(attention, "state").rows())
    assert row.mode == "fwd_no_grad" and "before any answer is read" in row.accuracy["summary"]


def test_a_page_table_that_is_cached_by_its_address_fails():
    class KeepsItsTable(Complete):
        kept = None

        def begin(self, call):
            if call.page_table is not None:
                if self.kept is None or self.kept[0].data_ptr() != call.page_table.data_ptr():
                    self.kept = call.page_table, call.page_table.clone()
                call.page_table = self.kept[1]

    assert "pages moved" in first(gate(KeepsItsTable(), "state").rows()).accuracy["summary"]


def test_naming_the_descales_claims_fp8_unless_dtypes_are_declared():
    backend = make_backend(honest.complete, name="kernel")
    assert backend.claimed_dtypes == ("bf16", "fp16", "fp8")
    assert dataclasses.replace(backend, dtypes=["bf16"]).claimed_dtypes == ("bf16",)
    assert {row.verdict for row in gate(backend, "fp8").rows()} == {"pass"}
