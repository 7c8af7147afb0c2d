"""Records the attention calls of any PyTorch code."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.overrides import TorchFunctionMode

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.mask_fit import Inexpressible
from tritonbench_attn.workloads.capture_file import check_destination, write_capture
from tritonbench_attn.workloads.capturing.recorder import Recorder

_SDPA = functional.scaled_dot_product_attention


@contextmanager
def capture(
    path: str | os.PathLike[str], *, overwrite: bool = False
) -> Iterator[Callable[..., None]]:
    """Save each `scaled_dot_product_attention` call of the block in `path`, for --inputs.

    It yields `record(q, k, v, *, causal, scale, window, softcap, alibi_slopes, sinks, kv_lens)`,
    for calls to other kernels. A call that no case equals exactly is left out, with a warning.
    If the block raises, nothing is written.
    """
    destination, recorder = Path(path).absolute(), Recorder()
    check_destination(destination, overwrite=overwrite)

    def record(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        kv_lens: Tensor | None = None,
    ) -> None:
        per_head = {"alibi_slopes": alibi_slopes, "sinks": sinks}
        with recorder.attempt("") as label:
            recorder.add(
                {"q": q, "k": k, "v": v}
                | {n: t.float() for n, t in per_head.items() if t is not None},
                label=label,
                causal=bool(causal),
                scale=scale,
                window=window,
                softcap=softcap or None,
                kv_lens=None if kv_lens is None else kv_lens.tolist(),
            )

    with watching_sdpa(recorder):
        yield record
    check_not_empty(recorder)
    write_capture(destination, recorder.calls, recorder.refused, overwrite=overwrite)
    if recorder.refused:
        listed = "; ".join(recorder.refused[:5])
        warnings.warn(f"{len(recorder.refused)} left out of {path}: {listed}", stacklevel=3)


def check_not_empty(recorder: Recorder) -> None:
    if not recorder.calls:
        cause = (
            recorder.refused[0] if recorder.refused else "scaled_dot_product_attention never ran"
        )
        raise UsageError(f"no attention call was recorded: {cause}")


@contextmanager
def watching_sdpa(recorder: Recorder) -> Iterator[None]:
    # Compiled code would hide its calls.
    with torch.compiler.set_stance("force_eager"), _Watcher(recorder):
        yield


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._sdpa(*args, **kwargs)
        if func is not functional.multi_head_attention_forward:
            return func(*args, **kwargs)
        if kwargs.get("need_weights", True):
            with self._recorder.attempt(""):
                raise Inexpressible("MultiheadAttention calls no kernel unless need_weights=False")
        # A mode is off inside the function that it intercepts, so it would miss the inner call.
        with mock.patch.object(functional, "scaled_dot_product_attention", self._sdpa):
            return func(*args, **kwargs)

    def _sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        out = _SDPA(*args, **kwargs)
        with self._recorder.attempt("") as label:
            _record_sdpa(self._recorder, label, out, *args, **kwargs)
        return out


def _record_sdpa(
    recorder: Recorder,
    label: str,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    if out.is_nested or out.is_meta or type(out) is not Tensor:
        raise Inexpressible("its tensors are nested, distributed or without values")

    def four_d(tensor: Tensor) -> Tensor:
        """Flattens the leading dims into one. SDPA takes any number, and broadcasts them."""
        tensor = tensor[(None,) * (max(4, out.ndim) - tensor.ndim)]
        return tensor.expand(*(out.shape[:-3] or (1,)), -1, -1, -1).flatten(0, -4)

    is_bottom_right = False
    if isinstance(attn_mask, CausalBias):
        is_bottom_right = attn_mask.variant == CausalVariant.LOWER_RIGHT
        attn_mask, is_causal = None, not is_bottom_right
    # Autocast converts the inputs inside the call.
    q, k, v = (four_d(tensor).to(out.dtype) for tensor in (query, key, value))
    recorder.add(
        {"q": q.expand(-1, four_d(out).shape[1], -1, -1), "k": k, "v": v},
        out=four_d(out),
        mask=None if attn_mask is None else four_d(attn_mask),
        top_left_causal=is_causal,
        label=label,
        causal=is_bottom_right,
        scale=scale,
        dropout=float(dropout_p),
    )
