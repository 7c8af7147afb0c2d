"""Learns linear attention layers from the calls that a model makes to transformers' scans."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor, nn

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.mask_fit import Inexpressible

_HEAD_COUNTS = re.compile(r"(linear|mamba).*(heads|groups)|n_groups|num_heads")


@dataclass(frozen=True)
class Scan:
    """One call of a recurrence. Its tensors are [B, S, H, ...]."""

    variant: str
    k: Tensor
    v: Tensor
    log_decay: Tensor
    scale: Any


def _delta_rule(
    variant: str, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Scan, Any]:
    state = value.new_empty(value.shape[0], value.shape[2], key.shape[-1], value.shape[-1])
    return Scan(variant, key, value, g, options.get("scale")), (value.clone(), state)


def _mamba2(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> tuple[Scan, Any]:
    state = x.new_empty(x.shape[0], *x.shape[2:], b.shape[-1])
    result = (x.clone(), state) if options.get("return_final_states") else x.clone()
    return Scan("mamba2", b, x, dt, 1.0), result


# Each model has its own copy of its scan, under one of these names. A stand-in returns what it
# was asked for, and a result of the right shapes.
_STAND_INS: dict[str, Callable[..., tuple[Scan, Any]]] = {
    "torch_chunk_gated_delta_rule": functools.partial(_delta_rule, "gdn"),
    "chunk_kimi_delta_attention": functools.partial(_delta_rule, "kda"),
    "mamba2_chunk_scan": _mamba2,
}


@contextlib.contextmanager
def watching_scans(model: nn.Module, record: Callable[[Scan], None]) -> Iterator[None]:
    def call(name: str, /, *args: Any, **options: Any) -> Any:
        scan, result = _STAND_INS[name](*args, **options)
        _require_whole_groups(scan, model)
        record(scan)
        return result

    files = {sys.modules[type(module).__module__] for module in model.modules()}
    with contextlib.ExitStack() as patches:
        for file in files:
            for name in _STAND_INS.keys() & vars(file).keys():
                patches.enter_context(mock.patch.object(file, name, functools.partial(call, name)))
        yield


def scan_fields(module: nn.Module, scan: Scan, tokens: tuple[int, ...]) -> dict[str, Any]:
    """Returns the fields of the scan's case. `tokens` is the shape of the model's input."""
    k, v = scan.k.shape, scan.v.shape
    if not (len(k) == len(v) == 4 and k[:2] == v[:2] == tokens):
        raise Inexpressible("it does not scan the tokens of a text")
    channels = k[3:] if scan.variant == "kda" else ()
    if scan.log_decay.shape != (*v[:3], *channels):
        raise Inexpressible(f"its decay does not have the shape of {scan.variant}'s")
    if getattr(module, "num_k_heads", k[2]) != k[2]:
        raise Inexpressible("it repeats its keys before the scan")
    heads = {"n_heads": v[2], "n_heads_kv": k[2], "d_head": k[3], "d_head_v": v[3]}
    scale = {} if scan.scale is None else {"scale": float(scan.scale)}
    return {"variant": scan.variant, **heads, **scale}


def _require_whole_groups(scan: Scan, model: Any) -> None:
    heads, key_heads = scan.v.shape[2], scan.k.shape[2]
    if heads % key_heads:
        config = model.config.get_text_config()
        raise UsageError(f"{_named(config, key_heads)} does not divide {_named(config, heads)}")


def _named(config: Any, heads: int) -> str:
    """Returns a number of heads, with the field of the config that gives it."""
    fields = vars(config).items()
    names = [name for name, value in fields if _HEAD_COUNTS.fullmatch(name) and value == heads]
    return f"{' or '.join(names) or 'a number of heads'} ({heads})"
