"""Finds the config.json that --model names, and the attention layers in it."""

import importlib.util
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, at, import_extra, summarize, warn
from tritonbench_attn.models.known_configs import Unlisted, read_layers, read_tower
from tritonbench_attn.models.layer import Layer
from tritonbench_attn.models.presets import PRESETS
from tritonbench_attn.models.types import COMPOSITE_TYPES
from tritonbench_attn.parsing.documents import parse_json, read_text, user_path

_CONFIG_FILES = ("config.json", "transformer/config.json")  # the second is a diffusers pipeline's

_MODELOPT_FILE = "hf_quant_config.json"  # in which ModelOpt says how it quantised a model

_log = logging.getLogger(__name__)


def layers_of(stored: Mapping[str, Any], *, is_decode: bool, is_linear_only: bool) -> list[Layer]:
    """Finds a config's layers. The table of types comes first, as it needs nothing installed.

    The two switches say which layers are needed, so that the others need not be readable.
    """
    if "_class_name" in stored and ("_diffusers_version" in stored or "model_type" not in stored):
        from tritonbench_attn.models.trace.from_diffusers import diffusers_layers

        return diffusers_layers(stored)
    try:
        layers = read_layers(stored)
    except Unlisted as error:
        return _traced(stored, error, is_linear_only=is_linear_only)
    has_tower = stored["model_type"] in COMPOSITE_TYPES and not (is_decode or is_linear_only)
    return layers + (_vision_tower(stored) if has_tower else [])


def _vision_tower(stored: Mapping[str, Any]) -> list[Layer]:
    try:
        try:
            return read_tower("vision", stored)
        except Unlisted as error:
            if not stored.get("vision_config"):
                raise
            return [layer for layer in _traced(stored, error) if layer.kind.startswith("vision")]
    except UsageError as error:
        _log.warning("the model's vision layers are left out: %s", error)
        return []


def _traced(
    stored: Mapping[str, Any], cause: Unlisted, *, is_linear_only: bool = False
) -> list[Layer]:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(
            f"{cause}. The models extra learns this from transformers: "
            "run `pip install '.[models]'` in the tritonbench-attn checkout"
        )
    from tritonbench_attn.models.trace.from_transformers import transformers_layers

    return transformers_layers(stored, is_linear_only=is_linear_only)


def is_hub_id(name: str) -> bool:
    """Whether this reads as `owner/model`, rather than as a mistyped path."""
    owner = name.partition("/")[0]
    is_path = name.endswith(".json") or Path(owner).is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_path


def load_config(name: str) -> dict[str, Any]:
    if not name:
        raise UsageError("expected a name")
    path = user_path(name)
    files = [path / file for file in _CONFIG_FILES] if path.is_dir() else [path]
    file = next((file for file in files if file.exists()), files[0])
    presets = {_letters(preset): config for preset, config in PRESETS.items()}
    if not file.exists():
        if _letters(name) in presets and not name.startswith((".", "/")):
            return presets[_letters(name)]
        if is_hub_id(name):
            file = _download(name)
            _download_modelopt_file(name)
        elif path.is_dir():
            raise UsageError("this folder has no config.json")
        elif "/" not in name and path.suffix != ".json":
            raise _unknown_preset(name)
    stored = _read_object(file)
    if file.name == "config.json" and (modelopt := file.with_name(_MODELOPT_FILE)).exists():
        with at(_MODELOPT_FILE):
            stored["quantization"] = _read_object(modelopt)
    return stored


def _read_object(file: Path) -> dict[str, Any]:
    stored = parse_json(read_text(file))
    if not isinstance(stored, dict):
        raise UsageError("expected a JSON object, as in a model's config.json")
    return stored


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _unknown_preset(name: str) -> UsageError:
    """Makes the error. It suggests a preset only for a typo, as llama4 is another model."""

    def spelling(text: str) -> tuple[list[str], list[str]]:
        undoubled = re.sub(r"(.)\1+", r"\1", _letters(text))
        return sorted(undoubled), re.findall(r"\d", text)

    meant = [preset for preset in PRESETS if spelling(preset) == spelling(name)]
    hint = f" Did you mean {meant[0]!r}?" if meant else ""
    return UsageError(
        f"unknown model {name!r}.{hint} Give its config.json, its Hugging Face id as owner/model, "
        f"or a preset: {', '.join(sorted(PRESETS))}"
    )


def _download(hub_id: str) -> Path:
    hub = import_extra("huggingface_hub", "models")
    errors = []
    for file in _CONFIG_FILES:
        try:
            return Path(hub.hf_hub_download(hub_id, file))
        except Exception as error:
            errors.append(error)
            if not _is_missing_file(error):
                break
    raise UsageError(f"cannot download its config.json: {summarize(errors[0])}") from errors[0]


def _download_modelopt_file(hub_id: str) -> None:
    """Downloads ModelOpt's file to lie beside the config.json. Most models have none."""
    try:
        import_extra("huggingface_hub", "models").hf_hub_download(hub_id, _MODELOPT_FILE)
    except Exception as error:
        if not _is_missing_file(error):
            warn(f"cannot ask whether an {_MODELOPT_FILE} quantises its cache: {summarize(error)}")


def _is_missing_file(error: Exception) -> bool:
    """Whether the hub has the model, but not this file of it."""
    return type(error).__name__ == "RemoteEntryNotFoundError"
