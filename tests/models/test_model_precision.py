"""--model runs in the dtype, and with the cache, that the config names."""

import json
import sys
import types

import pytest

from tests.workloads.common import cases, refusal

LLAMA = {"model_type": "llama", "num_attention_heads": 2, "hidden_size": 128}
FP8_SCHEME = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
SERVED = LLAMA | {"torch_dtype": "float16", "quantization_config": FP8_SCHEME}
QUARK_LAYERS = {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}
MODELOPT_FILE = json.dumps({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}})
DECODE = "--op decoding_attention"


def precisions(flags):
    return list(dict.fromkeys((case.dtype, case.kv_dtype) for case in cases(flags)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "bf16"),
        ({"torch_dtype": None, "dtype": "auto"}, "bf16"),
        ({"torch_dtype": "float16"}, "fp16"),
        ({"dtype": "torch.float32"}, "fp32"),
        ({"dtype": "float16", "torch_dtype": "float32"}, "fp16"),
        ({"model_type": "llava", "text_config": LLAMA | {"dtype": "float16"}}, "fp16"),
        (
            {"model_type": "llava", "dtype": "float16", "text_config": LLAMA | {"dtype": "float"}},
            "fp16",
        ),
    ],
)
def test_the_dtype_is_the_configs(model, fields, expected):
    assert precisions(model(LLAMA | fields)) == [(expected, None)]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (FP8_SCHEME, "fp8"),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8.0}}, "int8"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": None}, None),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "fp8"),
        ({"quant_method": "fp8", "fmt": "e4m3"}, None),  # only the weights
        ({"quant_method": "modelopt", "kv_cache_scheme": "FP8"}, "fp8"),
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, "fp8"),
        ({"quantization": {"kv_cache_quant_algo": "INT8"}}, "int8"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "none"}, None),
        ({"kv_cache_dtype": "fp8_e4m3"}, "fp8"),
        ({"kv_cache_dtype": "bfloat16"}, None),
        ({"kv_cache_quant_config": QUARK_LAYERS}, "fp8"),
        ({"export": {"kv_cache_group": ["*k_proj"]}, "layer_quant_config": QUARK_LAYERS}, "fp8"),
        ({"export": {"kv_cache_group": []}, "layer_quant_config": QUARK_LAYERS}, None),
    ],
)
def test_the_cache_is_the_configs(model, quantization, expected):
    for config in (
        LLAMA | {"quantization_config": quantization},
        LLAMA | {"compression_config": quantization},
        {"model_type": "llava", "text_config": LLAMA | {"quantization_config": quantization}},
    ):
        assert precisions(f"{model(config)} {DECODE}") == [("bf16", expected)]


def test_modelopt_may_name_the_cache_in_a_file_of_its_own(model, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(MODELOPT_FILE)
    assert precisions(f"{model(LLAMA)} {DECODE}") == [("bf16", "fp8")]
    (tmp_path / "other.json").write_text(json.dumps(LLAMA))
    assert precisions(f"--model {tmp_path}/other.json {DECODE}") == [("bf16", None)]


@pytest.mark.parametrize(
    ("error", "expected"),
    [(None, "fp8"), ("RemoteEntryNotFoundError", None), ("ConnectionError", None)],
)
def test_modelopts_file_is_downloaded_too(tmp_path, monkeypatch, capsys, error, expected):
    def download(hub_id, name):
        if error and name != "config.json":
            raise type(error, (Exception,), {})
        (tmp_path / name).write_text(json.dumps(LLAMA) if name == "config.json" else MODELOPT_FILE)
        return tmp_path / name

    hub = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert precisions(f"--model owner/name {DECODE}") == [("bf16", expected)]
    assert ("hf_quant_config.json" in capsys.readouterr().err) == (error == "ConnectionError")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (DECODE, [("fp16", "fp8")]),
        (f"{DECODE} --dtype bf16", [("bf16", "fp8")]),
        (f"{DECODE} --dtype fp32", [("fp32", None)]),
        (f"{DECODE} --kv-dtype none,int8", [("fp16", None), ("fp16", "int8")]),
        ("--bwd", [("fp16", None)]),  # training has no cache
        ("--op fp8_attention", [("fp8", None)]),
    ],
)
def test_flags_win_over_the_config(model, flags, expected):
    assert precisions(f"{model(SERVED)} {flags}") == expected


def test_a_suites_entry_wins_over_the_config(model, tmp_path):
    model(SERVED)
    (tmp_path / "suite.yaml").write_text(
        "- {model: config.json, op: decoding_attention, kv_dtype: none, dtype: bf16}"
    )
    assert precisions(f"--suite {tmp_path}/suite.yaml") == [("bf16", None)]


def test_a_quantised_cache_keeps_the_queries_of_an_fp32_model_in_16_bits(model, capsys):
    flags = f"{model(LLAMA | {'dtype': 'float32'})} {DECODE} --kv-dtype fp8"
    assert precisions(flags) == [("bf16", "fp8")]
    assert "its dtype is fp32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"dtype": "float64"}, "--dtype bf16"),
        ({"dtype": "float8_e4m3fn"}, "--dtype bf16"),
        ({"dtype": ["float16"]}, "--dtype bf16"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-dtype none"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "--kv-dtype none"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4}}}, "--kv-dtype none"),
        ({"quantization_config": {"kv_cache_quant_config": {"*k_proj": 1}}}, "--kv-dtype none"),
    ],
)
def test_a_precision_that_no_case_has_needs_a_flag(model, fields, flag):
    flags = f"{model(LLAMA | fields)} {DECODE}"
    assert f"give {flag.split()[0]}" in refusal(flags)
    assert precisions(f"{flags} {flag}") == [("bf16", None)]
