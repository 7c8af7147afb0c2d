"""Well-known models, as the attention fields of their config.json."""

from typing import Any


def _config(model_type: str, heads: int, kv_heads: int, dim: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    return {"model_type": model_type, **sizes, **more}


_MISTRAL = _config("mistral", 32, 8, 128, sliding_window=4096)
_GPT_OSS = _config("gpt_oss", 64, 8, 64, sliding_window=128)
_VIT = _config("vit", 12, 12, 64, image_size=224, patch_size=16)

PRESETS = {
    "llama3-8b": _config("llama", 32, 8, 128),
    "llama3-70b": _config("llama", 64, 8, 128),
    "mistral-7b": _MISTRAL,
    "mistral-7b-v0.1": _MISTRAL,
    "qwen2.5-7b": _config("qwen2", 28, 4, 128),
    "qwen3-32b": _config("qwen3", 64, 8, 128),
    "qwen3-next": _config(
        "qwen3_next",
        16,
        2,
        256,
        num_hidden_layers=48,
        full_attention_interval=4,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "gemma2-9b": _config(
        "gemma2",
        16,
        8,
        256,
        sliding_window=4096,
        attn_logit_softcapping=50,
        query_pre_attn_scalar=256,
    ),
    "gemma3-27b": _config(
        "gemma3_text", 32, 16, 128, sliding_window=1024, query_pre_attn_scalar=168
    ),
    "gpt-oss": _GPT_OSS,
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": _GPT_OSS,
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "num_attention_heads": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "kv_lora_rank": 512,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
    },
    "gpt2": _config("gpt2", 12, 12, 64, n_positions=1024),
    "bert-base": _config("bert", 12, 12, 64, max_position_embeddings=512),
    "vit-b16": _VIT,
    "vit-base": _VIT,
}
