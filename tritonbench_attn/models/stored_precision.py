"""The dtype and the kind of KV cache that a model's config.json names."""

from collections.abc import Iterator, Mapping
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.rules import KV_DTYPES
from tritonbench_attn.models.types import TEXT_CONFIGS
from tritonbench_attn.parsing import values
from tritonbench_attn.problem import HALF_DTYPES

_FLOAT_DTYPES = (*HALF_DTYPES, "fp32")
# The objects within a config that may name a precision. The last is ModelOpt's.
_SECTIONS = (
    *TEXT_CONFIGS,
    "thinker_config",
    "quantization_config",
    "compression_config",
    "quantization",
)


def stored_dtype(stored: Mapping[str, Any]) -> str | None:
    """Returns the dtype of the whole model, or else of its text model, as servers choose it."""
    for config in (stored, *(_object(stored, key) for key in TEXT_CONFIGS)):
        written = config.get("dtype") or config.get("torch_dtype")
        if written in (None, "auto"):
            continue
        if (name := values.dtype_name(str(written))) not in _FLOAT_DTYPES:
            raise UsageError(f"its dtype is {values.quoted(str(written))}: give --dtype")
        return name
    return None


def stored_kv_dtype(stored: Mapping[str, Any]) -> str | None:
    """Returns what the cache is quantised to, or None if it has the model's dtype."""
    names = {values.dtype_name(name) for name in _cache_types(stored)}
    names -= {"auto", "none", "no_quant", *_FLOAT_DTYPES}
    if len(names) > 1 or not names.issubset(KV_DTYPES):
        kinds = " and ".join(map(values.quoted, sorted(names)))
        raise UsageError(f"its KV cache is {kinds}, which no case can have: give --kv-dtype")
    return next(iter(names), None)


def _cache_types(section: Mapping[str, Any]) -> Iterator[str]:
    """Yields each type that the section gives the cache, in any tool's spelling."""
    for key in ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype"):
        written = section.get(key)
        if isinstance(written, dict):  # compressed-tensors, with its defaults
            bits = str(written.get("num_bits", 8)).removesuffix(".0")
            yield f"{written.get('type', 'int')}{bits}"
        elif written == "static" and section.get("quant_method") == "fp8":  # AutoFP8
            yield "fp8"
        elif written:
            yield str(written)
    yield from _quark_cache_types(section)
    for key in _SECTIONS:
        if inner := _object(section, key):
            yield from _cache_types(inner)


def _quark_cache_types(section: Mapping[str, Any]) -> Iterator[str]:
    """Yields the types that Quark gives the outputs of the key and value projections."""
    layers = _object(section, "kv_cache_quant_config")
    patterns = list(layers) or _object(section, "export").get("kv_cache_group")
    if not isinstance(patterns, list):
        return
    for pattern in map(str, patterns):
        layer = _object(layers or _object(section, "layer_quant_config"), pattern)
        yield str(_object(layer, "output_tensors").get("dtype", "unknown"))


def _object(section: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = section.get(key)
    return value if isinstance(value, dict) else {}
