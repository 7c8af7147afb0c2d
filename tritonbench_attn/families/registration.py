"""`register_backend`, which makes a backend of whichever family a function belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from tritonbench_attn.backends.backend import Reasons, add_backend
from tritonbench_attn.families.linear.backend import LinearBackend, names_a_gate
from tritonbench_attn.families.softmax.backend import Backend

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class Declaration(TypedDict, total=False):
    name: str
    variants: Collection[str]
    fwd_only: bool | Callable[[torch.device], bool]
    layout: str
    dtypes: Collection[str]
    kv_dtypes: Collection[str]
    devices: Collection[str]
    head_dims: Collection[int]
    unequal_head_dims: bool
    seq_multiple: int
    unequal_lengths: bool
    gqa: bool
    contiguous: bool
    needs: Collection[str]
    lossy: str
    batch_invariant: bool
    prepares: bool
    context: Callable[[], contextlib.AbstractContextManager[Any]]
    unavailable: Callable[[torch.device], str | None]
    why_not: Callable[[Any, torch.device], Reasons]


@overload
def register_backend(function: Function, /, **declared: Unpack[Declaration]) -> Function: ...
@overload
def register_backend(**declared: Unpack[Declaration]) -> Callable[[Function], Function]: ...
def register_backend(
    function: Function | None = None, /, **declared: Unpack[Declaration]
) -> Function | Callable[[Function], Function]:
    """Register `function(q, k, v, **keywords)`. The keywords it names are the features it claims.

    name: by default the function's.
    variants: those of linear attention that it computes, among gdn, kda, gla, mamba2 and delta.
        Without them it computes softmax attention, unless it names `log_decay` or `beta`.
    fwd_only: it has no backward; or a function of the device that says so.
    layout: "bhsd" or "bshd", for q, k, v and the output.
    dtypes: among bf16, fp16, fp32 and fp8. Undeclared, it claims the first two, and fp8 if it
        names the three descales; fp32 is tried.
    kv_dtypes: "fp8" or "int8", for K and V under 16-bit queries. Undeclared, it claims fp8 if it
        names k_descale and v_descale but not q_descale.
    devices: device types, such as ["cuda"].
    head_dims: those it takes, such as [64, 128] or range(8, 257, 8). Undeclared, it claims
        the multiples of 8 from 16 to 256, and others are tried.
    unequal_head_dims: v's head dim may differ from q's. Undeclared, a linear kernel claims that,
        and a softmax kernel is only tried on it.
    seq_multiple, unequal_lengths, gqa: its limits on lengths and on grouped heads.
    contiguous: it takes only tensors that are contiguous in its layout.
    needs: keywords without which it cannot run, such as ["kv_lens"]; or "v_from_k".
    lossy: "int8" or "fp8", if it rounds its operands to that inside. It is `imprecise` at best.
    batch_invariant: a sequence's output has the same bits however it is batched, chunked or
        decoded. `check` then verifies that.
    prepares: the function does the untimed set-up (masks, plans) and returns `call(q, k, v)`,
        which is timed. `call` must read q, k, v and each floating-point tensor among its
        keywords afresh each time. ALiBi's slopes are the exception.
    context(): a context manager, such as `sdpa_kernel`, for every call to be made in. Entering it
        is not timed, and it may be entered again from inside.
    unavailable(device): why it cannot run at all, with an install hint; or None.
    why_not(case, device): why it cannot run this case, as one reason or several; or None.
    """

    def register(function: Function) -> Function:
        is_linear = "variants" in declared or names_a_gate(function)
        add_backend((LinearBackend if is_linear else Backend).declare(function, declared))
        return function

    return register if function is None else register(function)
