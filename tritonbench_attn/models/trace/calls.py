"""From one attention call to the fields of a case: exactly, or not at all."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tritonbench_attn.families.softmax.mask_fit import Inexpressible
from tritonbench_attn.models.layer import latent_decode
from tritonbench_attn.models.trace.weightless import has_values

_UNDERSTOOD = {
    *("scaling", "is_causal", "sliding_window", "softcap", "s_aux", "sinks", "position_bias"),
    "indices",
    # These pass through a layer, and change no logit.
    *("dropout", "deterministic", "position_ids", "use_cache", "cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


@dataclass(frozen=True)
class Call:
    fields: dict[str, Any]
    batch: int
    queries: int
    keys: int
    decode: dict[str, Any]  # what differs when it reads its cache


def head_fields(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> dict[str, Any]:
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]):
        raise Inexpressible("its q, k and v do not fit [B, H, S, D]")
    fields: dict[str, Any] = {
        "n_heads": q.shape[1],
        "n_heads_kv": k.shape[1],
        "d_head": q.shape[3],
        "d_head_v": v.shape[3],
    }
    if scale is not None and not math.isclose(scale, q.shape[3] ** -0.5, rel_tol=1e-12):
        fields["scale"] = float(scale)
    return fields


def read_call(
    module: nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: dict[str, Any] | None,
    options: dict[str, Any],
    cached: tuple[Tensor, Tensor] | None,
) -> Call:
    """Reads one call. `options` are the keywords of transformers' interface that are not None."""
    if unknown := sorted(options.keys() - _UNDERSTOOD):
        raise Inexpressible(f"its attention takes {unknown[0]}, whose effect is not known")
    q, k, v = qkv
    fields = head_fields(q, k, v, _scale(module, q, options))
    fields |= _mask(module, mask, options) | _logits(module, q, options)
    if decode := _decode(module, k, v, cached):
        fields.setdefault("scale", q.shape[3] ** -0.5)  # the cache's width must not change it
    return Call(fields, q.shape[0], q.shape[2], k.shape[2], decode)


def _scale(module: nn.Module, q: Tensor, options: dict[str, Any]) -> float | None:
    scale = options.get("scaling")
    if isinstance(scale, Tensor):
        raise Inexpressible("its softmax scale is a tensor")
    # Whisper and OPT give q the usual scale first, and then ask for a scale of 1.
    is_applied = scale == 1 and getattr(module, "scaling", None) == q.shape[-1] ** -0.5
    return None if is_applied else scale


def _mask(
    module: nn.Module, mask: dict[str, Any] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Returns the mask's fields. The keywords and the mask must agree, as kernels read either."""
    causal = bool(options.get("is_causal", getattr(module, "is_causal", False)))
    window = options.get("sliding_window")
    if (indices := options.get("indices")) is not None:
        top_k = getattr(getattr(module, "config", None), "index_topk", None)
        if indices.ndim != 3 or indices.shape[2] != top_k or window or not causal:
            raise Inexpressible("its sparse attention is not a causal choice of index_topk keys")
        return {"causal": True, "top_k": top_k}
    if mask is None:
        if causal or window:
            raise Inexpressible("it asks for a causal or windowed kernel, but builds no mask")
        return {"causal": False}
    if window and mask["causal"] and mask.get("window") != (window - 1, 0):
        raise Inexpressible(f"its mask disagrees with its sliding_window of {window}")
    return mask


def _logits(module: nn.Module, q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if softcap := options.get("softcap"):
        fields["softcap"] = float(softcap)
    if (sinks := options.get("s_aux", options.get("sinks"))) is not None:
        if sinks.shape != q.shape[1:2]:
            raise Inexpressible("its sinks are not one logit for each head")
        fields["sinks"] = True
    bias = options.get("position_bias")
    if bias is not None and (not has_values(bias) or bias.any()):
        if not hasattr(module, "relative_attention_num_buckets"):
            raise Inexpressible("it adds a bias that is not T5's relative one")
        fields["bias"] = "relative"
    return fields


def _decode(
    module: nn.Module, k: Tensor, v: Tensor, cached: tuple[Tensor, Tensor] | None
) -> dict[str, Any]:
    """Returns what differs when decoding from the layer's cache, which may hold only a latent."""
    rank = getattr(module, "kv_lora_rank", None)
    if cached is None:  # it reads another layer's cache, or has none
        if not rank:
            return {}
        if (rope := getattr(module, "qk_rope_head_dim", None)) is not None:
            return latent_decode(rank, rope)
    else:
        (k_heads, k_dim), (v_heads, v_dim) = (tensor.shape[1::2] for tensor in cached)
        if not rank and (k_heads, k_dim, v_dim) == (k.shape[1], k.shape[3], v.shape[3]):
            return {}
        if rank and (k_heads, v_heads, k_dim) == (1, 1, rank):
            return latent_decode(rank, v_dim)
    raise Inexpressible("what its cache holds is neither its keys and values nor their latent")
