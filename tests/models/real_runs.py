"""Runs a model for real, and holds layers to the attention that it computes.

It shares no code with how layers are learnt: it takes each eager call's tensors, mask and output,
and computes that output again from a layer's fields.
"""

import contextlib
import inspect
from dataclasses import dataclass
from unittest import mock

import torch

from tests.models.tiny_models import transformers


@dataclass
class RealCall:
    module: torch.nn.Module
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    seen: torch.Tensor  # [Sq, Sk]
    out: torch.Tensor  # [B, H, Sq, Dv]
    options: dict
    dropped: int = 0  # keys that a sliding cache no longer holds


@contextlib.contextmanager
def eager_calls():
    calls = []

    def interface(_, name, eager):
        def attend(module, q, k, v, attention_mask=None, **options):
            out, weights = eager(module, q, k, v, attention_mask, **options)
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
            if attention_mask is not None:
                seen = seen & (attention_mask[0, 0] == 0)
            if type(module).__name__ in ("WhisperAttention", "OPTAttention"):  # q comes scaled
                q = q / module.scaling
            calls.append(RealCall(module, q, k, v, seen, out.transpose(1, 2), options))
            return out, weights

        return attend

    spying = mock.patch.object(transformers.AttentionInterface, "get_interface", interface)
    with spying, torch.no_grad():
        yield calls


def text_calls(model, tokens, **inputs):
    """Those of a prefill of `tokens`, and of decoding one more."""
    names = inspect.signature(model.forward).parameters
    name = "decoder_input_ids" if "decoder_input_ids" in names else "input_ids"
    ids = torch.arange(2, 3 + tokens)[None]
    if name != "input_ids" and not inputs:
        inputs = {"input_ids": ids[:, :7]}
    with eager_calls() as prefill:
        output = model(**{name: ids[:, :-1]}, **inputs, use_cache=True)
    if (cache := output.get("cache")) is None:
        return prefill, []
    if name != "input_ids":
        inputs = {"encoder_outputs": (output.encoder_last_hidden_state,)}
    with eager_calls() as decode:
        model(**{name: ids[:, -1:]}, **inputs, cache=cache, use_cache=True)
    for call in decode:
        call.dropped = max(0, tokens + 1 - call.k.shape[2])
        if hasattr(call.module, "kv_b_proj"):
            _absorb(call, cache.layers[call.module.layer_idx])
    return prefill, decode


def _absorb(call, cached):
    """Restate a latent layer's call as serving runs it, on the cache itself."""
    rank, rope = cached.keys.shape[-1], cached.values.shape[-1]
    weights = call.module.kv_b_proj.weight.detach().view(call.q.shape[1], -1, rank)
    to_keys, to_values = weights.split([call.q.shape[-1] - rope, call.v.shape[-1]], dim=1)
    call.q = torch.cat([call.q[..., :-rope] @ to_keys, call.q[..., -rope:]], dim=-1)
    call.k, call.v = torch.cat([cached.keys, cached.values], dim=-1), cached.keys
    call.options["to_values"] = to_values


def joined(calls):
    """A module's calls on the windows of an image, as one call on the whole image."""
    for module in dict.fromkeys(call.module for call in calls):
        parts = [call for call in calls if call.module is module]
        q, k, v, out = (
            torch.cat([getattr(part, name) for part in parts], dim=2)
            for name in ("q", "k", "v", "out")
        )
        yield RealCall(module, q, k, v, torch.block_diag(*(part.seen for part in parts)), out, {})


def assert_same_attention(calls, layers):
    """Some layer reproduces each call, and each layer reproduces some call."""
    assert calls and layers
    fits = [[reproduces(fields, call) for fields in layers] for call in calls]
    for call, row in zip(calls, fits, strict=True):
        assert any(row), f"no layer is {type(call.module).__name__} on {call.q.shape}: {layers}"
    for fields, column in zip(layers, zip(*fits, strict=True), strict=True):
        assert any(column), f"the model never runs {fields}"


def reproduces(fields, call):
    q, k, v, options = call.q, call.k, call.v, call.options
    sizes = [fields[name] for name in ("n_heads", "n_heads_kv", "d_head", "d_head_v")]
    if sizes != [q.shape[1], k.shape[1], q.shape[3], v.shape[3]]:
        return False
    if bool(fields.get("v_from_k")) != torch.equal(k[..., : v.shape[3]], v):
        return False
    seen = _visible(fields, call)
    if seen is None or not torch.equal(seen, call.seen):
        return False
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    logits = q @ k.mT * (fields.get("scale") or q.shape[3] ** -0.5)
    if cap := fields.get("softcap"):
        logits = cap * torch.tanh(logits / cap)
    if fields.get("bias"):
        logits = logits + options["position_bias"]
    logits = logits.masked_fill(~seen, -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if fields.get("sinks"):
        if getattr(call.module, "sinks", None) is None:
            return False
        total = total.logaddexp(call.module.sinks.detach().view(-1, 1, 1))
    out = (logits - total).exp() @ v
    if "to_values" in options:
        out = out @ options["to_values"].mT
    return bool((out - call.out).abs().max() <= 1e-4 * call.out.abs().max())


def _visible(fields, call):
    key = torch.arange(call.k.shape[2]) + call.dropped
    position = key[-1] + 1 + torch.arange(-call.q.shape[2], 0)[:, None]
    seen = torch.ones_like(call.seen)
    if fields.get("causal"):
        seen &= key <= position
    left, right = fields.get("window") or (-1, -1)
    seen &= ((left < 0) | (key >= position - left)) & ((right < 0) | (key <= position + right))
    if chunk := fields.get("chunk_size"):
        seen &= key // chunk == position // chunk
    if top_k := fields.get("top_k"):  # the model chooses the keys, but not how many
        if not torch.equal(call.seen.sum(1), seen.sum(1).clamp(max=top_k)):
            return None
        seen &= call.seen
    return seen
