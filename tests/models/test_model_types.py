"""Holds what we read from a config.json to what transformers' own models and classes do."""

import json
from dataclasses import replace

import pytest
import torch

from tests.models.tiny_models import TOKENS, tiny_config, tiny_model, transformers
from tritonbench_attn import Case, UsageError
from tritonbench_attn.models.known_configs import read_layers
from tritonbench_attn.models.trace.from_transformers import transformers_layers
from tritonbench_attn.models.types import COMPOSITE_TYPES, MODEL_TYPES
from tritonbench_attn.workloads.capturing.command import keep_reproduced
from tritonbench_attn.workloads.capturing.hugging_face import record_model, watching_model
from tritonbench_attn.workloads.capturing.recorder import Recorder

pytestmark = pytest.mark.slow

ALWAYS = ("llama", "qwen2", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "bert", "vit", "t5")
HAND_WRITTEN = ("bloom", "codegen", "gptj", "mpt")  # their attention is bare matmuls
PLAIN = [name for name in MODEL_TYPES if name not in COMPOSITE_TYPES]


def each(names):
    exhaustive = [pytest.mark.exhaustive]
    return [pytest.param(name, marks=[] if name in ALWAYS else exhaustive) for name in names]


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def recorded(model):
    inputs = {
        "pixel_values": lambda: {"pixel_values": torch.randn(1, 3, 12, 12)},
        "input_values": lambda: {"input_values": torch.randn(1, 4000)},
        "input_features": lambda: {
            "input_features": torch.randn(1, 80, 2 * TOKENS),
            "decoder_input_ids": torch.arange(2, 2 + TOKENS)[None],
        },
    }
    if model.main_input_name not in inputs:
        return record_model(model, torch.arange(2, 2 + TOKENS)[None])
    recorder = Recorder()
    with torch.no_grad(), watching_model(model, recorder):
        model(**inputs[model.main_input_name]())
    return recorder


def essence(case):
    """A recorded relative bias is a full one."""
    return replace(case, bias=case.bias and "full", scale=round(case.softmax_scale, 12))


@pytest.mark.parametrize("name", each(name for name in PLAIN if name not in HAND_WRITTEN))
def test_the_config_gives_the_cases_that_the_model_really_runs(name):
    model = tiny_model(name)
    layers = [layer for layer in read_layers(saved(model.config)) if not layer.is_linear]
    recorder = recorded(model)
    keep_reproduced(recorder)
    assert not recorder.refused
    is_vision = MODEL_TYPES[name].architecture == "vision"
    tokens = layers[0].lengths["seq_len"] if is_vision else TOKENS
    expected = {Case.of(batch=1, seq_len=tokens, dtype="fp32", **layer.fields) for layer in layers}
    found = {call.case for call in recorder.calls}
    if name in ("opt", "whisper"):  # they scale q before the call
        found = {replace(case, scale=None) for case in found}
    assert {essence(case).id for case in found} == {essence(case).id for case in expected}


@pytest.mark.parametrize("name", each(HAND_WRITTEN))
def test_the_config_gives_the_heads_of_a_model_that_calls_no_kernel(name):
    model = tiny_model(name)
    (layer,) = read_layers(saved(model.config))
    attention = next(module for module in model.modules() if hasattr(module, "head_dim"))
    assert (layer.fields["n_heads"], layer.fields["d_head"]) == (4, attention.head_dim)
    assert layer.fields.get("alibi", False) == any("alibi" in name for name in dir(model))


@pytest.mark.parametrize("name", each(PLAIN))
def test_an_omitted_field_means_what_it_means_to_transformers_or_is_refused(name):
    config = tiny_config(name)
    wide = {"num_attention_heads": 64, "hidden_size": 512, "num_hidden_layers": 90}
    full = saved(config)
    if wide.keys() <= full.keys():
        full |= wide
    for per_layer in ("layer_types", "no_rope_layers"):  # older files have neither
        full.pop(per_layer, None)
    compared = 0
    for omitted in (None, *(key for key in full if key != "model_type")):
        stored = {key: value for key, value in full.items() if key != omitted}
        try:
            ours = read_layers(stored)
        except UsageError as error:
            assert "is missing" in str(error) or "does not divide" in str(error)
            continue
        theirs = read_layers(saved(type(config).from_dict(json.loads(json.dumps(stored)))))
        assert sorted(str(x.fields) for x in ours) == sorted(str(x.fields) for x in theirs), omitted
        compared += 1
    assert compared or MODEL_TYPES[name].defaults["max_window_layers"] is None


@pytest.mark.parametrize("name", each(COMPOSITE_TYPES))
def test_a_composite_model_gives_its_text_models_layers(name):
    config = transformers.AutoConfig.for_model(name)
    text = [layer for layer in read_layers(saved(config)) if layer.kind.startswith("text")]
    assert text
    assert {layer.fields["n_heads"] for layer in text} == {config.text_config.num_attention_heads}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in PLAIN if name not in ("bloom", "mpt", "dbrx")])
def test_the_table_agrees_with_what_is_learnt_from_transformers(name):
    def essentials(layers):
        return {
            (
                str(layer.fields)
                if layer.is_linear
                else essence(Case.of(batch=1, seq_len=TOKENS, **layer.fields)),
                *(str(part) for part in (layer.decode, layer.lengths, layer.keys)),
            )
            for layer in layers
        }

    stored = saved(tiny_config(name))
    if MODEL_TYPES[name].architecture == "latent":  # the table has no default length for these
        stored["max_position_embeddings"] = 163840
    assert essentials(read_layers(stored)) == essentials(transformers_layers(stored))
