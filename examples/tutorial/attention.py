import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def forward(Q, K, V, Out, scale, queries, keys, dim, group, TILE: tl.constexpr, DIM: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)
    channels = tl.arange(0, DIM)[None, :]
    q_at = (head * queries + rows[:, None]) * dim + channels
    q_mask = (rows[:, None] < queries) & (channels < dim)
    q = tl.load(Q + q_at, q_mask, other=0.0)

    top = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, DIM], tl.float32)
    for start in range(0, keys, TILE):
        columns = start + tl.arange(0, TILE)
        kv_at = (head // group * keys + columns[:, None]) * dim + channels
        kv_mask = (columns[:, None] < keys) & (channels < dim)
        k = tl.load(K + kv_at, kv_mask, other=0.0)
        v = tl.load(V + kv_at, kv_mask, other=0.0)

        logits = tl.dot(q, tl.trans(k)) * scale
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp(logits - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        out = out * shrink[:, None] + tl.dot(weights.to(v.dtype), v)
        top = new_top
    tl.store(Out + q_at, out / total[:, None], q_mask)


def attention(q, k, v):
    batch, heads, queries, dim = q.shape
    if v.shape[3] != dim or dim > 128:
        raise NotImplementedError("it takes one head dim, of at most 128")
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    sizes = queries, k.shape[2], dim, heads // k.shape[1]
    grid = batch * heads, triton.cdiv(queries, TILE)
    with torch.cuda.device_of(q):
        forward[grid](q, k, v, out, dim**-0.5, *sizes, TILE, max(16, triton.next_power_of_2(dim)))
    return out
