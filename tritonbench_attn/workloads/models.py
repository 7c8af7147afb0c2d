"""--model: one case for each kind of attention layer in a model."""

import importlib.util
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, at, import_extra, summarize, warn
from tritonbench_attn.problem.case import HALF_DTYPES, Case
from tritonbench_attn.registry.operator import Operator
from tritonbench_attn.workloads.documents import parse_json, read_text, user_path
from tritonbench_attn.workloads.expand import expand, labelled, merged
from tritonbench_attn.workloads.model_config import Unlisted, read_layers, read_tower
from tritonbench_attn.workloads.model_layer import Layer
from tritonbench_attn.workloads.model_precision import stored_dtype, stored_kv_dtype
from tritonbench_attn.workloads.model_presets import PRESETS
from tritonbench_attn.workloads.model_types import COMPOSITE_TYPES
from tritonbench_attn.workloads.request import Sweep, Workload

_CPU_LENGTH, _LONGEST_ON_CPU = 128, 256
_CONFIG_FILES = ("config.json", "transformer/config.json")  # the second is a diffusers pipeline's
_MODELOPT_FILE = "hf_quant_config.json"  # in which ModelOpt says how it quantised a model
_log = logging.getLogger(__name__)


def model_cases(
    name: str, operator: Operator, workload: Workload, *, on_cpu: bool
) -> Iterator[Case]:
    with at(f"--model {name}"):
        is_decode = operator.name == "decoding_attention"
        stored, flags = _config(name), workload.options
        layers = _layers(stored, is_decode=is_decode)
        if is_decode and not (layers := [layer for layer in layers if layer.decode is not None]):
            raise UsageError("it has no decoder, so it has no KV cache to decode from")
        if is_decode and "kv_dtype" not in flags:
            flags = {**flags, "kv_dtype": (_own_kv_dtype(stored, workload.dtypes),)}
        dtype = None if workload.dtypes else _own_dtype(stored, operator, flags)
        for layer in layers:
            fields = layer.fields | (layer.decode or {} if is_decode else {})
            given = merged({field: (value,) for field, value in fields.items()}, flags, "the model")
            sized = operator if is_decode else _with_own_lengths(operator, layer, flags)
            for case in expand(_with_own_keys(sized, layer, flags), given, on_cpu=on_cpu):
                typed = replace(case, dtype=dtype or case.dtype)
                yield labelled(typed, f"{name} {layer.kind}".strip())


def _own_kv_dtype(stored: Mapping[str, Any], dtypes: tuple[str, ...]) -> str | None:
    """Returns what the model's cache is quantised to, unless --dtype rules that out."""
    kv_dtype = stored_kv_dtype(stored)
    if kv_dtype and not set(dtypes).issubset(HALF_DTYPES):
        warn(f"its {kv_dtype} cache is left out, as that needs --dtype to be bf16 or fp16")
        return None
    return kv_dtype


def _own_dtype(stored: Mapping[str, Any], operator: Operator, flags: Sweep) -> str | None:
    """Returns the model's dtype, unless the operator or a quantised cache rules it out."""
    dtype = stored_dtype(stored)
    if dtype == "fp32" and any(flags.get("kv_dtype", ())):
        warn("its dtype is fp32, but a quantised cache needs 16-bit queries, so they are bf16")
        return None
    return dtype if dtype in operator.dtypes else None


def _layers(stored: Mapping[str, Any], *, is_decode: bool) -> list[Layer]:
    """The table answers first: it is quick, and its ids do not depend on what is installed."""
    if "_class_name" in stored and ("_diffusers_version" in stored or "model_type" not in stored):
        from tritonbench_attn.workloads.model_trace.from_diffusers import diffusers_layers

        return diffusers_layers(stored)
    try:
        layers = read_layers(stored)
    except Unlisted as error:
        return _traced(stored, error)
    has_tower = stored["model_type"] in COMPOSITE_TYPES and not is_decode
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


def _traced(stored: Mapping[str, Any], cause: Unlisted) -> list[Layer]:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(
            f"{cause}. The models extra learns this from transformers: "
            "run `pip install '.[models]'` in the tritonbench-attn checkout"
        )
    from tritonbench_attn.workloads.model_trace.from_transformers import transformers_layers

    return transformers_layers(stored)


def is_hub_id(name: str) -> bool:
    """Whether this reads as `owner/model`, rather than as a mistyped path."""
    owner = name.partition("/")[0]
    is_path = name.endswith(".json") or Path(owner).is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_path


def _with_own_lengths(operator: Operator, layer: Layer, flags: Sweep) -> Operator:
    if "seq_len" not in operator.options or "seq_len" in flags:
        return operator
    small = {name: n if n <= _LONGEST_ON_CPU else _CPU_LENGTH for name, n in layer.lengths.items()}
    return replace(
        operator,
        defaults={**operator.defaults, **layer.lengths},
        cpu_defaults={**operator.cpu_defaults, "seq_len": _CPU_LENGTH, **small},
    )


def _with_own_keys(operator: Operator, layer: Layer, flags: Sweep) -> Operator:
    if layer.keys is None or flags.keys() & {"seq_len_kv", "kv_lens", "max_len_kv"}:
        return operator
    keys = {name: layer.keys for name in operator.options if name in ("seq_len_kv", "max_len_kv")}
    return replace(
        operator,
        defaults={**operator.defaults, **keys},
        cpu_defaults={**operator.cpu_defaults, **keys},
    )


def _config(name: str) -> dict[str, Any]:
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
    """Only a slip of the fingers gets a hint: llama4, mixtral-7b and bart-base are other models."""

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
    """Puts it beside the downloaded config.json. Most models have none."""
    try:
        import_extra("huggingface_hub", "models").hf_hub_download(hub_id, _MODELOPT_FILE)
    except Exception as error:
        if not _is_missing_file(error):
            warn(f"cannot ask whether an {_MODELOPT_FILE} quantises its cache: {summarize(error)}")


def _is_missing_file(error: Exception) -> bool:
    """Whether the hub has the model, but not this file of it."""
    return type(error).__name__ == "RemoteEntryNotFoundError"
