description: One small case of each operator. It is quick on a CPU too.
defaults: {n_heads: 4, d_head: 64}
cases:
  - {op: flash_attention, batch: 1, n_heads_kv: 2, seq_len: 128, causal: true, mode: [fwd, bwd]}
  - {op: flex_attention, batch: 1, seq_len: 128, mod_type: sliding_window, sliding_window_size: 32}
  - {op: decoding_attention, n_heads_kv: 1, kv_lens: [256, 37], page_size: 64}
  - {op: varlen_attention, q_lens: [96, 0, 33], causal: true}
  - {op: fp8_attention, batch: 1, seq_len: 128}
  - {op: blackwell_attentions, batch: 1, seq_len: 128, window: [32, 0]}
  - {op: linear_attention, variant: gdn, batch: 1, n_heads_kv: 2, seq_len: 128}
