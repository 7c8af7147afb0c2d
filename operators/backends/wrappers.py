"""What the adapters of flash-attn's kernels share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .batches import Call
from .library import Library

MAX_HEAD_DIM = 256  # but for latent attention


def entry_point(library: Library, name: str, q: Tensor) -> Callable[..., Any]:
    attend: Callable[..., Any] = getattr(library.load(), name)
    return _with_qv(attend) if q.shape[3] > MAX_HEAD_DIM else attend


def _with_qv(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Latent attention as `q @ k + qv @ v`, where q and k keep only the columns that v lacks."""

    def call(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if (width := v.shape[-1]) == q.shape[-1]:  # flash-attn 4 knows this by `k is v`
            return attend(q, v, v, **options)
        return attend(q[..., width:], k[..., width:], v, qv=q[..., :width], **options)

    return call


def require_unit_stride(*tensors: Tensor) -> None:
    """For entry points that raise on any other, where the rest make a copy."""
    if any(tensor.stride(-1) != 1 for tensor in tensors):
        raise NotImplementedError("the head dim must have stride 1")


def without_backward(attend: Call, reason: str) -> Call:
    """Refuses only once a backward starts: mode fwd also passes inputs that require grad."""

    def refuse(grad: Tensor) -> None:
        raise NotImplementedError(reason)

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Any:
        returned = attend(q, k, v)
        out = returned[0] if isinstance(returned, tuple) else returned
        if out.requires_grad:
            out.register_hook(refuse)
        return returned

    return forward
