"""What config.json leaves unsaid about attention, for the types that need no `models` extra.

This table does not grow: any other type is learnt from its implementation, in trace/.
Each entry holds the fields that the architecture honours, with the value that transformers
assumes when the file omits one. tests/models/test_model_types.py holds them to the real models.
"""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelType:
    architecture: str = "decoder"  # a key of the readers in known_configs.py
    defaults: dict[str, Any] = field(default_factory=dict)
    sinks: bool = False
    extra_tokens: int = 0  # vision: tokens beside the patches


def _decoder(kv_heads: int | None = None, head_dim: int | None = None, **more: Any) -> ModelType:
    return ModelType(defaults={"num_key_value_heads": kv_heads, "head_dim": head_dim, **more})


def _windowed(window: int | None, full_every: int | None = None) -> dict[str, Any]:
    return {"sliding_window": window, "sliding_window_pattern": full_every}


def _switched(windowed_from: int | None) -> dict[str, Any]:
    """Declares a window that needs `use_sliding_window`. With None, `layer_types` places it."""
    return {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": windowed_from}


_GPT_OSS = _decoder(8, 64, **_windowed(128, 2)).defaults
_QWEN3_NEXT = {
    **_decoder(2, 256, full_attention_interval=4).defaults,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

MODEL_TYPES = {
    **dict.fromkeys(
        ("apertus", "codegen", "cohere", "gpt_neox", "gptj", "hunyuan_v1_dense", "llama"),
        _decoder(),
    ),
    **dict.fromkeys(("arcee", "olmo", "olmo2", "olmoe", "opt", "phi"), _decoder()),
    **dict.fromkeys(("glm", "glm4", "ernie4_5"), _decoder(2, 128)),
    **dict.fromkeys(("minimax_m2", "seed_oss"), _decoder(8, 128)),
    **dict.fromkeys(("granite", "granitemoe"), _decoder(attention_multiplier=1.0)),
    **dict.fromkeys(("mistral", "ministral"), _decoder(8, **_windowed(4096))),
    **dict.fromkeys(("mixtral", "phimoe"), _decoder(8, **_windowed(None))),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _decoder(8, **_switched(80))
    ),
    "bloom": _decoder(alibi=True),
    "clip_text_model": _decoder(),
    "cohere2": _decoder(**_windowed(4096, 4)),
    "dbrx": _decoder(kv_n_heads=1),
    "exaone4": _decoder(32, **_windowed(4096, 4)),
    "falcon": _decoder(multi_query=True, new_decoder_architecture=False, alibi=False),
    "gemma": _decoder(16, 256),
    "gemma2": _decoder(
        4, 256, query_pre_attn_scalar=256, attn_logit_softcapping=50.0, **_windowed(4096, 2)
    ),
    # Google's own files for Gemma 3 leave out even the number of heads.
    "gemma3_text": _decoder(
        4, 256, num_attention_heads=8, query_pre_attn_scalar=256, **_windowed(4096, 6)
    ),
    "glm4_moe": _decoder(8),
    "gpt2": _decoder(scale_attn_weights=True),
    "gpt_bigcode": _decoder(multi_query=True, scale_attn_weights=True),
    "gpt_oss": ModelType(defaults=_GPT_OSS, sinks=True),
    "mpt": _decoder(alibi=True, softmax_scale=None),
    "olmo3": _decoder(**_windowed(4096, 4)),
    "phi3": _decoder(**_windowed(None)),
    "qwen2": _decoder(32, **_switched(28)),
    "qwen2_moe": _decoder(16, **_switched(None)),
    "qwen3": _decoder(32, 128, **_switched(28)),
    "qwen3_moe": _decoder(4, **_switched(0)),
    "qwen3_next": ModelType("gated_delta_hybrid", _QWEN3_NEXT),
    "qwen3_vl_text": _decoder(32, 128),
    "smollm3": _decoder(4, **_switched(None) | {"sliding_window": None}),
    "stablelm": _decoder(32),
    "starcoder2": _decoder(2, **_windowed(None)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), ModelType("latent", {"kv_lora_rank": None})),
    **dict.fromkeys(
        ("bert", "electra", "roberta", "xlm-roberta"), ModelType("encoder", {"is_decoder": False})
    ),
    **dict.fromkeys(("albert", "distilbert", "siglip_text_model"), ModelType("encoder")),
    "modernbert": ModelType("encoder", {"local_attention": 128, "global_attn_every_n_layers": 3}),
    "wav2vec2": ModelType("encoder"),
    **dict.fromkeys(("vit", "dinov2", "clip_vision_model"), ModelType("vision", extra_tokens=1)),
    "deit": ModelType("vision", extra_tokens=2),
    "siglip_vision_model": ModelType("vision"),
    **dict.fromkeys(("t5", "mt5"), ModelType("t5", {"d_kv": 64})),
    **dict.fromkeys(("bart", "marian", "mbart", "whisper"), ModelType("encoder_decoder")),
}

# These hold a `text_config` and a `vision_config`, and change neither's attention on plain input.
COMPOSITE_TYPES = (
    *("clip", "siglip", "gemma3", "idefics3", "smolvlm", "internvl", "llava", "llava_next"),
    *("llava_onevision", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
)

# Where a multimodal model's config may hold that of its text model.
TEXT_CONFIGS = ("text_config", "llm_config", "language_config")

# Fields that change attention. Set in a type that is not known to honour it, one is refused.
ATTENTION_FIELDS = (
    *("sliding_window", "attention_chunk_size", "attention_window", "local_attention"),
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "softmax_scale"),
    *("scale_attn_by_inverse_layer_idx", "alibi", "kv_lora_rank", "multi_query", "prefix_lm"),
    *("use_bidirectional_attention", "add_cross_attention", "dual_chunk_attention_config"),
    "per_layer_config",
)

# Values of `position_embedding_type` that add nothing to the logits.
PLAIN_POSITIONS = (
    "absolute",
    "learned",
    "nope",
    "rope",
    "rope_gptj",
    "rotary",
    "sine",
    "sinusoidal",
)


def may_change_attention(name: str) -> bool:
    """Whether, by its name alone, a field that no known code reads could alter a case."""
    about = re.search(
        r"attn|attention|heads?(_|$)|window|alibi|sink|sparse|(^|_)(kv|qk|dsa)_|index_topk", name
    )
    outside = re.search(
        r"drop|bias|norm|gate|output_|flash|mamba|linear|lm_head|video|attn_res_|kv_cache_dtype",
        name,
    )
    return bool(about and not outside)


def may_size_linear_layers(name: str) -> bool:
    """Whether, by its name alone, a field could give the sizes or the places of linear layers."""
    is_about_them = re.search(r"mamba|linear|ssm|kda|gdn", name)
    return bool(is_about_them and re.search(r"head|group|state|dim|layers", name))
