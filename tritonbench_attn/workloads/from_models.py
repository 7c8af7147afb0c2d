"""--model: one case for each kind of attention layer in a model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tritonbench_attn.errors import UsageError, at, warn
from tritonbench_attn.models.layer import Layer
from tritonbench_attn.models.source import layers_of, load_config
from tritonbench_attn.models.stored_precision import stored_dtype, stored_kv_dtype
from tritonbench_attn.problem import HALF_DTYPES, BaseCase, edited
from tritonbench_attn.workloads.expand import expand, labelled, merged
from tritonbench_attn.workloads.operator import Operator
from tritonbench_attn.workloads.workload import Sweep, Workload

_CPU_LENGTH, _LONGEST_ON_CPU = 128, 256


def model_cases(
    name: str, operator: Operator, workload: Workload, *, on_cpu: bool
) -> Iterator[tuple[str, BaseCase]]:
    with at(f"--model {name}"):
        is_decode = operator.name == "decoding_attention"
        stored, flags = load_config(name), workload.options
        layers = layers_of(stored, is_decode=is_decode)
        if is_decode:
            layers = [layer for layer in layers if layer.decode is not None]
            if not layers:
                raise UsageError("it has no decoder, so it has no KV cache to decode from")
        if is_decode and "kv_dtype" not in flags:
            flags = {**flags, "kv_dtype": (_own_kv_dtype(stored, workload.dtypes),)}
        dtype = None if workload.dtypes else _own_dtype(stored, operator, flags)
        for layer in layers:
            fields = layer.fields
            if is_decode and layer.decode:
                fields = fields | layer.decode
            given = merged({field: (value,) for field, value in fields.items()}, flags, "the model")
            sized = operator if is_decode else _with_own_lengths(operator, layer, flags)
            for case in expand(_with_own_keys(sized, layer, flags), given, on_cpu=on_cpu):
                typed = edited(case, dtype=dtype or case.dtype)
                yield operator.name, labelled(typed, f"{name} {layer.kind}".strip())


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
