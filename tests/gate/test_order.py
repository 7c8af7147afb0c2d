"""A step's rows depend on the kernel, the step and the seed, and not on what ran before it."""

import pickle
import random

import pytest
import torch
import triton

from tests.gate import autotuned, honest
from tests.gate.running import gate
from tritonbench_attn.families.softmax.backend import make_backend

PROBES = ("heads", "window", "state", "strides", "dropout", "combinations")


def fussy(q, k, v, *, causal=False, window=None):
    """It has what a gate could learn from: limits that only raising shows, and two faults."""
    if q.shape[3] > 128 or (causal and window):
        raise NotImplementedError("not this")
    if q.requires_grad and q.shape[3] != 64:
        raise NotImplementedError("no backward")
    if q.shape[1] > 6:
        raise ValueError("too many heads")
    out = honest.upcast(q, k, v, causal=causal, window=window)
    return out * 1.5 if q.dtype == torch.float16 and k.shape[2] > 200 else out


def rows_in_two_orders(kernel, *probes, most):
    first, second = gate(kernel, *probes, seed=5), gate(kernel, *probes, seed=5)
    steps = [step for step in first.plan.steps if step.number <= most]
    shuffled = random.Random(0).sample(pickle.loads(pickle.dumps(steps)), len(steps))
    assert shuffled != steps
    return {step: first.run(step) for step in steps}, {step: second.run(step) for step in shuffled}


@pytest.mark.slow
@pytest.mark.integration
def test_shuffled_trials_give_the_same_rows():
    in_order, shuffled = rows_in_two_orders(fussy, *PROBES, most=60)
    assert in_order == shuffled
    rows = [row for of_step in in_order.values() for row in of_step]
    assert {row.probe for row in rows} >= {"heads", "state", "combinations"}
    assert {("ok", "pass"), ("ok", "fail"), ("error", "fail")} <= {
        (row.status, row.verdict) for row in rows
    }
    assert any(row.warnings for row in rows)  # some were moved inside its limits


@pytest.mark.slow
@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")
def test_an_autotuners_configuration_does_not_depend_on_the_order():
    function, limits = autotuned.with_fault(*autotuned.KERNELS["one_bad_tile"])
    in_order, shuffled = rows_in_two_orders(make_backend(function, **limits), "causal", most=5)
    assert in_order == shuffled
    assert len({tuple(row.autotuned) for rows in in_order.values() for row in rows}) > 1
