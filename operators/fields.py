"""Flags that operators share, each of which is a field of the case."""

HEADS = ("n_heads", "n_heads_kv", "d_head", "d_head_v")
LOGITS = ("causal", "window", "chunk_size", "softcap", "scale", "alibi", "sinks")
SERVING = ("kv_dtype", "v_from_k", "top_k")
BLOCKS = ("block_size", "block_density", "block_sharing")
TRAINING = ("dropout", "deterministic")
