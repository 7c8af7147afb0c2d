"""What --model reads without the `models` extra."""

import sys
import types

import pytest

from tests.models.named_models import CONFIGS
from tests.workloads.common import cases, ids, refusal

LLAMA = {"model_type": "llama", "num_attention_heads": 8, "hidden_size": 512}


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch):
    for library in ("transformers", "diffusers"):
        monkeypatch.setitem(sys.modules, library, None)


def short(flags):
    return [
        name.removeprefix("b1-").replace("-s8", "").replace("-bf16", "")
        for name in ids(f"{flags} --seq-len 8")
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3-8b", ["h32x8-d128-causal"]),
        ("Llama-3_70B", ["h64x8-d128-causal"]),
        ("mistral-7b", ["h32x8-d128-causal-win4095_0"]),
        ("qwen2.5-7b", ["h28x4-d128-causal"]),
        ("qwen3-32b", ["h64x8-d128-causal"]),
        ("gemma2-9b", [f"h16x8-d256-causal{w}-cap50-scale0.0625" for w in ("-win4095_0", "")]),
        ("gemma3-27b", [f"h32x16-d128-causal{w}-scale{168**-0.5}" for w in ("-win1023_0", "")]),
        ("gpt-oss", ["h64x8-d64-causal-win127_0-sinks", "h64x8-d64-causal-sinks"]),
        ("gpt2,bert-base", ["h12-d64-causal", "h12-d64"]),
    ],
)
def test_presets(name, expected):
    assert short(f"--model {name}") == expected


def test_latent_attention_decodes_from_its_compressed_cache():
    (prefill,), (decode,) = (
        cases(f"--model deepseek-v3 --op {op}_attention") for op in ("flash", "decoding")
    )
    assert (prefill.n_heads_kv, prefill.d_head, prefill.d_head_v) == (128, 192, 128)
    assert (decode.n_heads, decode.n_heads_kv, decode.d_head, decode.d_head_v) == (128, 1, 576, 512)
    assert decode.v_from_k and not prefill.v_from_k
    assert prefill.scale == decode.scale == pytest.approx(0.1352, abs=5e-5)


def test_a_field_that_adds_nothing_to_the_logits_is_no_reason_to_refuse(model):
    expected = ["h32x8-d128-causal-win4095_0", "h32x8-d128-causal"]
    assert short(model(CONFIGS["command-r7b"])) == expected


@pytest.mark.parametrize(
    ("flags", "on_cpu", "expected"),
    [
        ("--seq-len 64", True, [(64, 64), (64, 64), (64, 1500)]),
        ("", True, [(128, 128), (128, 128), (128, 1500)]),
        ("", False, [(1500, 1500), (448, 448), (448, 1500)]),
        ("--seq-len 64 --seq-len-kv 96", True, [(64, 96), (64, 96)]),
        ("--op decoding_attention", True, [(1, 192), (1, 1500)]),
        ("--op decoding_attention --kv-lens 40", True, [(1, 40), (1, 40)]),
    ],
)
def test_whisper_attends_across_to_all_of_its_audio(model, flags, on_cpu, expected):
    found = cases(f"{model(CONFIGS['whisper-small'])} {flags}", on_cpu)
    assert [case.lengths[0] for case in found] == expected


def test_linear_layers_of_no_known_kind_are_named_and_left_out(model, capsys):
    layers = {"layer_types": ["linear_attention", "full_attention"]}
    assert short(model(LLAMA | layers)) == ["h8-d64-causal"]
    assert "linear_attention layers are left out" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama4-scout", "kimi-k2", "glm-5", "flux.1-dev"])
def test_another_model_asks_for_the_extra(model, name):
    message = refusal(model(CONFIGS[name]))
    assert "pip install '.[models]'" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    "name", ["llama4", "llama4-8b", "deepseek-v3.2", "qwen3.5-32b", "mixtral-7b", "bart-base"]
)
def test_no_preset_is_offered_for_another_model(name):
    assert "Did you mean" not in refusal(f"--model {name}")


def test_a_short_context_is_the_default_length_but_a_cpu_stays_small():
    flags = "--model gpt2,bert-base,vit-b16"
    assert [case.seq_len for case in cases(flags, on_cpu=False)] == [1024, 512, 197]
    assert [case.seq_len for case in cases(flags)] == [128, 128, 197]


def test_a_config_is_found_as_a_file_a_folder_or_a_hub_id(model, tmp_path, monkeypatch):
    expected = ["h8-d64-causal"]
    assert short(model(LLAMA)) == short(f"--model {tmp_path}/config.json") == expected
    files = {("owner/name", "config.json"): tmp_path / "config.json"}
    hub = types.SimpleNamespace(hf_hub_download=lambda *key: files[key])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert short("--model owner/name") == expected
    assert "cannot download" in refusal("--model owner/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "[models]" in refusal("--model owner/name")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"head_dim": None, "sliding_window": None, "num_key_value_heads": None},
            ["h8-d64-causal"],
        ),
        ({"head_dim": 128.0}, ["h8-d128-causal"]),
        (
            {"model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 9},
            ["h8x2-d64-causal"],
        ),
        ({"model_type": "falcon", "num_kv_heads": 8, "alibi": True}, ["h8x1-d64-causal-alibi"]),
        (
            {"model_type": "falcon", "num_kv_heads": 2, "new_decoder_architecture": True},
            ["h8x2-d64-causal"],
        ),
        ({"model_type": "bloom"}, ["h8-d64-causal-alibi"]),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 2}}, ["h8x2-d64-causal"]),
        ({"model_type": "bert", "is_decoder": True}, ["h8-d64-causal"]),
        ({"model_type": "llava", "text_config": LLAMA | {"head_dim": 16}}, ["h8-d16-causal"]),
    ],
)
def test_spellings_and_traps(model, fields, expected):
    assert short(model(LLAMA | fields)) == expected


def test_an_unreadable_vision_tower_is_left_out_aloud(model, caplog):
    config = {"model_type": "llava", "text_config": LLAMA, "vision_config": {"model_type": "x"}}
    assert len(cases(model(config))) == 1
    assert "vision layers are left out" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "mamba"}, "model_type 'mamba' is not built in"),
        (LLAMA | {"model_type": None}, "model_type is missing"),
        (LLAMA | {"model_type": ["llama"]}, "model_type is missing"),
        (LLAMA | {"num_attention_heads": None}, "num_attention_heads or"),
        (LLAMA | {"hidden_size": None}, "hidden_size or"),
        *(
            (LLAMA | {"num_attention_heads": bad}, "num_attention_heads is")
            for bad in (0, "8", True, [8])
        ),
        (LLAMA | {"n_head": 4}, "num_attention_heads and n_head disagree"),
        (LLAMA | {"hidden_size": 100}, "head_dim is missing"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads (3)"),
        (LLAMA | {"sliding_window": 64}, "sliding_window is set"),
        (LLAMA | {"is_causal": False}, "is_causal is False"),
        (LLAMA | {"layer_types": ["chunked_attention"]}, "layer_types has 'chunked_attention'"),
        (LLAMA | {"layer_types": ["sliding_attention"]}, "sliding_window is off or missing"),
        (LLAMA | {"model_type": "gemma2", "query_pre_attn_scalar": None}, "query_pre_attn_scalar"),
        (LLAMA | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        (LLAMA | {"model_type": "bert", "position_embedding_type": "relative_key"}, "position_emb"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config: num_att"),
        ([], "expected a JSON object"),
        ('{"n_head": 1,}', "line 1, column"),
        ('{"n_head": 1, "n_head": 2}', "given twice"),
        ("[" * 100_000, "nests"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_uncertain_config_is_refused_by_field(model, config, cause):
    assert cause in refusal(model(config))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model lama3-8b", "Did you mean 'llama3-8b'"),
        ("--model ./absent/config.json", "cannot read it"),
        ("--model llama3-8b --n-heads 4", "--n-heads conflicts with the model"),
        ("--model bert-base --causal", "--causal conflicts"),
        ("--model bert-base --op decoding_attention", "no KV cache"),
    ],
)
def test_bad_uses(flags, cause):
    assert cause in refusal(flags)
