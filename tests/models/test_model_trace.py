"""Models that are learnt from their own implementation, with the `models` extra."""

import dataclasses
import json
import math
import socket

import pytest
import torch

from tests.models.named_models import CONFIGS, shrunken
from tests.models.real_runs import (
    assert_same_attention,
    eager_calls,
    joined,
    reproduces,
    text_calls,
)
from tests.models.tiny_models import TOKENS, tiny_config, transformers
from tests.workloads.common import cases as all_cases
from tests.workloads.common import ids, refusal

pytestmark = pytest.mark.slow

DECODE = "--op decoding_attention"


def cases(flags):
    """The softmax ones. test_hybrid_trace.py has the linear ones."""
    return [case for case in all_cases(flags) if case.family == "softmax"]


def yarn(factor):
    return f"scale{192**-0.5 * (1 + 0.1 * math.log(factor)) ** 2:.6f}"


# The cases of a prefill of 8 tokens, and of decoding where that is not those that are causal.
PUBLISHED = {
    "llama4-scout": (["h40x8-d128-causal-chunk8192", "h40x8-d128-causal", "h16-d88"], None),
    "deepseek-v3": (
        [f"h128-d192x128-causal-{yarn(40)}"],
        [f"h128x1-d576x512-causal-{yarn(40)}-latent"],
    ),
    "deepseek-v3.2": (
        [f"h128-d192x128-causal-{yarn(40)}-top2048"],
        [f"h128x1-d576x512-causal-{yarn(40)}-latent-top2048"],
    ),
    "kimi-k2": (
        [f"h64-d192x128-causal-{yarn(32)}"],
        [f"h64x1-d576x512-causal-{yarn(32)}-latent"],
    ),
    "glm-5": (
        ["h64-d256-causal-scale0.062500-top2048"],
        ["h64x1-d576x512-causal-scale0.062500-latent-top2048"],
    ),
    "qwen3.5-27b": (["h24x4-d256-causal", "h16-d72"], None),
    "qwen2.5-vl-7b": (["h28x4-d128-causal", "h16-d80-chunk64", "h16-d80"], None),
    "gemma4-26b": (
        [
            "h16x8-d256-causal-win1023_0-scale1.000000",
            "h16x2-d512-causal-scale1.000000",
            "h16-d72-scale1.000000",
        ],
        None,
    ),
    "nemotron-h-56b": (["h64x8-d128-causal"], None),
    "granite4-h-small": (["h32x8-d128-causal-scale0.007812"], None),
    "command-r7b": (["h32x8-d128-causal-win4095_0", "h32x8-d128-causal"], None),
    "whisper-small": (
        ["h12-d64", "h12-d64-causal", "h12-s8x1500-d64"],
        ["h12-d64-causal", "h12-s8x1500-d64"],
    ),
    "flux.1-dev": (["h24-d128"], None),
    "flux.2-dev": (["h48-d128"], None),
    "wan2.1-i2v-14b": (["h40-d128", "h40-s8x257-d128", "h40-s8x512-d128"], None),
}
DIFFUSERS = [name for name in CONFIGS if "_class_name" in CONFIGS[name]]
TRANSFORMERS = [name for name in CONFIGS if name not in DIFFUSERS]


def each(names, in_ci=()):
    return [
        pytest.param(
            name, marks=pytest.mark.integration if name in in_ci else pytest.mark.exhaustive
        )
        for name in names
    ]


def brief(case):
    """Its id, without what the flags chose."""
    own_keys = case.seq_len_kv if case.seq_len_kv > 256 else 8
    plain = dataclasses.replace(case, batch=1, seq_len=8, seq_len_kv=own_keys, kv_lens=None)
    name = plain.id.removeprefix("b1-").replace("-s8-", "-").replace("-bf16", "")
    return name.replace(f"scale{case.scale}".removesuffix(".0"), f"scale{case.softmax_scale:.6f}")


@pytest.mark.parametrize("name", each(CONFIGS))
def test_a_published_config_gives_its_cases(model, name):
    prefill, decode = PUBLISHED[name]
    flags = model(CONFIGS[name])
    assert [brief(case) for case in cases(f"{flags} --seq-len 8")] == prefill
    if decode := decode or [case for case in prefill if "causal" in case]:
        assert [brief(case) for case in cases(f"{flags} {DECODE}")] == decode
    else:
        assert "no KV cache" in refusal(f"{flags} {DECODE}")


def real_model(config):
    stored = {key: value for key, value in config.items() if key != "quantization_config"}
    name = stored.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(stored)))
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    ).eval()


def image_calls(name, real):
    grid = torch.tensor([[1, 8, 8]])
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    with eager_calls() as calls:
        if name.startswith("qwen"):
            real.visual(torch.randn(64, 24), grid)
        elif name.startswith("gemma"):
            real.vision_tower(torch.rand(1, 36, 12), places)
        else:
            real.vision_model(torch.randn(1, 3, 8, 8))
    return list(joined(calls))


@pytest.mark.parametrize("name", each(TRANSFORMERS, in_ci=("llama4-scout", "deepseek-v3.2")))
def test_a_shrunken_model_really_computes_its_cases(model, name):
    config = shrunken(name)
    flags, real = model(config), real_model(config)
    audio = {"input_features": torch.randn(1, 80, 40)} if name == "whisper-small" else {}
    prefill, decode = text_calls(real, TOKENS, **audio)
    found = cases(f"{flags} --seq-len {TOKENS}")
    vision = [case for case in found if " vision" in case.label]
    assert_same_attention(prefill, [case.to_dict() for case in found if case not in vision])
    assert_same_attention(decode, [case.to_dict() for case in cases(f"{flags} {DECODE}")])
    if "vision_config" in config:
        assert_same_attention(image_calls(name, real), [case.to_dict() for case in vision])
    if audio:
        across = {call.k.shape[2] for call in prefill if call.q.shape[2] != call.k.shape[2]}
        assert across == {found[-1].seq_len_kv}


@pytest.mark.exhaustive
def test_a_real_run_tells_a_wrong_case_from_the_right_one(model):
    config = shrunken("command-r7b")
    (call, *_), _ = text_calls(real_model(config), TOKENS)
    right = cases(f"{model(config)} --seq-len {TOKENS}")[0].to_dict()
    assert reproduces(right, call)
    wrong = {"window": (4, 0), "scale": 0.26, "softcap": 5.0, "chunk_size": 4}
    wrong |= {"n_heads_kv": 4, "top_k": 3, "sinks": True, "v_from_k": True}
    assert not [name for name, value in wrong.items() if reproduces(right | {name: value}, call)]


@pytest.mark.parametrize("name", each(DIFFUSERS))
def test_a_shrunken_diffusion_model_really_makes_those_calls(model, monkeypatch, name):
    diffusers = pytest.importorskip("diffusers", reason="needs the models extra")
    config = CONFIGS[name] | {"num_attention_heads": 2, "num_layers": 1}
    inputs = {"timestep": torch.ones(1), "encoder_hidden_states": torch.randn(1, 512, 8)}
    if name.startswith("wan"):
        config |= {"text_dim": 8, "image_dim": 8, "added_kv_proj_dim": 256, "ffn_dim": 8}
        inputs |= {"encoder_hidden_states_image": torch.randn(1, 257, 8)}
        inputs |= {"hidden_states": torch.randn(1, 36, 2, 4, 6)}
        tokens = 12
    else:
        config |= {"joint_attention_dim": 8, "num_single_layers": 1, "in_channels": 4}
        axes, tokens = (3 if name == "flux.1-dev" else 4), 512 + 12
        inputs |= {"hidden_states": torch.randn(1, 12, 4), "guidance": torch.ones(1)}
        inputs |= {"img_ids": torch.zeros(12, axes), "txt_ids": torch.zeros(512, axes)}
        inputs |= {"pooled_projections": torch.randn(1, 768)} if axes == 3 else {}
    expected = ids(f"{model(config)} --seq-len {tokens}")
    sdpa, made = torch.nn.functional.scaled_dot_product_attention, set()

    def spy(query, key, value, **options):
        out = sdpa(query, key, value, **options)
        torch.testing.assert_close(out, (query @ key.mT / math.sqrt(128)).softmax(-1) @ value)
        _, heads, queries, dim = query.shape
        keys = "" if key.shape[2] == queries else f"x{key.shape[2]}"
        made.add(f"b1-h{heads}-s{queries}{keys}-d{dim}-bf16")
        return out

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    with torch.no_grad():
        getattr(diffusers, config["_class_name"]).from_config(config)(**inputs)
    assert made == set(expected)


# Among them: sinks, two sizes of head, softcap, a relative bias, shared and latent caches.
UNLISTED = (
    *("granite_swa", "mimo_v2_flash", "vaultgemma", "umt5", "minicpm3"),
    *(
        "pegasus",
        "lfm2",
        "recurrent_gemma",
        "eurobert",
        "modernbert-decoder",
        "openai_privacy_filter",
    ),
)


@pytest.mark.parametrize("name", each(UNLISTED))
def test_a_type_that_nobody_listed_really_computes_its_cases(model, name):
    stored = json.loads(tiny_config(name, initializer_range=0.2).to_json_string())
    flags = model(stored)
    prefill, decode = text_calls(real_model(stored), TOKENS)
    assert_same_attention(prefill, [case.to_dict() for case in cases(f"{flags} --seq-len 8")])
    if decode:
        assert_same_attention(decode, [case.to_dict() for case in cases(f"{flags} {DECODE}")])


SMALL = {"num_attention_heads": 4, "hidden_size": 64, "num_hidden_layers": 2}
HELIUM = SMALL | {"model_type": "helium", "num_key_value_heads": 2, "head_dim": 16}
LLAMA = SMALL | {"model_type": "llama"}
FLUX = CONFIGS["flux.1-dev"]
WRAPPER = {"model_type": "own_wrapper", "auto_map": {"AutoModel": "a.B"}}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (HELIUM | {"model_type": "llama5"}, "transformers 5"),
        (HELIUM | {"model_type": "x", "architectures": ["AutoConfig"]}, "remote code is never run"),
        (HELIUM | {"num_attention_heads": "4"}, "num_attention_heads"),
        (HELIUM | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        (LLAMA | {"sliding_window": 64}, "sliding_window is set"),
        (HELIUM | {"layer_types": ["linear_attention", "full_attention"]}, "layer_types is set"),
        (HELIUM | {"position_embedding_type": "alibi"}, "position_embedding_type is set"),
        (HELIUM | {"auto_map": {"AutoModel": "a.B"}, "attn_scale": 3}, "attn_scale is set"),
        (HELIUM | {"auto_map": {"AutoModel": "a.B"}, "kv_head_dim": 8}, "kv_head_dim is set"),
        (WRAPPER | {"text_config": HELIUM | {"model_type": "x"}}, "remote code is never run"),
        (WRAPPER | {"text_config": HELIUM | {"dsa_config": {"top": 8}}}, "dsa_config is set"),
        (WRAPPER | {"llm_config": HELIUM | {"attn_scale": 3}}, "attn_scale is set"),
        (WRAPPER | {"text_config": HELIUM, "num_attention_heads": 2}, "num_attention_heads is set"),
        (SMALL | {"model_type": "mamba"}, "no softmax attention, only 2 x MambaMixer"),
        (SMALL | {"model_type": "mpnet"}, "MPNetSelfAttention cannot be read: it computes"),
        (SMALL | {"model_type": "doge"}, "changes its mask"),
        (FLUX | {"_class_name": "FluxPipeline"}, "give its transformer/config.json"),
        (FLUX | {"_class_name": "WanModel", "model_type": "t2v"}, "diffusers' WanModel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_uncertain_is_refused(model, config, cause):
    message = refusal(model(config))
    assert cause in message
    assert "Did you mean" not in message


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (FLUX | {"attention_head_dim": None}, "attention_head_dim is missing"),
        (FLUX | {"window_size": 64}, "window_size is set"),
        (FLUX | {"num_layers": "19"}, "diffusers cannot run it"),
        # It falls back to dense attention on a short input, which must not be taken for its own.
        (
            {"model_type": "bigbird_pegasus", "encoder_layers": 1},
            "BlockSparseAttention cannot be read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_slow_to_find_uncertain_is_refused(model, config, cause):
    assert cause in refusal(model(config))


@pytest.mark.integration
def test_what_is_left_out_is_named(model, capsys):
    stored = shrunken("granite4-h-small") | {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert len(all_cases(f"{model(stored)} --seq-len 8")) == 2
    assert "left out" not in capsys.readouterr().err
    stored = SMALL | {"model_type": "jamba", "num_key_value_heads": 2, "num_experts": 1}
    stored |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    assert [case.family for case in all_cases(f"{model(stored)} --seq-len 8")] == ["softmax"]
    assert "no case can express them: 1 x JambaMambaMixer" in capsys.readouterr().err
    stored = shrunken("llama4-scout")
    del stored["vision_config"]
    assert len(cases(f"{model(stored)} --seq-len 8")) == 2
    assert "the file has no vision_config" in capsys.readouterr().err


@pytest.mark.integration
def test_a_tower_that_cannot_be_built_is_left_out(model, capsys):
    text = SMALL | {"num_hidden_layers": 5, "num_kv_shared_layers": 0, "sliding_window": 512}
    text |= {"num_key_value_heads": 2, "head_dim": 16}
    # Building this tower fails both without timm and with it.
    stored = {"model_type": "gemma3n", "text_config": text, "vision_config": {"architecture": "x"}}
    assert ids(f"{model(stored)} --seq-len 8") == [
        "b1-h4x2-s8-d16-bf16-causal-win511_0-scale1",
        "b1-h4x2-s8-d16-bf16-causal-scale1",
    ]
    assert "vision_config" in capsys.readouterr().err


@pytest.mark.integration
@pytest.mark.parametrize("key", ["text_config", "llm_config"])
def test_an_unknown_type_is_read_as_the_text_model_that_it_holds(model, capsys, key):
    text = SMALL | {"model_type": "kimi_linear", "num_key_value_heads": 4, "dtype": "float16"}
    text |= {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1], "num_heads": 2}}
    text |= {"hidden_act": "one_of_its_own", "attn_res_block_size": 12}
    flags = model(WRAPPER | {key: text})
    assert [brief(case) for case in cases(f"{flags} --seq-len 8") + cases(f"{flags} {DECODE}")] == [
        f"h4-d192x128-fp16-causal-{yarn(1)}",
        f"h4x1-d576x512-fp16-causal-{yarn(1)}-latent",
    ]
    assert f"only its {key} is read" in capsys.readouterr().err


@pytest.mark.integration
def test_a_config_can_neither_run_code_nor_reach_the_network(model, tmp_path, monkeypatch):
    reached = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: reached.append(host) or [])
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    stored = HELIUM | {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    stored |= {"_attn_implementation": "owner/kernel", "attn_implementation": "owner/kernel"}
    assert ids(f"{model(stored)} --seq-len 8") == ["b1-h4x2-s8-d16-bf16-causal"]
    assert refusal(model({"model_type": "dpt", "backbone": "owner/backbone"}))
    assert not reached
    assert not (tmp_path / "ran").exists()


@pytest.mark.exhaustive
def test_a_layer_that_shares_a_latent_cache_decodes_from_it(model):
    stored = {
        "model_type": "mistral_large4_text",
        "num_hidden_layers": 8,
        "num_attention_heads": 64,
    }
    stored |= {"kv_source_layers": [0] * 8, "no_rope_layers": [1] * 8}
    assert [(case.d_head, case.v_from_k) for case in cases(f"{model(stored)} {DECODE}")] == [
        (576, True)
    ]


@pytest.mark.exhaustive
def test_layers_that_share_a_cache_really_compute_their_cases(model, capsys):
    config = shrunken("gemma4-26b")
    config["text_config"] |= {"num_kv_shared_layers": 2}
    prefill, decode = text_calls(real_model(config), TOKENS)
    flags = model(config | {"audio_config": {"num_hidden_layers": 1}})
    text = [case for case in cases(f"{flags} --seq-len 8") if case.causal]
    assert_same_attention(prefill, [case.to_dict() for case in text])
    assert_same_attention(decode, [case.to_dict() for case in cases(f"{flags} {DECODE}")])
    assert "audio_tower is left out" in capsys.readouterr().err
