description: Training, prefill and decoding at real sizes, to compare one night with the next.
cases:
  - op: flash_attention
    batch: 4
    n_heads: 16
    d_head: [64, 128]
    seq_len: [1024, 4096]
    causal: [false, true]
    mode: [fwd, bwd]
  - op: flash_attention
    model: [llama3-8b, gemma2-9b, gpt-oss, deepseek-v3]
    batch: 1
    seq_len: 8192
    mode: [fwd, bwd]
  - op: flex_attention
    mod_type: all
    batch: 4
    n_heads: 16
    d_head: 128
    seq_len: 2048
    mode: [fwd, bwd]
  - op: varlen_attention
    model: llama3-8b
    batch: 32
    seq_len: 4096
    q_lens: lognormal,seed=0
    mode: [fwd, bwd]
  - op: decoding_attention
    model: llama3-8b
    batch: [1, 64]
    seq_len_kv: 8192
    kv_lens: uniform,seed=0
    page_size: [0, 256]
  - op: fp8_attention
    batch: 4
    n_heads: 16
    d_head: 128
    seq_len: 4096
    causal: [false, true]
  - op: blackwell_attentions
    batch: 4
    n_heads: 48
    d_head: 128
    seq_len: 8192
    causal: [false, true]
  - op: linear_attention
    model: qwen3-next
    batch: 1
    seq_len: 8192
    mode: [fwd, bwd]
  - op: linear_attention
    model: qwen3-next
    batch: [1, 64]
    seq_len: 1
    pool_size: 256
