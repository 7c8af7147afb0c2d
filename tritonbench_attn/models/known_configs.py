"""From the config.json of a listed model type to its layers, without transformers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tritonbench_attn.errors import UsageError, warn
from tritonbench_attn.models.layer import Layer, context_length, in_tower, latent_decode
from tritonbench_attn.models.types import (
    ATTENTION_FIELDS,
    COMPOSITE_TYPES,
    MODEL_TYPES,
    PLAIN_POSITIONS,
)

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LINEAR_LAYERS = "its linear_attention layers are left out: this model_type has none that are known"
_CAUSAL = ("decoder", "latent", "gated_delta_hybrid")


class Unlisted(UsageError):
    """The config may be sound, but it takes the model's own implementation to read it."""


def read_layers(stored: Mapping[str, Any]) -> list[Layer]:
    """Reads a config's layers. Of a model with several towers, it reads the text model's."""
    if stored.get("model_type") in COMPOSITE_TYPES and "text_config" in stored:
        return read_tower("text", stored)
    return _layers(stored)


def read_tower(name: str, stored: Mapping[str, Any]) -> list[Layer]:
    key = f"{name}_config"
    if not isinstance(stored.get(key), dict):
        raise Unlisted(f"{key} is missing, or is not a JSON object")
    try:
        layers = _layers(stored[key])
    except UsageError as error:  # a tower's config may rely on the defaults of the whole model
        raise Unlisted(f"{key}: {error}") from error
    return in_tower(name, layers)


class _Config:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        name = stored.get("model_type")
        if not isinstance(name, str):
            raise UsageError("model_type is missing, and it decides what the other fields mean")
        if name not in MODEL_TYPES:
            raise Unlisted(f"model_type {name[:60]!r} is not built in")
        self.type = MODEL_TYPES[name]
        nested = stored.get("attn_config")
        self.values = {
            **self.type.defaults,
            **(nested if isinstance(nested, dict) else {}),
            **stored,
        }
        for key in ATTENTION_FIELDS:
            if self.values.get(key) and key not in self.type.defaults:
                raise Unlisted(f"{key} is set, and what it does in a {name} model is not known")
        for key, plain in (
            ("position_embedding_type", PLAIN_POSITIONS),
            ("attn_type", ("multihead_attention",)),
            ("is_causal", (self.type.architecture in _CAUSAL,)),
        ):
            if self.values.get(key) not in (None, *plain):
                raise self.refusal(key, "one that can be expressed as a case")

    def refusal(self, name: str, wanted: str) -> UsageError:
        return UsageError(f"{name} is {repr(self.values[name])[:60]}, not {wanted}")

    def size(self, *spellings: str) -> int | None:
        found = {name: self.values[name] for name in spellings if self.values.get(name) is not None}
        for name, value in found.items():
            if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:
                raise self.refusal(name, "a positive whole number")
        if len(set(found.values())) > 1:
            raise UsageError(f"{' and '.join(found)} disagree")
        return next(map(int, found.values()), None)

    def needed(self, *spellings: str) -> int:
        if (value := self.size(*spellings)) is None:
            raise UsageError(f"{' or '.join(spellings)} is missing")
        return value

    def number(self, name: str) -> float | None:
        if (value := self.values.get(name)) is None:
            return None
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.refusal(name, "a positive number")
        return float(value)

    def switch(self, name: str, *, absent: bool = False) -> bool:
        if name not in self.type.defaults:
            return absent
        if self.values[name] not in (True, False, None):
            raise self.refusal(name, "true or false")
        return bool(self.values[name])


def _layers(stored: Mapping[str, Any]) -> list[Layer]:
    config = _Config(stored)
    return list(_READERS[config.type.architecture](config))


def _heads(config: _Config, *spellings: str) -> dict[str, Any]:
    heads = config.needed(*spellings or _HEADS)
    if (dim := config.size("head_dim", "d_kv")) is None:
        dim, left_over = divmod(config.needed(*_WIDTH), heads)
        if left_over:
            raise UsageError(f"head_dim is missing, and {heads} heads do not divide hidden_size")
    kv_heads = _kv_heads(config) or heads
    if heads % kv_heads:
        raise UsageError(f"num_key_value_heads ({kv_heads}) does not divide the {heads} heads")
    return {"n_heads": heads, "n_heads_kv": kv_heads, "d_head": dim, "d_head_v": dim}


def _kv_heads(config: _Config) -> int | None:
    if "multi_query" not in config.type.defaults:
        return config.size("kv_n_heads" if "kv_n_heads" in config.values else "num_key_value_heads")
    if config.switch("new_decoder_architecture"):
        return config.size("num_kv_heads")
    return 1 if config.switch("multi_query") else None


def _context(config: _Config) -> dict[str, int]:
    return context_length(config.size("n_positions") or config.size("max_position_embeddings"))


def _decoder(config: _Config) -> Iterator[Layer]:
    fields = _heads(config) | {"causal": True}
    features = {
        "scale": _scale(config),
        "softcap": config.number("attn_logit_softcapping"),
        "alibi": config.switch("alibi"),
        "sinks": config.type.sinks,
    }
    fields |= {name: value for name, value in features.items() if value}
    windows = _windows(config)
    for window in windows:
        kind = "" if len(windows) == 1 else "sliding" if window else "full"
        local = {"window": (window - 1, 0)} if window else {}
        yield Layer(kind, fields | local, _context(config), decode={})


def _scale(config: _Config) -> float | None:
    for name in ("query_pre_attn_scalar", "attention_multiplier"):
        if name in config.type.defaults and config.values[name] is None:
            raise config.refusal(name, "a positive number")
    if scalar := config.number("query_pre_attn_scalar"):
        return float(scalar**-0.5)
    if not config.switch("scale_attn_weights", absent=True):
        return 1.0
    return config.number("attention_multiplier") or config.number("softmax_scale")


def _windows(config: _Config) -> list[int | None]:
    """Returns the distinct windows, in keys, in the order of the layers. None is full attention."""
    is_on = config.switch("use_sliding_window", absent=True)
    window = (
        config.size("sliding_window") if is_on and config.values.get("sliding_window") else None
    )
    if (is_sliding := _listed_layers(config)) is None:
        is_sliding = _patterned_layers(config) if window else [False]
    if any(is_sliding) and not window:
        raise UsageError("layer_types has sliding_attention, but sliding_window is off or missing")
    return list(dict.fromkeys(window if sliding else None for sliding in is_sliding))


def _listed_layers(config: _Config) -> list[bool] | None:
    if (types := config.values.get("layer_types")) is None:
        return None
    if not isinstance(types, list):
        raise config.refusal("layer_types", "a list")
    for kind in types:
        if kind not in ("full_attention", "sliding_attention", "linear_attention"):
            raise Unlisted(f"layer_types has {repr(kind)[:60]}, which is not a known kind")
    if found := [kind == "sliding_attention" for kind in types if kind != "linear_attention"]:
        if len(found) < len(types):
            warn(_LINEAR_LAYERS)
        return found
    raise UsageError("layer_types has no layer with softmax attention")


def _patterned_layers(config: _Config) -> list[bool]:
    if "max_window_layers" in config.type.defaults:
        if (first := config.type.defaults["max_window_layers"]) is None:
            raise Unlisted("layer_types is missing, so it is not known which layers are windowed")
        if first == 0 or config.values["max_window_layers"] == 0:
            return [True]
        first = config.needed("max_window_layers")
        return [False, config.needed(*_DEPTH) > first]
    if config.type.defaults["sliding_window_pattern"] is None:
        if config.values["sliding_window_pattern"] is not None:
            raise config.refusal("sliding_window_pattern", "something this model_type honours")
        return [True]
    every = config.needed("sliding_window_pattern")
    depth = config.size(*_DEPTH) or every
    return [every > 1, depth < every]


def _gated_delta_hybrid(config: _Config) -> Iterator[Layer]:
    full, linear = _hybrid_counts(config)
    if full:
        fields = _heads(config) | {"causal": True}
        yield Layer("full" if linear else "", fields, _context(config), decode={}, count=full)
    if linear:
        yield Layer("linear", _gated_delta_heads(config), _context(config), decode={}, count=linear)


def _hybrid_counts(config: _Config) -> tuple[int, int]:
    """Returns the numbers of full and of linear layers."""
    if (types := config.values.get("layer_types")) is None:
        depth = config.needed("num_hidden_layers")
        full = depth // config.needed("full_attention_interval")
        return full, depth - full
    if not isinstance(types, list) or not types:
        raise config.refusal("layer_types", "a list of layers")
    for kind in types:
        if kind not in ("full_attention", "linear_attention"):
            raise Unlisted(f"layer_types has {repr(kind)[:60]}, which is not a known kind")
    if config.size("num_hidden_layers") not in (None, len(types)):
        raise config.refusal("num_hidden_layers", f"the {len(types)} that layer_types lists")
    return types.count("full_attention"), types.count("linear_attention")


def _gated_delta_heads(config: _Config) -> dict[str, Any]:
    heads = config.needed("linear_num_value_heads")
    key_heads = config.needed("linear_num_key_heads")
    if heads % key_heads:
        raise UsageError(
            f"linear_num_key_heads ({key_heads}) does not divide linear_num_value_heads ({heads})"
        )
    return {
        "variant": "gdn",
        "n_heads": heads,
        "n_heads_kv": key_heads,
        "d_head": config.needed("linear_key_head_dim"),
        "d_head_v": config.needed("linear_value_head_dim"),
    }


def _latent(config: _Config) -> Iterator[Layer]:
    heads, rope = config.needed(*_HEADS), config.needed("qk_rope_head_dim")
    dim, rank = config.needed("qk_nope_head_dim") + rope, config.needed("kv_lora_rank")
    fields = {"n_heads": heads, "n_heads_kv": heads, "d_head": dim, "causal": True}
    scale = dim**-0.5 * _yarn_factor(config) ** 2
    yield Layer(
        "",
        fields | {"d_head_v": config.needed("v_head_dim"), "scale": scale},
        decode=latent_decode(rank, rope),
    )


def _yarn_factor(config: _Config) -> float:
    name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.values.get(name) or {}
    try:
        if rope.get("rope_type", rope.get("type")) in (None, "default"):
            return 1.0
        strength = rope.get("mscale_all_dim") or 0
        return float(1 + 0.1 * strength * math.log(max(1, rope["factor"]))) if strength else 1.0
    except (AttributeError, KeyError, TypeError, OverflowError):
        raise config.refusal(name, "an object with a numeric factor and mscale_all_dim") from None


def _encoder(config: _Config) -> Iterator[Layer]:
    causal = config.switch("is_decoder")
    fields, context = _heads(config) | {"causal": causal}, _context(config)
    if "local_attention" not in config.type.defaults:
        yield Layer("", fields, context, decode={} if causal else None)
        return
    is_sliding = _listed_layers(config) or [False, config.needed("global_attn_every_n_layers") > 1]
    reach = config.needed("local_attention") // 2
    for sliding in dict.fromkeys(is_sliding):
        local = {"window": (reach, reach)} if sliding else {}
        yield Layer("sliding" if sliding else "full", fields | local, context)


def _vision(config: _Config) -> Iterator[Layer]:
    patches = (config.needed("image_size") // config.needed("patch_size")) ** 2
    tokens = patches + config.type.extra_tokens
    yield Layer("", _heads(config) | {"causal": False}, {"seq_len": tokens})


def _t5(config: _Config) -> Iterator[Layer]:
    fields, context = _heads(config) | {"scale": 1.0, "causal": False}, _context(config)
    yield Layer("encoder", fields | {"bias": "relative"}, context)
    yield Layer("decoder", fields | {"bias": "relative", "causal": True}, context, decode={})
    yield Layer("cross", fields, context, decode={})


def _encoder_decoder(config: _Config) -> Iterator[Layer]:
    source, target = (
        {"seq_len": n} if (n := config.size(f"max_{side}_positions")) else _context(config)
        for side in ("source", "target")
    )
    encoder, decoder = (
        _heads(config, f"{side}_attention_heads") for side in ("encoder", "decoder")
    )
    keys = config.size("max_source_positions")  # Whisper pads all audio to this length
    yield Layer("encoder", encoder | {"causal": False}, source)
    yield Layer("decoder", decoder | {"causal": True}, target, decode={})
    yield Layer("cross", decoder | {"causal": False}, target, decode={}, keys=keys)


_READERS = {
    "decoder": _decoder,
    "gated_delta_hybrid": _gated_delta_hybrid,
    "latent": _latent,
    "encoder": _encoder,
    "vision": _vision,
    "t5": _t5,
    "encoder_decoder": _encoder_decoder,
}
