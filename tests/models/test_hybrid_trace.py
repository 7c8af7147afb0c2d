"""Holds the linear cases of hybrid models, and their counts, to real runs of shrunken models."""

import json
import re
import sys
from unittest import mock

import pytest
import torch

from tests.models.named_models import CONFIGS
from tests.models.real_runs import eager_calls
from tests.models.tiny_models import TOKENS, tiny_config, transformers
from tests.workloads.common import cases, refusal

pytestmark = pytest.mark.slow

LINEAR = "--op linear_attention --seq-len 8"
SCANS = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba2_chunk_scan")
# No two sizes of a model are equal, so that a swap shows.
GDN = {"linear_num_value_heads": 6, "linear_num_key_heads": 3}
GDN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 10}
KDA = {"linear_num_heads": 3, "linear_head_dim": 8, "num_key_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_d_head": "auto"}
MAMBA |= {"mamba_expand": 4, "mamba_chunk_size": 8}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
ROUTER = {"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
HYBRIDS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), GDN),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "lara_mini"), GDN),
    "qwen4_exp_text": GDN | INDEXER,
    **dict.fromkeys(("kimi_linear", "bailing_hybrid"), KDA | ROUTER),
    "glm5_next_text": KDA | {"qk_rope_head_dim": 0},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention", "mamba"] * 2},
    "bamba": MAMBA | {"attn_layer_indices": [1, 4]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "nemotron_h": {"hybrid_override_pattern": "M-M*M-", "mamba_num_heads": 8, "n_groups": 2}
    | {"ssm_state_size": 6, "mamba_head_dim": 10},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba"] * 2, "n_mamba_heads": 4}
    | {"mamba_ngroups": 2, "mamba_d_state": 6, "num_key_value_heads": 4},
    "mamba2": {"n_groups": 2, "state_size": 6},
}
SPARSE = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text", "glm5_next_text")
IN_CI = ("qwen3_next", "kimi_linear", "nemotron_h")


def stored_config(name):
    return json.loads(tiny_config(name, **HYBRIDS[name]).to_json_string(use_diff=False))


def real_calls(config):
    """Returns the scans of a real prefill, and the number of its softmax calls."""
    torch.manual_seed(0)
    real = transformers.AutoModel.from_config(config, attn_implementation="eager").float().eval()
    file = sys.modules[type(real).__module__]
    (name,) = [name for name in SCANS if hasattr(file, name)]
    scan, scans = getattr(file, name), []

    def spy(*args, **options):
        result = scan(*args, **options)
        scans.append(restated(name, args, options, result[0]))
        return result

    with mock.patch.object(file, name, spy), eager_calls() as softmax:
        real(input_ids=torch.arange(2, 2 + TOKENS)[None], use_cache=True)
    return scans, len(softmax)


def restated(name, args, options, out):
    """Returns a scan's tensors under the names of a case, still as [B, S, H, ...]."""
    if name != "mamba2_chunk_scan":
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in args[:2])
        return {
            "q": q,
            "k": k,
            "v": args[2],
            "log_decay": options["g"],
            "beta": options["beta"],
            "out": out,
        }
    x, dt, rate, k, q = args
    dt = torch.nn.functional.softplus(dt + options["dt_bias"]).clamp(*options["dt_limit"])
    out = out - options["D"][:, None] * x
    return {"q": q, "k": k, "v": dt[..., None] * x, "log_decay": rate * dt, "out": out}


def assert_reproduces(case, scan):
    tensors = {name: x for name, x in scan.items() if name != "out"}
    assert {name: x.transpose(1, 2).shape for name, x in tensors.items()} == case.tensor_shapes()
    q, k = (scan[name][0].repeat_interleave(case.n_heads // case.n_heads_kv, 1) for name in "qk")
    state, rows = torch.zeros(case.n_heads, case.d_head, case.d_head_v), []
    for token, value in enumerate(scan["v"][0]):
        state = state * scan["log_decay"][0, token].exp().view(case.n_heads, -1, 1)
        if "beta" in scan:
            held = torch.einsum("hk,hkv->hv", k[token], state)
            value = scan["beta"][0, token, :, None] * (value - held)
        state = state + k[token, :, :, None] * value[:, None]
        rows.append(case.output_scale * torch.einsum("hk,hkv->hv", q[token], state))
    assert (torch.stack(rows) - scan["out"][0]).norm() < 1e-3 * scan["out"].norm()


def layers(case):
    return int(re.search(r", (\d+) layers?$", case.label)[1])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.integration if name in IN_CI else pytest.mark.exhaustive
        )
        for name in HYBRIDS
    ],
)
def test_a_shrunken_hybrid_really_computes_its_linear_case(model, capsys, name):
    config = tiny_config(name, **HYBRIDS[name], initializer_range=0.3)
    flags = f"{model(config.to_json_string(use_diff=False))} --seq-len {TOKENS}"
    scans, softmax_calls = real_calls(config)
    if name in SPARSE:
        assert "or --op linear_attention" in refusal(flags)
        (linear,) = cases(f"{flags} --op linear_attention")
    else:
        *softmax, linear = cases(flags)
        assert sum(map(layers, softmax)) == softmax_calls
    assert "left out" not in capsys.readouterr().err
    assert layers(linear) == len(scans)
    for scan in scans:
        assert_reproduces(linear, scan)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "expected", "label"),
    [
        ("qwen3.5-27b", "gdn-b1-h32x16-s8-d128-bf16", "text linear, 48 layers"),
        ("nemotron-h-56b", "mamba2-b1-h256x8-s8-d128x64-bf16-scale1", "linear, 54 layers"),
        ("granite4-h-small", "mamba2-b1-h128x1-s8-d256x64-bf16-scale1", "linear, 36 layers"),
    ],
)
def test_a_config_of_full_size_gives_its_linear_case(model, name, expected, label):
    (case,) = cases(f"{model(CONFIGS[name])} {LINEAR}")
    assert (case.id, case.label.partition(" ")[2]) == (expected, label)


@pytest.mark.integration
def test_a_model_with_only_linear_layers_takes_any_operator(model):
    flags = model(stored_config("mamba2"))
    (step,) = cases(f"{flags} --op decoding_attention --batch 3")
    assert step.id == "mamba2-b3-h4x2-s1-d6x16-bf16-scale1-pool3"
    (packed,) = cases(f"{flags} --op varlen_attention --q-lens 4,7")
    assert (packed.q_lens, packed.pool_size) == ((4, 7), None)


NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 8}
KIMI = {"model_type": "kimi_linear", "num_hidden_layers": 2, "num_attention_heads": 32}
QWEN = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "num_attention_heads": 16}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NEMOTRON | {"n_groups": 3}, "n_groups (3) does not divide mamba_num_heads (8)"),
        (NEMOTRON | {"ssm_state_size": "128"}, "ssm_state_size"),
        (NEMOTRON | {"mamba_head_dim": None}, "mamba_head_dim"),
        (NEMOTRON | {"hybrid_override_pattern": "M?*"}, "hybrid_override_pattern"),
        (QWEN | {"linear_num_key_heads": 5}, "linear_num_key_heads (5) does not divide"),
        (QWEN | {"full_attention_interval": 0}, "full_attention_interval"),
        (
            KIMI | {"linear_attn_config": {"kda_layers": [3], "full_attn_layers": [1]}},
            "linear_attn",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_refused_by_field(model, config, cause):
    assert cause in refusal(model(config))


@pytest.mark.integration
def test_layers_that_remote_code_may_size_otherwise_are_left_out(model, capsys):
    stored = NEMOTRON | {"auto_map": {"AutoModel": "a.B"}, "mamba_value_heads": 24}
    assert [case.family for case in cases(f"{model(stored)} --seq-len 8")] == ["softmax"]
    assert "1 x NemotronHMamba2Mixer is left out: mamba_value_heads" in capsys.readouterr().err
