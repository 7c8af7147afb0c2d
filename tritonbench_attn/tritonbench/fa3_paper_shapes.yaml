# tritonbench's --input-types FA3_PAPER_SHAPES: 16k tokens in a batch, and a hidden size of 2048.
- {batch: 32, seq_len: 512, n_heads: 16, d_head: 128}
- {batch: 16, seq_len: 1024, n_heads: 16, d_head: 128}
- {batch: 8, seq_len: 2048, n_heads: 16, d_head: 128}
- {batch: 4, seq_len: 4096, n_heads: 16, d_head: 128}
- {batch: 2, seq_len: 8192, n_heads: 16, d_head: 128}
- {batch: 1, seq_len: 16384, n_heads: 16, d_head: 128}
