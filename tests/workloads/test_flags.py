import json
import pickle
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.families.softmax.random_cases import random_case, serving_case
from tests.workloads.common import cases, ids, problems, refusal, workload
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.workloads.expand import operator_for
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.rerun import problem_flags


def test_comma_lists_are_swept_in_an_order_that_the_typing_does_not_change():
    expected = [f"b{b}-h4-s{s}-d64-bf16" for b in (2, 1) for s in (8, 16)]
    assert ids("--batch 2,1,2 --seq-len 8,16") == ids("--seq-len 8,16 --batch 2,1") == expected


@pytest.mark.parametrize(
    ("flags", "modes"),
    [
        ("", ["fwd"]),
        ("--bwd", ["bwd"]),
        ("--fwd-bwd", ["fwd_bwd"]),
        ("--fwd-no-grad", ["fwd_no_grad"]),
        ("--mode bwd --bwd", ["bwd"]),
        ("--mode fwd,FWD-BWD", ["fwd", "fwd_bwd"]),
    ],
)
def test_modes(flags, modes):
    assert [problem.mode for problem in problems(f"--seq-len 8 {flags}")] == modes


def test_dtypes_in_any_spelling():
    found = cases("--seq-len 8 --precision torch.bfloat16,half,FP32,bf16,float8_e4m3fn")
    assert [case.dtype for case in found] == ["bf16", "fp16", "fp32", "fp8"]
    assert cases("--op fp8_attention --dtype bypass")[0].dtype == "fp8"


def test_fp8_is_left_out_of_backward_modes_aloud(caplog):
    found = problems("--seq-len 8 --dtype bf16,fp8 --mode fwd,bwd")
    assert [(p.case.dtype, p.mode) for p in found] == [
        ("bf16", "fwd"),
        ("bf16", "bwd"),
        ("fp8", "fwd"),
    ]
    assert "fp8 has no backward" in caplog.text


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ("--input-id 2", [3, 4]),
        ("--num-inputs 2", [1, 2]),
        ("--input-id 1 --num-inputs 2", [2, 3]),
        ("--input-id 0,3", [1, 4]),
        ("--num-inputs 1 --mode fwd,bwd --op flash_attention,flex_attention", [1] * 4),
    ],
)
def test_input_ids_count_each_operators_cases(flags, lengths):
    assert [case.seq_len for case in cases(f"--seq-len 1,2,3,4 {flags}")] == lengths


def test_is_default_disregards_dtype_and_mode_only():
    assert workload("--dtype fp16 --bwd").is_default
    for flags in ("--op flash_attention", "--causal", "--batch 1", "--suite smoke", "--model x"):
        assert not workload(flags).is_default


def test_workloads_and_problems_cross_between_processes():
    flags = "--op varlen_attention --q-lens uniform,seed=2"
    for value in (workload(flags), problems(flags)):
        assert pickle.loads(pickle.dumps(value)) == value


def test_building_imports_no_torch():
    modules = "cli.parser", "cli.capture", "workloads.build"
    code = "".join(f"import tritonbench_attn.{module};" for module in modules)
    subprocess.run(
        [sys.executable, "-c", f"{code}import sys; sys.exit('torch' in sys.modules)"], check=True
    )


def test_a_distribution_is_pinned_by_its_seed_and_reaches_both_bounds():
    def lengths(spec, batch=5):
        return cases(f"--op varlen_attention --batch {batch} --seq-len 100 --q-lens {spec}")[
            0
        ].q_lens

    assert lengths("uniform") == lengths("uniform,seed=0") == (100, 76, 43, 26, 52)
    assert lengths("lognormal") == (100, 26, 11, 7, 13) != lengths("lognormal,seed=1")
    assert set(lengths("uniform,min=0", batch=2000)) == set(range(101))


MANY = ",".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--op flash_atention", "Did you mean 'flash_attention'"),
        ("--batch 0", "--batch: expected a whole number"),
        ("--seq-len=-4", "--seq-len: expected a whole number"),
        ("--seq-len 8,", "--seq-len: expected a whole number"),
        ("--seq-len 1.5", "--seq-len: expected a whole number"),
        ("--seq-len 4,096", "thousands separator"),
        ("--n-heads 8 --n-heads-kv 3", "multiple of n_heads_kv"),
        ("--window-size 5", "--window-size: expected LEFT,RIGHT"),
        ("--scale nan", "--scale: expected a finite number"),
        ("--dtype fp64", "unknown dtype"),
        ("--bwd --fwd-bwd", "--bwd and --fwd-bwd conflict"),
        ("--mode fwd --bwd", "conflict"),
        ("--mode back", "unknown mode"),
        ("--page-size 16", "does not take --page-size: use --op decoding_attention"),
        ("--op flash_attention,varlen_attention --bias full", "varlen_attention does not take"),
        ("--op fp8_attention --bwd", "fp8 has no backward"),
        ("--op fp8_attention --dtype bf16", "runs in fp8"),
        ("--input-id 2", "has inputs 0 to 1"),
        ("--num-inputs 0", "--num-inputs"),
        ("--kv-lens 3,4 --batch 5", "kv_lens has 2 entries"),
        ("--kv-lens 0,0", "above 0"),
        ("--kv-lens unifrom", "Did you mean 'uniform'"),
        ("--kv-lens uniform,max=3", "unknown setting"),
        ("--kv-lens uniform,min=900", "above the longest"),
        ("--kv-lens 999999999x1", "limit of 65,536"),
        ("--op varlen_attention --batch 999999999", "limit of 65,536"),
        (f"--batch {MANY} --seq-len {MANY} --d-head {MANY}", "the limit is 100,000"),
        (f"--op decoding_attention --batch 60000 --d-head {MANY}", "limit of 5,000,000"),
        ("--case {", "--case: line 1, column 2"),
        ("--case []", "expected an object"),
        ("""--case '{"batch": 1}'""", "missing required field `n_heads`"),
        ("""--case '{"causal": "false"}'""", "got `str` - at `$.causal`"),
        ("""--case '{"casual": true}'""", "Did you mean 'causal'"),
        ("--case {} --causal", "--causal conflicts with --case"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_flags_name_their_cause(flags, cause):
    assert cause in refusal(flags)


def test_the_flags_of_any_problem_rebuild_just_it_on_any_device():
    for seed in range(120):
        case = replace(random_case(seed), dtype=("bf16", "fp32", "fp16")[seed % 3])
        natural = operator_for(case.to_dict())
        for op in {natural, list(OPERATORS)[seed % 4]}:
            problem = Problem(op, case, list(Mode)[seed % 4])
            flags = problem_flags(problem)
            assert problems(shlex.join(flags)) == [problem], seed
            assert op != natural or "--case" not in flags, seed
            if not (case.mask_mod or case.score_mod):  # those are tried on the device
                assert problems(flags, on_cpu=False) == [problem], seed


def test_the_flags_of_a_served_case_rebuild_it():
    for case in map(serving_case, range(60)):
        problem = Problem(operator_for(case.to_dict()), case, Mode.FWD)
        flags = problem_flags(problem)
        assert problems(flags) == [problem] and "--case" not in flags, case.id


def test_a_tree_sets_the_queries_and_a_cache_dtype_is_swept():
    found = problems("--op decoding_attention --tree 2,3 --kv-dtype none,float8_e4m3fn,INT8")
    assert [(each.case.seq_len, each.case.kv_dtype) for each in found] == [
        (9, dtype) for dtype in (None, "fp8", "int8")
    ]


def test_the_flags_of_a_problem_are_those_a_person_would_type():
    typed = (
        "--op decoding_attention --batch 5 --n-heads 8 --n-heads-kv 1 --seq-len 1 --seq-len-kv 9 "
        "--d-head 128 --kv-lens 9,4x2 --causal --window-size=-1,0 --dtype bf16 --mode fwd"
    )
    assert shlex.join(problem_flags(*problems(typed))) == typed


def test_a_stored_case_picks_its_operator():
    (case,) = cases("--op varlen_attention")
    assert problems(["--case", json.dumps(case.to_dict())]) == problems("--op varlen_attention")
