"""Turns an undecorated function into a backend, by the convention that its signature follows."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.backend import KEYWORDS, Backend, make_backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.user_code.loading import with_keywords

if TYPE_CHECKING:
    from torch import Tensor

_EMPTY = inspect.Parameter.empty
# torch's own function is a builtin, which has no signature to read.
_SDPA_BUILTIN = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


class Adapter:
    """Calls `native` in its own convention. It claims what `native` has a parameter for."""

    convention: str
    names: Mapping[str, str]  # for each of our keywords, the parameter that carries it

    def __init__(self, native: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        self.native, self.defaults = native, defaults
        claimed = [ours for ours, theirs in self.names.items() if theirs in defaults]
        self.__signature__ = _signature(claimed)

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name in self.defaults}


class Sdpa(Adapter):
    convention = "SDPA's: is_causal is top-left, and masks and biases go in attn_mask"
    names = {  # noqa: RUF012
        "causal": "is_causal",
        "scale": "scale",
        "dropout_p": "dropout_p",
        "mask": "attn_mask",
        "bias": "attn_mask",
    }

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Callable[..., Any]:
        import torch

        keep, bias, causal = given.get("mask"), given.get("bias"), given.get("causal", False)
        queries, keys = q.shape[2], k.shape[2]
        if causal and (queries != keys or keep is not None or bias is not None):
            ours = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
            keep, causal = (ours if keep is None else ours & keep), False
        call = functools.partial(self.native, **self.options(q, k, causal, given))
        if bias is not None and keep is not None:  # the bias may change from call to call
            return lambda q, k, v: call(q, k, v, attn_mask=torch.where(keep, bias, -math.inf))
        mask = self.accepted({"attn_mask": keep if bias is None else bias})
        return functools.partial(call, **mask)

    def options(
        self, q: Tensor, k: Tensor, is_causal: bool, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        options = {
            "is_causal": is_causal,
            "dropout_p": given.get("dropout_p", 0.0),
            "enable_gqa": q.shape[1] != k.shape[1],
            "scale": given.get("scale", _default_scale(q, self.defaults.get("scale"))),
        }
        return self.accepted(options)

    def backend(self, name: str) -> Backend:
        def why_not(case: Case, _: object) -> str | None:
            needs_mask = case.causal and case.seq_len != case.seq_len_kv
            has_mask = "attn_mask" in self.defaults
            return "is_causal needs equal lengths" if needs_mask and not has_mask else None

        gqa = "enable_gqa" in self.defaults
        return make_backend(self, name=name, prepares=True, gqa=gqa, why_not=why_not)


class Flash(Adapter):
    convention = "flash-attn's: tensors are [B, S, H, D]"
    names = {  # noqa: RUF012
        "scale": "softmax_scale",
        "window": "window_size",
        "sinks": "learnable_sink",
        "kv_lens": "cache_seqlens",
        **{name: name for name in ("causal", "softcap", "alibi_slopes", "dropout_p")},
        **{name: name for name in ("deterministic", "cu_seqlens_q", "cu_seqlens_k")},
        **{name: name for name in ("max_seqlen_q", "max_seqlen_k")},
    }

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Callable[..., Any]:
        unused = {"scale": _default_scale(q, self.defaults.get("softmax_scale")), "softcap": 0.0}
        required = (ours for ours, theirs in self.names.items() if self._is_required(theirs))
        values = {name: KEYWORDS[name] for name in (*required, "causal", "dropout_p")}
        values |= {name: value for name, value in unused.items() if name in values} | given
        values.setdefault("scale", unused["scale"])
        if "window" in values:
            unbounded = None if self.defaults["window_size"] == (None, None) else -1
            values["window"] = tuple(
                unbounded if n < 0 else n for n in values["window"] or (-1, -1)
            )
        options = self.accepted({self.names[name]: value for name, value in values.items()})
        call = functools.partial(self.native, **options)
        if "cu_seqlens_q" not in given:
            return call
        return lambda q, k, v: _first(call(q[0], k[0], v[0]))[None]

    def backend(self, name: str) -> Backend:
        def why_not(case: Case, _: object) -> str | None:
            return "no packed queries over a cache" if case.q_lens and not case.packed_kv else None

        packing = ("cu_seqlens_q", "cu_seqlens_k")
        return make_backend(
            self,
            name=name,
            prepares=True,
            layout="bshd",
            fwd_only="cache_seqlens" in self.defaults,
            needs=[keyword for keyword in packing if self._is_required(keyword)],
            why_not=why_not,
        )

    def _is_required(self, parameter: str) -> bool:
        return self.defaults.get(parameter) is _EMPTY


class Tutorial(Adapter):
    convention = "that of Triton's tutorial: sm_scale is the scale"
    names = {"causal": "causal", "scale": "sm_scale"}  # noqa: RUF012

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Callable[..., Any]:
        scale = given.get("scale", q.shape[-1] ** -0.5)
        options = self.accepted({"causal": given.get("causal", False), "sm_scale": scale})
        return functools.partial(self.native, **options)

    def backend(self, name: str) -> Backend:
        return make_backend(self, name=name, prepares=True)


def backend_for_signature(function: Callable[..., Any], name: str) -> Backend:
    function = with_keywords(function)
    defaults = _defaults(function)
    adapter: Sdpa | Flash | Tutorial
    if {"is_causal", "attn_mask"} & set(defaults) and "causal" not in defaults:
        adapter = Sdpa(function, defaults)
    elif {"softmax_scale", "window_size"} & set(defaults):
        adapter = Flash(function, defaults)
    elif defaults.get("sm_scale") is _EMPTY:
        adapter = Tutorial(function, defaults)
    else:
        return make_backend(function, name=name)
    known = {*adapter.names.values(), "enable_gqa"}
    if required := [n for n, value in defaults.items() if value is _EMPTY and n not in known]:
        raise UsageError(f"{name}: give {required[0]!r} a default, or wrap the function")
    return adapter.backend(name)


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the defaults of the named parameters after the first three."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        is_sdpa = getattr(function, "__name__", None) == "scaled_dot_product_attention"
        return _SDPA_BUILTIN if is_sdpa else {}
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name: p.default for p in parameters[3:] if p.kind in named}


def _signature(keywords: Iterable[str]) -> inspect.Signature:
    make = inspect.Parameter
    return inspect.Signature(
        [make(name, make.POSITIONAL_ONLY) for name in "qkv"]
        + [make(name, make.KEYWORD_ONLY, default=KEYWORDS[name]) for name in keywords]
    )


def _default_scale(q: Tensor, default: object) -> float | None:
    """Returns the usual scale, or None if the function's own default means that."""
    return None if default is None else float(q.shape[-1] ** -0.5)


def _first(returned: Any) -> Any:
    return returned[0] if isinstance(returned, tuple | list) else returned
