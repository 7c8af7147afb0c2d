"""A pass says how much was checked, and there is a floor under that."""

import pytest
import torch

from tests.gate import honest
from tests.gate.running import first, gate
from tests.helpers import cli
from tritonbench_attn import check
from tritonbench_attn.cli.main import main
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.steps import Plan
from tritonbench_attn.problem import Mode
from tritonbench_attn.workloads.workload import Workload


def covered(kernel, *probes, modes=()):
    running = gate(kernel, *probes, modes=modes, dtypes=("bf16",))
    config = CheckConfig(workload=Workload(modes=modes))
    return coverage_of("kernel", list(running.rows()), running.plan, config)


def only_two_rows(error):
    def attention(q, k, v):
        if q.shape[2] != 2:
            raise error
        return honest.upcast(q, k, v)

    return attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "how"),
    [
        (only_two_rows(NotImplementedError), "it declined"),
        (only_two_rows(torch.OutOfMemoryError), "it ran out of memory on"),
        (make_backend(honest.upcast, why_not=lambda c, _: c.seq_len != 2 and "no"), "it declined"),
    ],
    ids=["raised", "oom", "declared"],
)
def test_a_kernel_that_escapes_most_trials_does_not_pass(kernel, how):
    coverage = covered(kernel, "lengths")
    assert coverage["checked"] and how in coverage["shortfall"]


@pytest.mark.slow
def test_unclaimed_features_and_honest_limits_cost_nothing():
    def plain(q, k, v):
        return honest.upcast(q, k, v)

    limits = {"head_dims": [128], "seq_multiple": 64, "gqa": False, "unequal_lengths": False}
    for kernel in (plain, make_backend(plain, **limits)):
        coverage = covered(kernel, "features", "window", "masks", "packed", "cache", "gradients")
        assert (coverage["declined"], coverage["shortfall"]) == (0, None)


@pytest.mark.slow
def test_a_kernel_may_take_one_of_the_two_dtypes():
    def attention(q, k, v):
        if q.dtype != torch.float16:
            raise NotImplementedError("fp16 only")
        return honest.upcast(q, k, v)

    rows = list(gate(attention, "training", "negative_logits").rows())
    coverage = coverage_of("kernel", rows, Plan([], ()), CheckConfig())
    assert (coverage["shortfall"], coverage["unclaimed"]) == (None, ["bf16"])


@pytest.mark.slow
@pytest.mark.integration
def test_a_backward_that_was_asked_for_must_mostly_run():
    def attention(q, k, v):
        if q.requires_grad and q.shape[2] != 2:
            raise NotImplementedError("inference only")
        return honest.upcast(q, k, v)

    assert covered(attention, "lengths")["shortfall"] is None
    for modes in ((Mode.BWD,), (Mode.FWD_NO_GRAD, Mode.BWD)):
        assert (
            "backward ran in only 1 of" in covered(attention, "lengths", modes=modes)["shortfall"]
        )


@pytest.mark.slow
@pytest.mark.integration
def test_the_python_function_has_the_same_floor():
    with pytest.raises(AssertionError, match=r"(?s)too little was checked.*INCOMPLETE"):
        check(only_two_rows(NotImplementedError), device="cpu", probes=["lengths"])


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        return out.clone()


@pytest.mark.parametrize(
    "last_step",
    [lambda out: out.to_sparse().cumsum(0), NoBackward.apply, torch.nn.Module()],
    ids=["compiled", "in the backward", "python"],
)
def test_torchs_own_not_implemented_error_is_a_failure(last_step):
    row = first(gate(lambda q, k, v: last_step(honest.upcast(q, k, v)), "features").rows())
    assert row.status == "error" and row.reason.startswith("NotImplementedError")


@pytest.mark.slow
@pytest.mark.integration
def test_the_results_file_holds_the_coverage_and_reports_show_it(tmp_path, capsys):
    (tmp_path / "k.py").write_text(
        "import torch\n"
        "def shy(q, k, v):\n"
        "    if q.shape[2] != 2:\n"
        "        raise NotImplementedError\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)\n"
    )
    flags = "--kernel k.py:shy --probe lengths --dtype bf16 --device cpu --save r.jsonl"
    done = cli(f"check {flags}", tmp_path)
    assert done.code == 3 and "shy: INCOMPLETE" in done.stdout
    for name in ("table", "markdown", "html", "junit"):
        assert main(["report", str(tmp_path / "r.jsonl"), "--format", name]) == 0
        shown = capsys.readouterr().out
        assert "shy: 1 of " in shown and "too little was checked of shy" in shown
    junitparser = pytest.importorskip("junitparser")
    assert junitparser.JUnitXml.fromstring(shown.encode()).errors == 1


def test_a_gate_that_stops_inside_its_last_probe_is_incomplete():
    running = gate(honest.upcast, "negative_logits")
    rows = list(running.rows())
    assert coverage_of("kernel", rows, running.plan, CheckConfig())["shortfall"] is None
    early = [row for row in rows if row.trial < 3]
    shortfall = coverage_of("kernel", early, running.plan, CheckConfig())["shortfall"]
    assert shortfall.endswith("the gate stopped with 2 trials to go")


def test_a_users_kernel_gets_every_trial_whatever_its_name():
    backend = make_backend(lambda q, k, v: honest.upcast(q, k, v), name="flex_attention")
    assert not any(step.obstacle for step in gate(backend, "head_dims").plan.steps)
