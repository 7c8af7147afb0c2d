"""Quantised caches, a latent v, top-k, trees and chunks: right kernels pass, wrong ones fail."""

import json

import pytest

from tests.gate import served
from tests.gate.complete import Complete
from tests.gate.running import CPU, first, gate, problems_with
from tests.helpers import FAST, WITH_TESTS, cli
from tritonbench_attn import Case, UsageError
from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.workloads.workload import Workload

FEATURES = [
    ({"kv_dtype": "fp8"}, served.FirstSequencesScale, served.SwappedScales),
    ({"kv_dtype": "int8"}, served.FirstSequencesScale, served.SwappedScales),
    ({"v_from_k": True, "d_head_v": 32}, served.LastColumnsOfK, served.TakesVAsDense),
    ({"top_k": 64}, served.StopsAtTheFirstGap, served.FirstKKeys),
    ({"tree": (2, 2)}, served.FirstSequencesTree, served.TreeOnTheFirstKeys),
    ({"chunk_size": 48}, served.ChunkAsAWindow, served.ChunksFromTheFirstQuery),
]
WRONG = list(dict.fromkeys(kernel for _, *kernels in FEATURES for kernel in kernels))
DECODE = {"batch": 3, "n_heads": 4, "n_heads_kv": 2, "seq_len": 7, "seq_len_kv": 160, "d_head": 48}


def as_run_does(backend, case):
    workload = Workload(cases=(json.dumps(case.to_dict()),), modes=(Mode.FWD,))
    config = CheckConfig(workload=workload, probes=("cases",), trial=1, shrink=False)
    (row,) = drive(backend, CPU, config, [Problem("decoding_attention", case, Mode.FWD)]).rows()
    return row.verdict


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize(("fields", "wrong", "also_wrong"), FEATURES)
def test_a_run_tells_right_from_wrong(fields, wrong, also_wrong, page_size):
    case = Case.of(**DECODE, kv_lens=(150, 40, 100), page_size=page_size, causal=True, **fields)
    kernels = (served.Served, served.RoundsItsCache, wrong, also_wrong)
    verdicts = [as_run_does(served.backend(kernel), case) for kernel in kernels]
    assert verdicts == ["pass", "pass", "fail", "fail"]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [*WRONG, served.IndicesOverrideTheMask])
def test_the_gate_finds_each_fault_unprompted(kernel):
    assert first(gate(served.backend(kernel), "features", "serving").rows())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [served.Served, served.RoundsItsCache])
def test_right_kernels_pass_their_probe(kernel):
    assert problems_with(gate(served.backend(kernel), "serving").rows()) == []


@pytest.mark.slow
@pytest.mark.integration
def test_the_generated_trials_cover_every_pair_with_the_new_features():
    its_gate = gate(served.backend(served.RoundsItsCache), "combinations")
    rows, outline = list(its_gate.rows()), its_gate.plan
    assert problems_with(rows) == []
    assert {"kv_dtype", "v_from_k", "top_k", "tree"} <= {
        factor for factor, levels in outline.space.factors.items() if len(levels) > 1
    }
    reached, feasible = coverage_of("kernel", rows, outline, CheckConfig())["pairs"]
    assert reached == feasible


@pytest.mark.parametrize("declared", [{}, {"needs": ["v_from_k"]}])
def test_a_kernel_that_never_reads_v_is_given_latent_cases_and_the_gradient_of_k_is_whole(declared):
    rows = list(gate(served.backend(served.Latent, **declared), "causal", "gradients").rows())
    assert problems_with(rows) == []
    checked = [row for row in rows if row.verdict]
    assert all(row.case.v_from_k for row in checked)
    assert set(checked[0].accuracy["tensors"]) == {"out", "dq", "dk"}


def test_a_latent_kernel_that_drops_the_gradient_of_v_fails():
    class Detaches(served.Latent):
        def values(self, k, v):
            return super().values(k, v).detach()

    row = first(gate(served.backend(Detaches, needs=["v_from_k"]), "features").rows())
    assert row.accuracy["summary"].startswith("dk")


def test_a_kernel_for_deepseeks_dims_alone_is_checked():
    def only_deepseek(case, device):
        return None if (case.d_head, case.d_head_v) == (576, 512) else "576 and 512 only"

    backend = served.backend(
        served.Latent, needs=["v_from_k"], why_not=only_deepseek, fwd_only=True
    )
    rows = list(gate(backend, "empty").rows())
    assert problems_with(rows) == []


def test_a_kernel_that_needs_a_quantised_cache_is_credited_with_no_backward():
    rows = list(gate(served.backend(served.Served, needs=["k_descale"]), "training").rows())
    assert problems_with(rows) == []
    assert {(row.mode, row.case.kv_dtype) for row in rows if row.verdict} == {("fwd", "fp8")}


def test_two_descales_claim_an_fp8_cache_and_three_do_not():
    def claims(function, **declared):
        backend = make_backend(function, name="kernel", **declared)
        cases = {dtype: Case.of(**DECODE, kv_dtype=dtype) for dtype in ("fp8", "int8")}
        return [d for d, case in cases.items() if not unsupported_reasons(backend, case, CPU)]

    assert claims(served.Served()) == ["fp8"]
    assert claims(Complete()) == []
    assert claims(Complete(), kv_dtypes=["int8"]) == ["int8"]
    with pytest.raises(UsageError, match="must take k_descale and v_descale"):
        claims(lambda q, k, v: q, kv_dtypes=["fp8"])


@pytest.mark.slow
@pytest.mark.integration
def test_all_at_once_from_the_command_line(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.gate import served\nright, wrong = served.Served(), served.FirstKKeys()\n"
    )
    flags = (
        "--op decoding_attention --kernel mine.py:right --kernel mine.py:wrong --page-size 16 "
        "--kv-dtype fp8 --v-from-k --d-head 96 --d-head-v 64 --top-k 32 --tree 2,2 --chunk-size 64"
    )
    done = cli(f"{flags} {FAST} --device cpu", tmp_path, save=True, env=WITH_TESTS)
    assert done.code == 1, done.stderr
    right, wrong = done.row("right"), done.row("wrong")
    assert (right["accuracy"]["verdict"], wrong["accuracy"]["verdict"]) == ("pass", "fail")
    assert right["latency_ms"] > 0
    assert right["case_id"].endswith("chunk64-kv192_192-page16-fp8cache-latent-top32-tree2_2")
