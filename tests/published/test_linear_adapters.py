"""The backends of linear attention whose kernels are published in Triton, on those kernels."""

import pytest

from tests.helpers import cli
from tests.operators.backends.families import backends_of
from tests.operators.backends.linear.matrix import CASES, KNOWN_FAILURES, case, outcomes_with
from tests.operators.backends.matrix import faults, passed
from tests.operators.backends.stand_ins.folders import folder_of
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.linear.backend import keywords_used

pytestmark = pytest.mark.exhaustive

LIBRARIES = {
    name: library
    for library in ("fla", "vllm", "sglang", "mamba_ssm")
    for name in backends_of("linear")
    if name == library or name.startswith(f"{library}_")
}
PAIRS = [(name, variant) for name in LIBRARIES for variant in BACKENDS[name].claimed_variants]


def on_path(backend):
    return {"PYTHONPATH": str(folder_of(LIBRARIES[backend]))}


@pytest.mark.parametrize(("backend", "variant"), PAIRS)
def test_it_is_right_but_for_known_faults_and_runs_all_that_it_claims(backend, variant):
    found = outcomes_with(None, backend, variant, **on_path(backend))
    assert set(faults(found)) == KNOWN_FAILURES.get((backend, variant), set()), found
    right = [case(variant, **CASES[name][0]) for name in passed(found)]
    used = {keyword for each in right for keyword in keywords_used(each)}
    claimed = BACKENDS[backend].keywords - {"log_decay", "beta"}
    assert used >= claimed


def test_run_gives_verdicts_for_flas_kernels_and_keeps_the_rule_for_fwd_only(tmp_path):
    command = "--arch sm_90 --op linear_attention --variant mamba2 --seq-len 100 --bwd"
    done = cli(command, tmp_path, save=True, env=on_path("fla_chunk"), timeout=3600)
    assert done.code == 0, done.stdout + done.stderr
    assert done.row("fla_chunk")["accuracy"]["verdict"] == "pass"
    assert done.row("fla_recurrent")["stop"] == "fwd_only"


@pytest.mark.parametrize("variant", ["gdn", "kda", "gla", "mamba2", "delta"])
def test_named_flas_recurrent_kernels_have_their_backward_attempted(variant, tmp_path):
    command = f"--arch sm_90 --op linear_attention --variant {variant} --seq-len 8 --d-head 16"
    flags = "--bwd --only fla_recurrent"
    done = cli(f"{command} {flags}", tmp_path, save=True, env=on_path("fla_recurrent"), timeout=900)
    row = done.row("fla_recurrent")
    assert row["forced"]
    if variant in ("gdn", "kda"):
        assert (done.code, row["status"]) == (3, "error")
    else:
        assert (done.code, row["accuracy"]["verdict"]) == (0, "pass")
