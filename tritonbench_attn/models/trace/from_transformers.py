"""A model's layers, as transformers' own implementation of it runs them."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import transformers
from torch import nn

from tritonbench_attn.errors import UsageError, summarize, warn
from tritonbench_attn.families.softmax.mask_fit import Inexpressible
from tritonbench_attn.models.layer import Layer, context_length, in_tower
from tritonbench_attn.models.trace.building import (
    build_model,
    known_part,
    unread_fields,
    unread_linear_fields,
)
from tritonbench_attn.models.trace.calls import Call
from tritonbench_attn.models.trace.inputs import (
    Input,
    inputs_for,
    parameters_of,
    positions_of,
    token_ids,
)
from tritonbench_attn.models.trace.linear import scan_fields
from tritonbench_attn.models.trace.watcher import Trace, is_attention
from tritonbench_attn.models.trace.weightless import offline_and_quiet


def transformers_layers(stored: Mapping[str, Any], *, is_linear_only: bool = False) -> list[Layer]:
    layers, notes = _read(json.dumps(stored), is_linear_only)
    for note in notes:
        warn(note)
    return list(layers)


@functools.cache  # a suite asks again for each of its entries
def _read(text: str, is_linear_only: bool) -> tuple[list[Layer], list[str]]:
    notes: list[str] = []
    with offline_and_quiet():
        reader = _Reader(json.loads(text), notes)
        return reader.linear_layers() if is_linear_only else reader.layers(), notes


class _Reader:
    """Reads the main model whole, or refuses it. An unreadable tower is left out with a note."""

    def __init__(self, stored: Mapping[str, Any], notes: list[str]) -> None:
        self._stored, self._notes = known_part(stored, notes), notes
        self._has_own_code = "auto_map" in stored or self._stored is not stored
        self._model = build_model(self._stored, notes)

    def layers(self) -> list[Layer]:
        model = self._model
        try:
            trace, given = _run(model)
        except UsageError:
            self._require_read(self._stored, [])  # the likelier cause
            raise
        layers, unreadable = _layers_of(model, trace, given)
        linear = self._linear_layers(trace, given)
        for module, reason in unreadable.items():
            hint = ", or --op linear_attention for its linear layers alone" if linear else ""
            raise UsageError(
                f"{type(module).__name__} cannot be read: {reason}. Use --shapes{hint}"
            )
        others = _counted(trace.other_mixers())
        if linear:
            layers = [replace(x, kind=x.kind or _mask_name(x.fields)) for x in layers] + linear
        if not layers:
            only = f", only {others}" if others else ""
            raise UsageError(f"it has no softmax attention{only}")
        self._require_read(self._stored, layers)
        self._require_read(self._stored.get("text_config"), layers)
        if others:
            self._notes.append(f"left out, as no case can express them: {others}")
        unreached = dict.fromkeys(trace.unreached())
        towers = dict(_towers(model, trace))
        if towers or "text_config" in self._stored:
            layers = in_tower(given.modality, layers)
        for name, tower in towers.items():
            layers += self._tower_layers(name, tower)
            for module in tower.modules():
                unreached.pop(module, None)
        if unreached:
            self._notes.append(f"left out, as plain input does not run them: {_counted(unreached)}")
        return layers

    def linear_layers(self) -> list[Layer]:
        """Reads these alone, whether or not the softmax layers can be read."""
        trace, given = _run(self._model)
        layers = self._linear_layers(trace, given)
        return in_tower("text", layers) if "text_config" in self._stored else layers

    def _linear_layers(self, trace: Trace, given: Input) -> list[Layer]:
        """Returns all the linear layers, or else none, as a part would have the wrong count."""
        try:
            layers = _linear_layers_of(self._model, trace, given)
            if layers and self._has_own_code:
                self._require_linear_read(layers)
        except Inexpressible as error:
            self._notes.append(f"{_counted(trace.scans)} is left out: {error}")
            return []
        return layers

    def _require_linear_read(self, layers: list[Layer]) -> None:
        """Rejects a field that only the model's own code reads, unless it repeats a size."""
        sizes = [size for layer in layers for size in layer.fields.values() if type(size) is int]
        text = self._stored.get("text_config") or self._stored
        for key, value in unread_linear_fields(text, self._model).items():
            if type(value) is not int or value not in sizes:
                raise Inexpressible(f"{key} is set, but transformers ignores it")

    def _tower_layers(self, name: str, tower: Any) -> list[Layer]:
        config = self._model.config
        keys = [key for key in config.sub_configs if getattr(config, key, None) is tower.config]
        if keys and not self._stored.get(keys[0]):
            self._notes.append(f"{name} is left out: the file has no {keys[0]}")
            return []
        try:
            trace, given = _run(tower)
            layers, unreadable = _layers_of(tower, trace, given)
            self._require_read(self._stored[keys[0]] if keys else None, layers)
        except UsageError as error:
            self._notes.append(f"{name} is left out: {error}")
            return []
        unreadable |= dict.fromkeys(trace.unreached(), "plain input does not run it")
        unreadable |= dict.fromkeys(trace.other_mixers(), "it is not softmax attention")
        for reason in dict.fromkeys(unreadable.values()):
            modules = _counted(module for module in unreadable if unreadable[module] == reason)
            self._notes.append(f"{modules} of {name} is left out: {reason}")
        return in_tower(
            name if given.modality == "text" else given.modality,
            [replace(layer, decode=None) for layer in layers],
        )

    def _require_read(self, stored: Any, layers: list[Layer]) -> None:
        """Refuses a field that the model ignores, unless it only repeats a size."""
        if not isinstance(stored, dict):
            return
        sizes = [layer.fields[name] for layer in layers for name in ("n_heads", "d_head")]
        sizes += [layer.fields["window"][0] + 1 for layer in layers if "window" in layer.fields]
        for key in unread_fields(stored, self._model, has_own_code=self._has_own_code):
            if type(stored[key]) is not int or stored[key] not in sizes:
                raise UsageError(
                    f"{key} is set, but transformers' {self._model.config.model_type} ignores it, "
                    "so its effect is not known"
                )


def _run(model: Any) -> tuple[Trace, Input]:
    """Returns the trace of the first input that the model accepts, and that input."""
    names, errors = parameters_of(model), []
    for given in inputs_for(model):
        inputs, forward = dict(given.tensors), model
        if "decoder_input_ids" in names:  # of another length, which marks cross-attention
            inputs["decoder_input_ids"] = token_ids(model, spare=9)
        if "use_cache" in names:
            inputs["use_cache"] = True
        if "return_loss" in names and given.modality == "text":  # as CLIP, it wants an image too
            forward = getattr(model, "get_text_features", model)
        trace = Trace(model, is_image=given.modality == "vision")
        try:
            trace.run(forward, inputs)
        except UsageError:
            raise
        except Exception as error:
            if not trace.unreadable:
                errors.append(summarize(error, 200))
                continue
        return trace, replace(given, tensors=inputs)
    if not errors:
        raise UsageError(f"no input can be made for {type(model).__name__}, which takes {names[0]}")
    raise UsageError(f"{type(model).__name__} does not run from its config alone: {errors[0]}")


def _towers(model: Any, trace: Trace) -> Iterator[tuple[str, Any]]:
    """Yields the outermost models inside this one that have attention, none of which has run."""
    for name, child in model.named_children():
        parts = list(child.modules())
        has_run = any(part in trace.calls or part in trace.scans for part in parts)
        if isinstance(child, transformers.PreTrainedModel) and not has_run:
            if any(map(is_attention, parts)):
                yield name, child
        else:
            yield from _towers(child, trace)


def _layers_of(model: Any, trace: Trace, given: Input) -> tuple[list[Layer], dict[nn.Module, str]]:
    """Returns the distinct layers, and why each of the other modules cannot be read."""
    layers: list[Layer] = []
    unreadable = dict(trace.unreadable)
    for module, calls in trace.calls.items():
        try:
            layer = _layer(model, calls, given)
        except Inexpressible as error:
            unreadable[module] = str(error)
        else:
            if module not in unreadable:
                layers.append(replace(layer, count=trace.runs[module]))
    layers = _distinct(layers)
    if len({layer.kind for layer in layers}) < len(layers):
        layers = [replace(x, kind=f"{x.kind} {_mask_name(x.fields)}".strip()) for x in layers]
    return layers, unreadable


def _linear_layers_of(model: Any, trace: Trace, given: Input) -> list[Layer]:
    classes = {type(module) for module in trace.scans}
    modules = [module for module in model.modules() if type(module) in classes]
    context, layers = context_length(positions_of(model.config.get_text_config())), []
    for module in modules:
        scans = trace.scans.get(module, [])
        if not scans or len(scans) != trace.runs[module]:
            raise Inexpressible("plain input does not run one scan in each such layer")
        if given.modality != "text" or "decoder_input_ids" in given.tensors:
            raise Inexpressible("the model is not a plain decoder of text")
        for scan in scans:
            fields = scan_fields(module, scan, given.tensors["input_ids"].shape)
            layers.append(Layer("linear", fields, context, {}, count=1))
    return _distinct(layers)


def _distinct(layers: list[Layer]) -> list[Layer]:
    """Returns each layer once, with the sum of the counts of its like."""
    firsts = [layer for index, layer in enumerate(layers) if layers.index(layer) == index]
    return [
        replace(first, count=sum(layer.count or 0 for layer in layers if layer == first))
        for first in firsts
    ]


def _layer(model: Any, calls: list[Call], given: Input) -> Layer:
    call = calls[0]
    if any(other != call for other in calls):
        raise Inexpressible("its calls differ from each other")
    target = given.tensors.get("decoder_input_ids")
    context = context_length(positions_of(model.config.get_text_config()))
    if target is not None and (call.batch, call.queries) == target.shape:
        if call.keys == call.queries:
            return Layer("decoder", call.fields, context, call.decode)
        if call.fields["causal"] or call.fields.keys() & {"window", "chunk_size"}:
            raise Inexpressible("its cross-attention has a mask")
        return Layer("cross", call.fields, context, {}, call.keys if given.is_own_size else None)
    kind = "" if target is None else "encoder"
    if call.queries != call.keys:
        raise Inexpressible(f"it has {call.queries} queries for {call.keys} keys")
    if given.modality == "text":
        if (call.batch, call.queries) != given.tensors["input_ids"].shape:
            raise Inexpressible("it does not attend over the input's own tokens")
        return Layer(kind, call.fields, context, call.decode if call.fields["causal"] else None)
    fields, pieces = call.fields, call.batch * len(calls)
    if pieces > 1:  # windows of an image, each attended alone
        if fields.keys() & {"window", "chunk_size", "bias"}:
            raise Inexpressible("it has a mask or a bias within windows")
        fields = fields | {"chunk_size": call.queries}
    return Layer(kind, fields, {"seq_len": pieces * call.queries} if given.is_own_size else {})


def _mask_name(fields: Mapping[str, Any]) -> str:
    names = {"window": "sliding", "chunk_size": "chunked", "top_k": "sparse"}
    return next((name for field, name in names.items() if field in fields), "full")


def _counted(modules: Iterable[nn.Module]) -> str:
    counts = Counter(type(module).__name__ for module in modules)
    return ", ".join(f"{count} x {name}" for name, count in counts.items())
