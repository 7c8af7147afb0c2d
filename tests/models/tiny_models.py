"""Real transformers architectures, randomly initialised at a size that runs in milliseconds."""

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs the models extra")

TOKENS = 12
_SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 6),
    **dict.fromkeys(("num_decoder_layers", "encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "encoder_attention_heads"), 2),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"), 8),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2),
    **dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group"), 1),
    **dict.fromkeys(("head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "v_head_dim", "rotary_dim", "patch_size"), 4),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), 50),
    "decoder_attention_heads": 4,
    "sliding_window": 5,
    "use_sliding_window": True,
    "max_window_layers": 3,
    "local_attention": 6,
    "query_pre_attn_scalar": 7,
    "attention_multiplier": 0.3,
    "attn_logit_softcapping": 3.0,
    "image_size": 12,
    "max_source_positions": TOKENS,
}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale_all_dim": 1.0}
_LATENT = {"num_key_value_heads": 4, "head_dim": 4, "rope_parameters": _YARN}
_PARTICULAR = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "minicpm3": {"num_key_value_heads": 4, "head_dim": 4},
    "gemma3_text": {"attn_logit_softcapping": None},
    "qwen2_vl_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "siglip_vision_model": {"vision_use_head": False},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 8, "moe_num_experts": 2},
    },
}


def tiny_config(model_type, **more):
    own = transformers.AutoConfig.for_model(model_type).to_dict()
    small = {name: value for name, value in _SMALL.items() if name in own}
    return transformers.AutoConfig.for_model(
        model_type, **small | _PARTICULAR.get(model_type, {}) | more
    )


def tiny_model(model_type, **more):
    torch.manual_seed(0)
    config = tiny_config(model_type, **more)
    if model_type == "siglip_text_model":  # AutoModel does not know it
        return transformers.SiglipTextModel(config).eval()
    return transformers.AutoModel.from_config(config).eval()
