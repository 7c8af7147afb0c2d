"""From a config.json to transformers' own model, with no weights, no network and no remote code."""

import contextlib
import copy
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.models.trace.watcher import IMPLEMENTATION, Trace
from tritonbench_attn.models.trace.weightless import weightless
from tritonbench_attn.models.types import (
    ATTENTION_FIELDS,
    PLAIN_POSITIONS,
    TEXT_CONFIGS,
    may_change_attention,
    may_size_linear_layers,
)
from tritonbench_attn.phrases import some

# These choose code, an activation or a format for the weights. None changes the layers' shapes.
_IGNORED = re.compile(
    r"auto_map|quantization(_config)?|(torch_)?dtype|_?(attn|experts)_implementation.*|hidden_act"
)
_MAX_LAYERS = 1000


def known_part(stored: Mapping[str, Any], notes: list[str]) -> Mapping[str, Any]:
    """Returns the config, or that of its text model if transformers knows only that one."""
    if _config_class(stored):
        return stored
    for key in TEXT_CONFIGS:
        text = stored.get(key)
        if isinstance(text, dict) and _config_class(text):
            _require_no_overrides(stored, key)
            notes.append(
                f"transformers lacks model_type {stored['model_type'][:60]!r}, so only its {key} "
                "is read, and any tower is left out"
            )
            return text
    raise UsageError(
        f"unknown model_type {stored['model_type'][:60]!r}: transformers "
        f"{transformers.__version__} does not have it, and a model's remote code is never run. "
        "Upgrade transformers, or use --shapes"
    )


def _require_no_overrides(stored: Mapping[str, Any], key: str) -> None:
    for name, value in stored.items():
        is_about_attention = name in ATTENTION_FIELDS or may_change_attention(name)
        differs = value and value != stored[key].get(name)
        if is_about_attention and differs and not _IGNORED.fullmatch(name):
            raise UsageError(f"{name} is set outside {key}, so its effect is not known")


def build_model(stored: Mapping[str, Any], notes: list[str]) -> Any:
    """Builds the model of a config that `known_part` returned."""
    config_class = _config_class(stored)
    if (name := str(stored.get("model_type"))) not in transformers.CONFIG_MAPPING:
        architecture = stored["architectures"][0]
        notes.append(f"model_type {name[:60]!r} is read as its architecture, {architecture}")
    if not any("head" in key or key.endswith(("_config", "coder")) for key in stored):
        notes.append("it gives no number of heads, so transformers' default is taken")
    Trace(nn.Module()).register()  # a model checks that its implementation exists
    try:
        return _whole_or_text_model(_config(config_class, _cleaned(stored)), notes)
    except UsageError:
        raise
    except Exception as error:
        if error.args == (IMPLEMENTATION,):  # it picks a class by that name
            raise UsageError("it computes attention by code of its own. Use --shapes") from error
        raise UsageError(f"transformers cannot build it: {summarize(error, 300)}") from error


def _config(config_class: Any, stored: dict[str, Any]) -> Any:
    """Makes the config. If that fails, the error names the fields without which it would not."""

    def without(omitted: str | None) -> Any:
        fields = {key: copy.deepcopy(value) for key, value in stored.items() if key != omitted}
        return config_class.from_dict(fields | {"model_type": config_class.model_type})

    try:
        return without(None)
    except Exception as error:
        causes = []
        for key in stored:
            with contextlib.suppress(Exception):
                without(key)
                causes.append(key)
        what = f"its {some(causes)}" if causes else "its config"
        raise UsageError(f"transformers rejects {what}: {summarize(error, 300)}") from error


def _whole_or_text_model(config: Any, notes: list[str]) -> Any:
    """Builds the model, or only its text model if a tower needs something, such as timm."""
    try:
        return _weightless_model(config)
    except Exception as error:
        if getattr(config, "text_config", None) is None:
            raise
        towers = ", ".join(key for key in config.sub_configs if key != "text_config")
        notes.append(
            f"its towers ({towers}) are left out, as transformers cannot build it with them: "
            f"{summarize(error, 200)}"
        )
        return _weightless_model(config.text_config)


def _weightless_model(config: Any) -> Any:
    model_class = _model_class(config)
    return weightless(
        lambda: model_class._from_config(
            config,
            dtype=torch.float32,
            attn_implementation=IMPLEMENTATION,
            # The others loop over the experts that were chosen, which takes values.
            experts_implementation="batched_mm",
        )
    )


def _config_class(stored: Mapping[str, Any]) -> Any:
    """Finds transformers' class for a config, or returns None."""
    if (name := str(stored.get("model_type"))) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name]
    # Kimi K2 has a type of its own, and says here that it is built as DeepSeek V3 is.
    match stored.get("architectures"):
        case [str(architecture)] if architecture in dir(transformers):
            return getattr(getattr(transformers, architecture), "config_class", None)
    return None


def _model_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_MAPPING:
        found = transformers.MODEL_MAPPING[type(config)]
        return found[0] if isinstance(found, tuple) else found
    package = sys.modules[type(config).__module__.rpartition(".")[0]]
    names = [name for name in dir(package) if re.search("(?<!PreTrained)Model$|For[A-Z]", name)]
    for name in sorted(names, key=len):
        if getattr(getattr(package, name), "config_class", None) is type(config):
            return getattr(package, name)
    raise UsageError(f"transformers has no model for a {config.model_type} config alone")


def _cleaned(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_cleaned(value) for value in stored]
    if not isinstance(stored, dict):
        return stored
    if stored.keys() == {"__float__"}:  # how transformers writes infinity
        return float(stored["__float__"])
    for key, value in stored.items():
        if re.search("layers?$|depth$", key) and type(value) is int and value > _MAX_LAYERS:
            raise UsageError(f"{key} is {value}; the limit is {_MAX_LAYERS:,}")
    return {key: _cleaned(value) for key, value in stored.items() if not _IGNORED.fullmatch(key)}


def unread_fields(stored: Mapping[str, Any], model: Any, *, has_own_code: bool) -> Iterator[str]:
    """Yields the fields that seem to change attention, and that the model never mentions.

    Other engines honour the well-known ones, and a model's own code may honour any.
    """
    for key, value in _unmentioned(stored, model).items():
        if key == "position_embedding_type":
            is_suspect = value not in PLAIN_POSITIONS
        elif key == "layer_types":
            is_suspect = any(kind != "full_attention" for kind in value)
        else:
            is_suspect = key in ATTENTION_FIELDS or (has_own_code and may_change_attention(key))
        if is_suspect:
            yield key


def unread_linear_fields(stored: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Returns the fields that seem to shape linear layers, and that the model never mentions."""
    unmentioned = _unmentioned(stored, model).items()
    return {key: value for key, value in unmentioned if may_size_linear_layers(key)}


def _unmentioned(stored: Mapping[str, Any], model: Any) -> dict[str, Any]:
    kinds = {type(part) for part in model.modules()} | {type(model.config)}
    kinds |= {type(part.config) for part in model.modules() if hasattr(part, "config")}
    files = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models")}
    source = "".join(inspect.getsource(sys.modules[file]) for file in files)
    words = {*re.findall(r"\w+", source)}
    return {
        key: value
        for key, value in stored.items()
        if value and key not in words and not _IGNORED.fullmatch(key)
    }
