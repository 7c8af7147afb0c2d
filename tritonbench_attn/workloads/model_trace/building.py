"""From a config.json to transformers' own model, with no weights, no network and no remote code."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.workloads.model_trace.watch import IMPLEMENTATION, Trace
from tritonbench_attn.workloads.model_trace.weightless import weightless
from tritonbench_attn.workloads.model_types import (
    ATTENTION_FIELDS,
    PLAIN_POSITIONS,
    may_change_attention,
)

# These choose code or a format for the weights. None of them changes attention.
_IGNORED = re.compile(
    r"auto_map|quantization_config|(torch_)?dtype|_?(attn|experts)_implementation.*"
)
_MAX_LAYERS = 1000


def build_model(stored: Mapping[str, Any], notes: list[str]) -> Any:
    config_class = _config_class(stored, notes)
    if not any("head" in key or key.endswith(("_config", "coder")) for key in stored):
        notes.append("it gives no number of heads, so transformers' default is taken")
    Trace(nn.Module()).register()  # a model checks that its implementation exists
    try:
        config = config_class.from_dict(_cleaned(stored) | {"model_type": config_class.model_type})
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
    except UsageError:
        raise
    except Exception as error:
        if error.args == (IMPLEMENTATION,):  # it picks a class by that name
            raise UsageError("it computes attention by code of its own. Use --shapes") from error
        raise UsageError(f"transformers cannot build it: {summarize(error, 300)}") from error


def _config_class(stored: Mapping[str, Any], notes: list[str]) -> Any:
    name = stored["model_type"]
    if name in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[name]
    # Kimi K2 has a type of its own, and says here that it is built as DeepSeek V3 is.
    match stored.get("architectures"):
        case [str(architecture)] if architecture in dir(transformers):
            if found := getattr(getattr(transformers, architecture), "config_class", None):
                notes.append(
                    f"model_type {name[:60]!r} is read as its architecture, {architecture}"
                )
                return found
    raise UsageError(
        f"unknown model_type {name[:60]!r}: transformers {transformers.__version__} does not have "
        "it, and a model's remote code is never run. Upgrade transformers, or use --shapes"
    )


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
    """Fields that seem to change attention, and that the model's source never mentions.

    Other engines honour the well-known ones, and a model's own code may honour any.
    """
    kinds = {type(part) for part in model.modules()} | {type(model.config)}
    kinds |= {type(part.config) for part in model.modules() if hasattr(part, "config")}
    files = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models")}
    source = "".join(inspect.getsource(sys.modules[file]) for file in files)
    words = {*re.findall(r"\w+", source)}
    for key, value in stored.items():
        if not value or key in words or _IGNORED.fullmatch(key):
            continue
        if key == "position_embedding_type":
            is_suspect = value not in PLAIN_POSITIONS
        elif key == "layer_types":
            is_suspect = any(kind != "full_attention" for kind in value)
        else:
            is_suspect = key in ATTENTION_FIELDS or (has_own_code and may_change_attention(key))
        if is_suspect:
            yield key
