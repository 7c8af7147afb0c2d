import json

import pytest

from tests.workloads.common import cases, ids, problems, refusal
from tritonbench_attn import Case, UsageError, register_operator
from tritonbench_attn.workloads.case_options import OPTIONS
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.rerun import problem_flags

MODS = """
import torch
table = torch.zeros(8)
def even(b, h, row, key): return (row + key) % 2 == 0
def double(score, b, h, row, key): return 2 * score
def branches(b, h, row, key): return True if row > key else False
def counts(b, h, row, key): return row - key
def short_table(score, b, h, row, key): return score + table[key]
def pair(b, h, row, key): return row > key, row > key
"""


@pytest.fixture
def mods(tmp_path):
    (path := tmp_path / "mods.py").write_text(MODS)
    return path


@pytest.fixture(autouse=True)
def _forget_operators():
    before = dict(OPERATORS)
    yield
    OPERATORS.clear()
    OPERATORS.update(before)


def test_defaults_are_small_on_a_cpu():
    for op in OPERATORS:
        found = cases(f"--op {op}")
        assert len(found) <= 2 and all(c.seq_len_kv <= 256 and c.n_heads <= 8 for c in found)


@pytest.mark.parametrize(
    ("op", "first", "count"),
    [
        ("flash_attention", "b4-h48-s128-d64-bf16", 7),
        ("flex_attention", "b8-h16-s128-d128-bf16", 8),
        ("fp8_attention", "b4-h48-s128-d64-fp8", 8),
        ("decoding_attention", "b16-h8x1-s1x8192-d128-bf16-causal-kv4096to4096", 4),
    ],
)
def test_defaults_on_a_gpu_are_tritonbenchs(op, first, count):
    found = ids(f"--op {op}", on_cpu=False)
    assert (found[0].partition(".")[0], len(found)) == (first, count)


def test_every_flag_has_an_operator_that_takes_it_and_the_reverse():
    assert {name for op in OPERATORS.values() for name in op.options} == set(OPTIONS)


FLEX, DECODE, VARLEN = (f"--op {name}_attention" for name in ("flex", "decoding", "varlen"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kv-lens 5,9", ["b2-h4-s9-d64-bf16-kv5_9"]),
        ("--kv-lens 5,9 --seq-len 12", ["b2-h4-s12-d64-bf16-kv5_9"]),
        (f"{FLEX} --doc-lens 3,4", ["b1-h2-s7-d64-bf16-docs3_4"]),
        (f"{FLEX} --prefix-length 9", ["b1-h2-s256-d64-bf16-prefix9"]),
        (f"{FLEX} --decoding --mod-type causal", ["b1-h2-s1x256-d64-bf16-causal"]),
        (f"{FLEX} --mod-type softcap --softcap 5", ["b1-h2-s256-d64-bf16-causal-cap5"]),
        (
            f"{FLEX} --mod-type rel --sliding-window-size 7",
            ["b1-h2-s256-d64-bf16-win7_0-relativebias"],
        ),
        (
            f"{FLEX} --mod-type causal,sliding_window --sliding-window-size 7",
            ["b1-h2-s256-d64-bf16-causal", "b1-h2-s256-d64-bf16-causal-win7_0"],
        ),
        (f"{DECODE} --seq-len-kv 100", ["b2-h8x1-s1x256-d128-bf16-causal-kv100_100"]),
        (f"{DECODE} --seq-len-kv 999 --no-causal", ["b2-h8x1-s1x999-d128-bf16-kv999_999"]),
        (f"{DECODE} --kv-lens 9,0 --seq-len 4", ["b2-h8x1-s4x9-d128-bf16-causal-kv9_0"]),
        (
            f"{DECODE} --q-lens 7,2x1 --kv-lens 9,5,3 --max-len-kv 16 --page-size 4",
            ["b3-h8x1-s7x16-d128-bf16-causal-q7_1_1-kv9_5_3-page4"],
        ),
        (f"{VARLEN} --q-lens 5,0,9", ["b3-h4-s9-d64-bf16-q5_0_9-kv5_0_9-packed"]),
        (f"{VARLEN} --kv-lens 5,9", ["b2-h4-s9-d64-bf16-q5_9-kv5_9-packed"]),
        (f"{VARLEN} --q-lens 1,2 --kv-lens 5,9", ["b2-h4-s2x9-d64-bf16-q1_2-kv5_9-packed"]),
        (
            f"{VARLEN} --batch 2 --seq-len 4 --seq-len-kv 8",
            ["b2-h4-s4x8-d64-bf16-q4_2-kv8_4-packed"],
        ),
    ],
)
def test_an_operators_flags(flags, expected):
    assert ids(flags) == expected


def test_all_flex_variants_differ():
    assert len(cases(f"{FLEX} --mod-type all")) == 9
    assert "document_mask" not in [c.label for c in cases(f"{FLEX} --mod-type all --decoding")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{FLEX} --mod-type casual", "unknown --mod-type 'casual'"),
        (f"{FLEX} --mod-type causal --no-causal", "sets causal to True"),
        (f"{FLEX} --mod-type document_mask --decoding", "--mod-type document_mask"),
        (f"{FLEX} --sliding-window-size 3 --window-size 3,0", "conflict"),
        (f"{FLEX} --doc-lens 3,4 --seq-len 8", "add up"),
        (f"{DECODE} --seq-len-kv 64 --max-len-kv 32", "cannot hold 64 keys"),
        (f"{DECODE} --seq-len-kv 8 --kv-lens 9", "at most --seq-len-kv"),
        (f"{VARLEN} --q-lens 3,4 --seq-len 8", "longest of q_lens"),
    ],
)
def test_an_operator_refuses_flags_that_disagree(flags, cause):
    assert cause in refusal(flags)


def test_a_users_functions_are_part_of_the_case(mods):
    flags = f"{FLEX} --mask-mod {mods}:even --score-mod {mods}:double --causal"
    (problem,) = problems(flags)
    assert problem.case.causal and problem.case.score_mod.location == f"{mods}:double"
    assert problems(problem_flags(problem)) == [problem]


@pytest.mark.parametrize(
    ("flag", "function", "cause"),
    [
        ("--mask-mod", "evne", "Did you mean 'even'"),
        ("--mask-mod", "double", "fails as a mask_mod(b, h, q_idx, kv_idx)"),
        ("--mask-mod", "branches", "fails as a mask_mod"),
        ("--mask-mod", "counts", "returns one boolean, not torch.int64"),
        ("--mask-mod", "pair", "returns one tensor"),
        ("--score-mod", "short_table", "out of bounds"),
    ],
)
def test_a_broken_function_is_refused_before_anything_runs(mods, flag, function, cause):
    assert cause in refusal(f"{FLEX} {flag} {mods}:{function}")


def test_a_stored_case_is_refused_once_its_function_has_changed(mods):
    (problem,) = problems(f"{FLEX} --mask-mod {mods}:even")
    stored = json.dumps(problem.case.to_dict()).replace(problem.case.mask_mod.digest, "0" * 12)
    assert "has changed" in refusal(["--case", stored])


def test_a_plugins_operator_takes_the_flags_that_it_names():
    @register_operator(defaults={"frames": [1, 2]}, cpu_defaults={"n_heads": 2}, headline="gbps")
    def video(*, n_heads, frames, d_head=32):
        """Patches of some frames."""
        yield Case.of(batch=1, n_heads=n_heads, seq_len=16 * frames, d_head=d_head)

    assert OPERATORS["video"].description == "Patches of some frames."
    found = problems("--op video --d-head 8 --dtype fp16")
    assert [p.case.id for p in found] == ["b1-h2-s16-d8-fp16", "b1-h2-s32-d8-fp16"]
    assert problems(problem_flags(found[1])) == found[1:]
    assert "video does not take --causal" in refusal("--op video --causal")
    with pytest.raises(UsageError, match="video needs --n-heads"):
        problems("--op video", on_cpu=False)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: [1 / 0], "ZeroDivisionError"),
        (lambda: [{}], "must yield Cases"),
        (list, "no cases"),
    ],
)
def test_a_broken_operator_gets_one_message(function, cause):
    register_operator(name="broken")(lambda: function())
    assert cause in refusal("--op broken")


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"name": "flash_attention"}, "already"),
        ({"name": "a,b"}, "letters"),
        ({"name": "x", "headline": "flops"}, "unknown headline"),
        ({"name": "x", "defaults": {"bacth": 1}}, "Did you mean 'batch'"),
    ],
)
def test_a_bad_declaration_is_refused(declared, cause):
    with pytest.raises(UsageError, match=cause):
        register_operator(**declared)(lambda batch: [])
