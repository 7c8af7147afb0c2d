import pytest

from tests.workloads.common import cases, ids, problems, refusal
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.suites import shipped_suites


@pytest.mark.parametrize("name", ["smoke", "nightly", "fa3_paper", "llm_decode"])
def test_a_shipped_suite_is_the_same_on_every_device(name):
    assert name in shipped_suites()
    assert problems(f"--suite {name}") == problems(f"--suite {name}", on_cpu=False)


@pytest.mark.parametrize("name", ["smoke", "nightly"])
def test_every_operator_is_covered(name):
    assert {problem.op for problem in problems(f"--suite {name}")} == set(OPERATORS)


def test_the_fa3_grid_holds_tokens_and_width_constant():
    found = set(cases("--suite fa3_paper"))
    assert len(found) == 3 * 6 * 2
    assert {(c.batch * c.seq_len, c.n_heads * c.d_head) for c in found} == {(16384, 2048)}


def test_llm_decode_has_every_feature_of_serving():
    found = cases("--suite llm_decode")
    for feature in ("kv_dtype", "v_from_k", "top_k", "tree", "chunk_size"):
        assert any(getattr(case, feature) and case.page_size for case in found), feature


def test_op_picks_entries_and_other_flags_replace_their_values():
    (problem,) = problems("--suite smoke --op flash_attention --seq-len 8 --dtype fp16 --fwd-bwd")
    assert (problem.case.id, problem.mode) == ("b1-h4x2-s8-d64-fp16-causal", "fwd_bwd")
    assert "no cases" in refusal("--suite fa3_paper --op fp8_attention")


def test_a_users_suite_has_defaults_models_and_labels(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_head": 2, "n_embd": 16}')
    (suite := tmp_path / "mine.yaml").write_text(
        "defaults: {batch: 3, seq-len: 4}\n"
        "cases:\n"
        "  - {model: config.json, label: mine}\n"
        "  - {n_heads: 1, d_head: 8, batch: [1, 2], precision: float16}\n"
    )
    flags = f"--suite {suite}"
    assert ids(flags) == ["b3-h2-s4-d8-bf16-causal", "b1-h1-s4-d8-fp16", "b2-h1-s4-d8-fp16"]
    assert cases(flags)[0].label.startswith("mine, ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case:\n  - {batch: 1}", "line 1, column 1: unknown section 'case'"),
        ("description: nothing", "no cases"),
        ("- {batch: 1}\n- {op: flash}", "line 2: unknown operator"),
        ("- {batch: 1}\n- {page_size: 4}", "line 2: flash_attention does not take"),
        ("- {mode: back}", "line 1, column 10: mode: unknown mode"),
        ("- {suite: smoke}", "unknown field 'suite'"),
    ],
)
def test_a_bad_suite_names_its_line(tmp_path, text, cause):
    (suite := tmp_path / "bad.yaml").write_text(text)
    assert f"{suite}: " in (message := refusal(f"--suite {suite}"))
    assert cause in message


def test_an_unknown_suite_suggests_one():
    assert "Did you mean 'nightly'" in refusal("--suite nigthly")


def test_an_entry_can_switch_a_default_off(tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "defaults: {seq_len: 8, kv_dtype: fp8, softcap: 30}\n"
        "cases: [{kv_dtype: none}, {softcap: null}]\n"
    )
    found = cases(f"--suite {tmp_path}/suite.yaml")
    assert [(case.kv_dtype, case.softcap) for case in found] == [(None, 30), ("fp8", None)]
