"""Attention written straight from its definition, sharing no code with the reference."""

import math

import torch


def visible(case, b, h, row, key, mask_mod=None, tensors=None):
    queries, keys = case.lengths[b]
    at = (0, sum(case.q_lens[:b]) + row) if case.q_lens else (b, row)
    node = key - (keys - queries)
    position = row + keys - queries
    left, right = case.window or (-1, -1)
    documents = [d for d, length in enumerate(case.doc_lens or ()) for _ in range(length)]
    return (
        key < keys
        and not (case.causal and key > position)
        and not (left >= 0 and key < position - left)
        and not (right >= 0 and key > position + right)
        and (not case.chunk_size or key // case.chunk_size == position // case.chunk_size)
        and (case.prefix_len is None or key < case.prefix_len or key <= position)
        and (not documents or documents[row] == documents[key])
        and (not case.top_k or key in tensors["key_indices"][at].tolist())
        and (not case.tree or node < 0 or bool(tensors["tree_mask"][b, row, node]))
        and (
            not case.block_size
            or bool(tensors["block_mask"][b, h, row // case.block_size, key // case.block_size])
        )
        and (mask_mod is None or bool(mask_mod(*map(torch.tensor, (b, h, row, key)))))
    )


def attention(inputs, dtype=torch.float64, mask_mod=None, score_mod=None):
    """`out`, `lse` and every gradient, by autograd, one row at a time."""
    case = inputs.case
    t = dict(inputs.tensors)
    t |= {name: t[name].to(dtype).requires_grad_() for name in inputs.learnable}
    t |= {name: t[name].to(dtype) for name in ("q", "k", "v") if case.kv_dtype}
    if case.v_from_k:
        t["v"] = t["k"][..., : case.d_head_v]
    out = torch.zeros(inputs.grad_out.shape, dtype=dtype)
    lse = torch.full(out.shape[:3], -math.inf, dtype=dtype)
    for b, (queries, keys) in enumerate(case.lengths):
        for h in range(case.n_heads):
            for row in range(queries):
                at = (0, h, sum(case.q_lens[:b]) + row) if case.q_lens else (b, h, row)
                seen = [j for j in range(keys) if visible(case, b, h, row, j, mask_mod, t)]
                logits = [_logit(case, t, at, b, row, j, score_mod) for j in seen]
                if case.sinks:
                    logits.append(t["sinks"][h])
                if logits:
                    lse[at] = torch.stack(logits).logsumexp(0).detach()
                    for weight, j in zip(torch.stack(logits).softmax(0), seen, strict=False):
                        out[at] += weight * _cached("v", case, t, b, h, j)
    if not inputs.learnable:
        return {"out": out, "lse": lse}
    leaves = [t[name] for name in inputs.learnable]
    loss = (out * inputs.grad_out).sum() + 0 * t["q"].sum()
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    named = {f"d{name}": g for name, g in zip(inputs.learnable, gradients, strict=True)}
    return {"out": out.detach(), "lse": lse, **named}


def _cached(name, case, t, b, h, j):
    slot = _slot(case, t, b, h, j)
    return t[name][slot] * (t[f"{name}_descale"][b, slot[1]] if case.kv_dtype else 1)


def _slot(case, t, b, h, j):
    g = h // (case.n_heads // case.n_heads_kv)
    if case.page_size:
        return int(t["page_table"][b, j // case.page_size]), g, j % case.page_size
    return (0, g, int(t["cu_seqlens_k"][b]) + j) if case.packed_kv else (b, g, j)


def _logit(case, t, at, b, row, j, score_mod):
    h = at[1]
    queries, keys = case.lengths[b]
    distance = row + keys - queries - j
    scale = 1 / math.sqrt(case.d_head) if case.scale is None else case.scale
    x = scale * t["q"][at] @ _cached("k", case, t, b, h, j)
    if case.softcap:
        x = case.softcap * torch.tanh(x / case.softcap)
    if score_mod:
        x = score_mod(x, *map(torch.tensor, (b, h, row, j)))
    if case.alibi:
        x = x - t["alibi_slopes"][h].to(x.dtype) * abs(distance)
    if case.bias == "relative":
        return x + t["relative_bias"][h, distance + case.seq_len - 1]
    if case.bias:
        return x + t["bias"][(b, h, row, j) if case.bias == "full" else (0, h, 0, j)]
    return x
