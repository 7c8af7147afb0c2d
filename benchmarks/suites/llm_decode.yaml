description: Serving well-known models from a KV cache.
defaults: {op: decoding_attention, model: llama3-8b}
cases:
  - label: one long request
    model: [llama3-8b, llama3-70b, gpt-oss, deepseek-v3]
    batch: 1
    seq_len_kv: [8192, 65536]
  - label: uneven batch
    model: [llama3-8b, qwen2.5-7b, gemma3-27b, gpt-oss, deepseek-v3]
    batch: 64
    seq_len_kv: 8192
    kv_lens: lognormal,min=16,seed=0
    page_size: [0, 256]
  - label: speculative
    batch: 16
    seq_len: [4, 8]
    seq_len_kv: 8192
    kv_lens: uniform,min=16,seed=0
  - label: chunked prefill
    q_lens: 512,63x1
    seq_len_kv: 8192
    kv_lens: uniform,min=512,seed=0
    page_size: 256
  - label: quantised cache
    model: [llama3-8b, llama3-70b, gpt-oss, deepseek-v3]
    batch: 64
    seq_len_kv: 8192
    kv_lens: lognormal,min=16,seed=0
    page_size: 64
    kv_dtype: [fp8, int8]
  - label: sparse, as DeepSeek V3.2
    model: deepseek-v3
    batch: 16
    seq_len_kv: [8192, 65536]
    page_size: 64
    top_k: 2048
  - label: tree of drafts
    batch: 16
    tree: 4,2,2
    seq_len_kv: 8192
    kv_lens: uniform,min=32,seed=0
    page_size: [0, 256]
  - label: chunked attention, as Llama 4
    batch: 16
    seq_len_kv: 32768
    kv_lens: uniform,min=16,seed=0
    page_size: 256
    chunk_size: 8192
