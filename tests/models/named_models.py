"""Today's models, as the fields of their config.json that shape them, with their cases."""

import copy

_LATENT = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 8,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "torch_dtype": "bfloat16",
}
_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
_YARN |= {"original_max_position_embeddings": 4096}


def _heads(heads, kv_heads, **more):
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


CONFIGS = {
    "llama4-scout": {
        "model_type": "llama4",
        "text_config": _heads(40, 8, model_type="llama4_text", head_dim=128, hidden_size=5120)
        | {"attention_chunk_size": 8192, "num_hidden_layers": 48, "num_local_experts": 16},
        "vision_config": {"model_type": "llama4_vision_model", "num_attention_heads": 16}
        | {"hidden_size": 1408, "image_size": 336, "patch_size": 14, "num_hidden_layers": 34},
    },
    "deepseek-v3": _LATENT
    | _heads(128, 128, model_type="deepseek_v3", rope_scaling=_YARN | {"factor": 40}),
    "deepseek-v3.2": _LATENT
    | _heads(128, 128, model_type="deepseek_v32", rope_scaling=_YARN | {"factor": 40})
    | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    "kimi-k2": _LATENT
    | _heads(64, 64, model_type="kimi_k2", rope_scaling=_YARN | {"factor": 32.0})
    | {"architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 384}
    | {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}},
    "glm-5": _LATENT
    | _heads(64, 64, model_type="glm_moe_dsa", hidden_size=6144, num_hidden_layers=78)
    | {"head_dim": 64, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128},
    "qwen3.5-27b": {
        "model_type": "qwen3_5",
        "text_config": _heads(24, 4, model_type="qwen3_5_text", head_dim=256, hidden_size=5120)
        | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16}
        | {"num_hidden_layers": 64, "attn_output_gate": True},
        "vision_config": {"model_type": "qwen3_5", "num_heads": 16, "hidden_size": 1152}
        | {"depth": 27, "patch_size": 16},
    },
    "qwen2.5-vl-7b": _heads(28, 4, model_type="qwen2_5_vl", hidden_size=3584, num_hidden_layers=28)
    | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    | {
        "vision_config": {"num_heads": 16, "hidden_size": 1280, "depth": 32, "patch_size": 14}
        | {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
    },
    "gemma4-26b": {
        "model_type": "gemma4",
        "audio_config": None,
        "text_config": _heads(16, 8, model_type="gemma4_text", head_dim=256, hidden_size=2816)
        | {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
        | {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
        | {"num_hidden_layers": 30, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
        | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0},
        "vision_config": _heads(16, 16, model_type="gemma4_vision", head_dim=72, hidden_size=1152)
        | {"num_hidden_layers": 27, "patch_size": 16, "pooling_kernel_size": 3},
    },
    "nemotron-h-56b": _heads(64, 8, model_type="nemotron_h", hidden_size=8192)
    | {"attention_head_dim": 128, "sliding_window": None, "chunk_size": 128, "mamba_num_heads": 256}
    | {"hybrid_override_pattern": "M-M-M-M*" + "-M-M-M-M-M*" * 9 + "-M-M-M-M-M-"}
    | {"auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}},
    "granite4-h-small": _heads(32, 8, model_type="granitemoehybrid", hidden_size=4096)
    | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "num_hidden_layers": 40}
    | {"attention_multiplier": 0.0078125, "position_embedding_type": "nope"}
    | {"num_local_experts": 72, "num_experts_per_tok": 10, "mamba_n_heads": 128},
    "command-r7b": _heads(32, 8, model_type="cohere2", hidden_size=4096, head_dim=128)
    | {"num_hidden_layers": 32, "sliding_window": 4096, "sliding_window_pattern": 4}
    | {"position_embedding_type": "rope_gptj"},
    "whisper-small": {"model_type": "whisper", "d_model": 768}
    | {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    | {"max_source_positions": 1500, "max_target_positions": 448},
    "flux.1-dev": {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.30.0.dev0"}
    | {"num_attention_heads": 24, "attention_head_dim": 128, "guidance_embeds": True}
    | {"num_layers": 19, "num_single_layers": 38, "joint_attention_dim": 4096},
    "flux.2-dev": {"_class_name": "Flux2Transformer2DModel", "num_attention_heads": 48}
    | {"attention_head_dim": 128, "num_layers": 8, "num_single_layers": 48},
    "wan2.1-i2v-14b": {"_class_name": "WanTransformer3DModel", "patch_size": [1, 2, 2]}
    | {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40, "in_channels": 36}
    | {"image_dim": 1280, "added_kv_proj_dim": 5120, "text_dim": 4096, "ffn_dim": 13824},
}

_SMALL = {
    **dict.fromkeys(("num_attention_heads", "num_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "encoder_attention_heads", "index_n_heads"), 2),
    **dict.fromkeys(("hidden_size", "d_model", "global_head_dim", "kv_lora_rank"), 32),
    **dict.fromkeys(("head_dim", "q_lora_rank", "qk_nope_head_dim", "index_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "v_head_dim", "mamba_n_heads", "mamba_num_heads"), 8),
    **dict.fromkeys(("n_routed_experts", "num_local_experts", "patch_size"), 2),
    **dict.fromkeys(("num_hidden_layers", "depth"), 8),
    "num_experts_per_tok": 1,
    "num_global_key_value_heads": 1,
    "attention_multiplier": 0.4,
    "sliding_window": 4,
    "attention_chunk_size": 5,
    "index_topk": 6,
    "window_size": 8,
    "image_size": 8,
    "max_source_positions": 20,
    "fullatt_block_indexes": [3],
    "hybrid_override_pattern": "M-M*-",
    "attention_head_dim": 16,
}
# These are left to their defaults above, as they do not bear on attention.
_ALSO_SMALL = {
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 8),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 50),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),  # logits large enough to show a scale
}


def shrunken(name):
    """The same model, small enough to run, with masks that show within a few tokens."""
    config = copy.deepcopy(CONFIGS[name])
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part |= {key: value for key, value in _SMALL.items() if key in part} | _ALSO_SMALL
        if "layer_types" in part:
            part["layer_types"] = part["layer_types"][:7] + part["layer_types"][-1:]
    if "kv_lora_rank" in config:
        config["num_key_value_heads"] = 4
    if name == "llama4-scout":
        config["vision_config"] |= {"intermediate_size": 128, "projector_input_dim": 8}
        config["vision_config"] |= {"projector_output_dim": 8, "vision_output_dim": 8}
    if name == "qwen2.5-vl-7b":
        config["rope_scaling"]["mrope_section"] = [2, 1, 1]
    if name == "nemotron-h-56b":
        config["head_dim"] = 16
    return config
