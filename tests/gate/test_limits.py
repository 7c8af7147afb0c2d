"""Kernels that take only some cases are probed as hard as those allow, and told so."""

import pytest
import torch

from tests.gate import faulty, honest
from tests.gate.running import first, gate, problems_with
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.steps import Plan
from tritonbench_attn.problem import Mode
from tritonbench_attn.workloads.workload import Workload


def shortfall(rows, *modes):
    config = CheckConfig(workload=Workload(modes=modes))
    return coverage_of("kernel", list(rows), Plan([], ()), config)["shortfall"]


def test_declared_limits_are_honoured_without_losing_a_trial():
    limits = {"head_dims": [128], "seq_multiple": 128, "gqa": False, "dtypes": ["fp16"]}
    rows = list(gate(make_backend(honest.upcast, name="narrow", **limits), "causal").rows())
    assert not problems_with(rows) and {row.status for row in rows} == {"ok"}
    for case in (row.case for row in rows):
        assert (case.d_head, case.group_size, case.dtype) == (128, 1, "fp16")
        assert not any(length % 128 for pair in case.lengths for length in pair)
    relations = {
        (r.case.seq_len > r.case.seq_len_kv, r.case.seq_len < r.case.seq_len_kv) for r in rows
    }
    assert len(relations) == 3
    assert "no head dim 64" in rows[0].warnings


@pytest.mark.slow
def test_limits_that_are_only_raised_are_found():
    rows = list(gate(honest.limited, "window", "state").rows())
    rows = [row for row in rows if "does not claim" not in (row.reason or "")]
    assert not problems_with(rows) and {row.status for row in rows} == {"ok"}
    assert all(row.case.window for row in rows if row.probe == "window")
    assert any("no grouped heads" in warning for warning in rows[0].warnings)


@pytest.mark.parametrize(
    ("kernel", "probe"),
    [(faulty.BackwardWindowOneWider(128), "window"), (faulty.ClampsLogits(), "large_logits")],
)
def test_limits_do_not_hide_a_fault(kernel, probe):
    assert first(gate(honest.with_limits(kernel), probe).rows())


def test_a_decode_kernel_keeps_its_keys():
    def attention(q, k, v, *, causal=False, kv_lens=None):
        if q.shape[2] > 1:
            raise NotImplementedError("one query only")
        return honest.upcast(q, k, v, causal=causal, kv_lens=kv_lens)

    rows = list(gate(attention, "causal").rows())
    assert not problems_with(rows)
    assert {row.case.seq_len for row in rows} == {1} and rows[0].case.seq_len_kv == 300


@pytest.mark.slow
def test_a_refused_backward_leaves_the_forward_checked():
    rows = [row for row in gate(refuses_backward, "negative_logits").rows() if row.status == "ok"]
    assert shortfall(rows) is None
    assert shortfall(rows, Mode.BWD) == "no backward was checked of kernel"
    assert rows and {row.mode for row in rows} == {"fwd_no_grad"}
    assert "no backward: NotImplementedError: inference only" in rows[0].warnings


def test_what_is_tried_but_not_claimed_may_be_turned_down_in_any_way():
    def attention(q, k, v, *, causal=False):
        assert q.dtype != torch.float32 and q.shape[3] == v.shape[3]
        return honest.upcast(q, k, v, causal=causal)

    assert {row.status for row in gate(attention, "fp32", dtypes=("fp32",)).rows()} == {"skipped"}
    (row,) = gate(attention, "head_dims", trial=23).rows()
    assert row.status == "skipped" and "not claimed" in row.reason


def test_an_error_on_a_claimed_case_is_a_failure():
    def attention(q, k, v):
        assert q.shape[2] % 64 == 0, "whole tiles only"
        return honest.upcast(q, k, v)

    row = first(gate(attention, "features").rows())
    assert row.status == "error" and "whole tiles only" in row.reason
    assert "raised at:" in row.accuracy["explanation"] and __file__ in row.accuracy["explanation"]


def without_backward(q, k, v):
    return honest.upcast(q, k, v).detach()


def refuses_backward(q, k, v):
    if q.requires_grad:
        raise NotImplementedError("inference only")
    return honest.upcast(q, k, v)


@pytest.mark.parametrize(
    ("function", "options", "status", "verdict", "mode"),
    [
        (without_backward, {"named": True}, "ok", "pass", "fwd"),
        (without_backward, {"modes": (Mode.BWD,)}, "skipped", None, "fwd"),
        (without_backward, {"modes": (Mode.BWD,), "named": True}, "error", None, "bwd"),
        (refuses_backward, {"modes": (Mode.BWD,), "named": True}, "error", None, "bwd"),
        (honest.upcast, {"modes": (Mode.FWD_BWD,), "named": True}, "ok", "pass", "fwd_bwd"),
    ],
)
def test_the_selection_rule(function, options, status, verdict, mode):
    backend = make_backend(function, name="decode", fwd_only=True)
    row = next(gate(backend, "features", **options).rows())
    assert (row.status, row.verdict, row.forced) == (status, verdict, "bwd" in mode)
    assert row.mode == mode or status == "skipped"
    assert status == "ok" or "fwd_only" in row.reason


def test_an_undeclared_kernel_claims_a_backward():
    assert "--mode fwd" in first(gate(without_backward, "features").rows()).accuracy["explanation"]
