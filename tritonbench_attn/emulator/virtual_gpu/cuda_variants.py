"""What a few operators do on a GPU, and their CPU kernels do not.

Each function takes the operator, then its arguments as CPU tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Tensor]
_TF32_DROPPED_BITS = 13


def _softmax(operator: Operator, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return operator(x.float() if half_to_float else x, dim, False)


def _softmax_backward(
    operator: Operator, grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    return operator(grad, out, dim, grad.dtype).to(input_dtype)


def _product(operator: Operator, *args: Tensor, **kwargs: Any) -> Tensor:
    """Multiplies in tf32 where that is allowed, or such code would pass as exact fp32."""
    if args[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = (*args[:-2], *map(_tf32, args[-2:]))
    return operator(*args, **kwargs)


def _tf32(x: Tensor) -> Tensor:
    half = 1 << (_TF32_DROPPED_BITS - 1)
    rounded = (x.view(torch.int32) + half) >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS
    return torch.where(x.isfinite(), rounded.view(torch.float32), x)


def _wide_product(_: Operator, left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (left.float() @ right.float()).to(out_dtype)


VARIANTS: dict[str, Callable[..., Tensor]] = {
    "aten::_softmax": _softmax,
    "aten::_log_softmax": _softmax,
    "aten::_softmax_backward_data": _softmax_backward,
    "aten::_log_softmax_backward_data": _softmax_backward,
    "aten::mm.dtype": _wide_product,
    "aten::bmm.dtype": _wide_product,
    **{
        f"aten::{name}": _product
        for product in ("mm", "bmm", "addmm", "baddbmm")
        for name in (product, f"{product}.out", f"{product}_")
    },
}
