"""How --model gives a hybrid model's linear layers. The preset needs no `models` extra."""

import sys

import pytest

from tests.workloads.common import cases, ids, problems, refusal
from tritonbench_attn.models.presets import PRESETS

QWEN = "--model qwen3-next"
CONFIG = PRESETS["qwen3-next"]
LINEAR, FULL = "linear_attention", "full_attention"


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def by_family(flags, on_cpu=True):
    found = cases(flags, on_cpu)
    return [[case for case in found if case.family == name] for name in ("softmax", "linear")]


def test_each_kind_of_layer_has_its_operator_and_its_count():
    assert [(p.op, p.case.id, p.case.label) for p in problems(f"{QWEN} --seq-len 8")] == [
        ("flash_attention", "b1-h16x2-s8-d256-bf16-causal", "qwen3-next full, 12 layers"),
        (LINEAR, "gdn-b1-h32x16-s8-d128-bf16", "qwen3-next linear, 36 layers"),
    ]


def test_other_models_have_no_count():
    labels = [case.label for case in cases("--model llama3-8b,gpt-oss --seq-len 8")]
    assert labels == ["llama3-8b", "gpt-oss sliding", "gpt-oss full"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"num_hidden_layers": 7}, ["full, 1 layer", "linear, 6 layers"]),
        ({"full_attention_interval": 2}, ["full, 24 layers", "linear, 24 layers"]),
        ({"num_hidden_layers": 3}, ["linear, 3 layers"]),
        ({"full_attention_interval": 1}, [""]),
        (
            {"num_hidden_layers": 3, "layer_types": [FULL, LINEAR, FULL]},
            ["full, 2 layers", "linear, 1 layer"],
        ),
    ],
)
def test_layers_are_counted_from_the_list_or_the_interval(model, fields, expected):
    found = cases(f"{model(CONFIG | fields)} --seq-len 8")
    assert [case.label.partition(" ")[2] for case in found] == expected


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--batch 2,3 --seq-len 16,40",
        "--op flex_attention",
        "--op varlen_attention",
        "--op varlen_attention --q-lens 5,0,9",
        "--op decoding_attention",
        "--op decoding_attention --seq-len 4 --kv-lens 9,30,7",
        "--op decoding_attention --q-lens 1,3",
    ],
)
def test_linear_layers_have_the_sequences_of_the_softmax_ones(flags, on_cpu):
    softmax, linear = by_family(f"{QWEN} {flags}", on_cpu)
    sizes = [[(x.batch, x.seq_len, x.q_lens) for x in found] for found in (softmax, linear)]
    assert sizes[0] == sizes[1] != []
    for case in linear:
        assert case.pool_size == (case.batch if "decoding" in flags else None)


def test_a_flag_of_one_family_applies_to_that_family():
    flags = f"{QWEN} --op decoding_attention --kv-dtype fp8 --page-size 16 --seq-len-kv 64,128"
    softmax, linear = by_family(f"{flags} --pool-size 9")
    assert [(case.kv_dtype, case.page_size) for case in softmax] == [("fp8", 16)] * 2
    assert [case.id for case in linear] == ["gdn-b2-h32x16-s1-d128-bf16-pool9"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"--op {LINEAR} --seq-len 8 --initial-state", "b1-h32x16-s8-d128-bf16-state"),
        (f"--op {LINEAR} --q-lens 3,5 --pool-size 4", "b2-h32x16-s5-d128-bf16-q3_5-pool4"),
        ("--variant gdn,kda --seq-len 8", "b1-h32x16-s8-d128-bf16"),
        ("--variant gdn --op decoding_attention", "b2-h32x16-s1-d128-bf16-pool2"),
    ],
)
def test_the_linear_layers_can_be_taken_alone(flags, expected):
    (case,) = cases(f"{QWEN} {flags}")
    assert (case.id, case.label) == (f"gdn-{expected}", "qwen3-next linear, 36 layers")


@pytest.mark.parametrize("flags", ["--op fp8_attention", "--dtype fp8"])
def test_fp8_leaves_the_linear_layers_out_aloud(capsys, flags):
    assert [case.label for case in cases(f"{QWEN} {flags}")] == ["qwen3-next full, 12 layers"]
    assert "linear layers are left out" in capsys.readouterr().err


def test_the_models_dtype_applies_to_both_families(model):
    flags = model(CONFIG | {"dtype": "float16"})
    assert [case.dtype for case in cases(flags)] == ["fp16", "fp16"]
    assert [case.dtype for case in cases(f"{flags} --dtype fp32")] == ["fp32", "fp32"]


def test_a_suite_may_name_a_hybrid_model(tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "- {model: qwen3-next, op: decoding_attention, page_size: 16}\n"
        "- {model: qwen3-next, variant: gdn, seq_len: 8}\n"
    )
    assert ids(f"--suite {tmp_path}/suite.yaml") == [
        *ids(f"{QWEN} --op decoding_attention --page-size 16"),
        "gdn-b1-h32x16-s8-d128-bf16",
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"linear_num_key_heads": 5}, "linear_num_key_heads (5) does not divide"),
        ({"linear_key_head_dim": "128"}, "linear_key_head_dim is '128'"),
        ({"linear_value_head_dim": None}, "linear_value_head_dim is missing"),
        ({"num_hidden_layers": None}, "num_hidden_layers is missing"),
        ({"full_attention_interval": 0}, "full_attention_interval is 0"),
        ({"layer_types": "LLLF"}, "layer_types is 'LLLF'"),
        ({"layer_types": [LINEAR, "other"]}, "layer_types has 'other'"),
        ({"layer_types": [LINEAR, FULL]}, "num_hidden_layers is 48, not the 2"),
    ],
)
def test_a_bad_config_is_refused_by_field(model, fields, cause):
    assert cause in refusal(model(CONFIG | fields))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--model llama3-8b --op {LINEAR}", "no linear attention layers"),
        ("--model llama3-8b --variant gdn", "no linear attention layers"),
        ("--model llama3-8b --pool-size 4", "does not take --pool-size"),
        (f"{QWEN} --variant kda", "whose linear layers are gdn"),
        (f"{QWEN} --variant gdn --d-head 64", "--d-head conflicts with the model"),
        (f"{QWEN} --op {LINEAR} --page-size 16", "does not take --page-size"),
        (f"{QWEN} --op decoding_attention --pool-size 1", "cannot hold 2"),
    ],
)
def test_bad_uses(flags, cause):
    assert cause in refusal(flags)
