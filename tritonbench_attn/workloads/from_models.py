"""--model: one case for each kind of attention layer in a model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tritonbench_attn.errors import UsageError, at, warn
from tritonbench_attn.families.linear.case import LINEAR_OP
from tritonbench_attn.models.layer import Layer
from tritonbench_attn.models.source import layers_of, load_config
from tritonbench_attn.models.stored_precision import stored_dtype, stored_kv_dtype
from tritonbench_attn.phrases import count
from tritonbench_attn.problem import HALF_DTYPES, BaseCase, edited
from tritonbench_attn.workloads.case_options import LINEAR_ONLY
from tritonbench_attn.workloads.expand import expand, labelled, merged
from tritonbench_attn.workloads.operator import Operator, find_operator
from tritonbench_attn.workloads.workload import Sweep, Workload

_DECODE_OP = "decoding_attention"
_CPU_LENGTH, _LONGEST_ON_CPU = 128, 256


def model_cases(
    name: str, operator: Operator, workload: Workload, *, on_cpu: bool
) -> Iterator[tuple[str, BaseCase]]:
    """Yields each case with its operator, which for a linear layer may not be the one given."""
    with at(f"--model {name}"):
        stored, flags = load_config(name), workload.options
        is_decode = operator.name == _DECODE_OP
        is_linear_only = "variant" in operator.options or bool(workload.variants)
        layers = layers_of(stored, is_decode=is_decode, is_linear_only=is_linear_only)
        has_linear = any(layer.is_linear for layer in layers)
        if is_linear_only:
            layers = _of_variants(layers, workload.variants)
        if is_decode:
            layers = [layer for layer in layers if layer.decode is not None]
            if not layers:
                raise UsageError("it has no decoder, so it has no KV cache to decode from")
        if is_decode and "kv_dtype" not in flags and not all(x.is_linear for x in layers):
            flags = {**flags, "kv_dtype": (_own_kv_dtype(stored, workload.dtypes),)}
        dtype = None if workload.dtypes else _own_dtype(stored, operator, flags)
        for layer in layers:
            op = operator.name
            if not has_linear or "variant" in operator.options:
                cases = _layer_cases(layer, operator, flags, on_cpu)
            elif not layer.is_linear:
                cases = _layer_cases(layer, operator, _softmax_flags(operator, flags), on_cpu)
            elif "fp8" in workload.dtypes or operator.dtypes == ("fp8",):
                warn("its linear layers are left out, as linear attention does not run in fp8")
                continue
            else:
                op, cases = LINEAR_OP, _cases_like_softmax(layer, operator, flags, on_cpu)
            label = _label(name, layer, is_counted=has_linear)
            for case in cases:
                yield op, labelled(edited(case, dtype=dtype or case.dtype), label)


def _of_variants(layers: list[Layer], variants: tuple[str, ...]) -> list[Layer]:
    """Returns the linear layers, or those of the variants if any are given."""
    linear = [layer for layer in layers if layer.is_linear]
    if not linear:
        raise UsageError("it has no linear attention layers that can be read")
    chosen = [layer for layer in linear if not variants or layer.fields["variant"] in variants]
    if not chosen:
        own = linear[0].fields["variant"]
        raise UsageError(f"--variant conflicts with the model, whose linear layers are {own}")
    return chosen


def _label(name: str, layer: Layer, *, is_counted: bool) -> str:
    label = f"{name} {layer.kind}".strip()
    return f"{label}, {count(layer.count, 'layer')}" if is_counted and layer.count else label


def _layer_cases(
    layer: Layer, operator: Operator, flags: Sweep, on_cpu: bool
) -> Iterator[BaseCase]:
    fields = layer.fields
    if operator.name == _DECODE_OP:
        fields = fields | (layer.decode or {})
    else:
        operator = _with_own_lengths(operator, layer, flags)
    others = {name: swept for name, swept in flags.items() if name != "variant"}
    given = merged({field: (value,) for field, value in fields.items()}, others, "the model")
    return expand(_with_own_keys(operator, layer, flags), given, on_cpu=on_cpu)


def _softmax_flags(operator: Operator, flags: Sweep) -> Sweep:
    """Returns the flags, less those that only linear attention takes."""
    linear_only = LINEAR_ONLY - set(operator.options)
    return {name: swept for name, swept in flags.items() if name not in linear_only}


def _cases_like_softmax(
    layer: Layer, operator: Operator, flags: Sweep, on_cpu: bool
) -> Iterator[BaseCase]:
    """Yields a linear layer's cases, with the sequences that a softmax operator gives a layer."""
    linear = find_operator(LINEAR_OP)
    taken = {name: swept for name, swept in flags.items() if name in linear.options}
    is_step = operator.name == _DECODE_OP or any(flags.get("decoding", ()))
    for lengths in _sequences(layer, operator, _softmax_flags(operator, flags), on_cpu):
        pool = {"pool_size": lengths["batch"]} if is_step else {}
        yield from _layer_cases(layer, linear, {**pool, **taken, **lengths}, on_cpu)


def _sequences(layer: Layer, operator: Operator, flags: Sweep, on_cpu: bool) -> Iterator[Sweep]:
    """Yields the batch and the query lengths of each case that a softmax layer would have."""
    heads = {name: layer.fields[name] for name in ("n_heads", "n_heads_kv", "d_head", "d_head_v")}
    stand_in = replace(layer, fields=heads | {"causal": True})
    for case in _layer_cases(stand_in, operator, flags, on_cpu):
        lens = [queries for queries, _ in case.lengths]
        packed = {"q_lens": (tuple(lens),)} if case.to_dict().get("q_lens") else {}
        yield {"batch": (case.batch,), "seq_len": (max(lens),), **packed}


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
