"""SGLang's Triton kernels for the delta rules, which update their states in a pool."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import LinearCase, annotate, register_backend

from ..sglang import LIBRARY
from .calls import Call, head_repeater, variant_of
from .states import States

_FOLDER = "sglang.kernels.ops.attention.fla"
GDN = dataclasses.replace(LIBRARY, module=f"{_FOLDER}.chunk", provides="chunk_gated_delta_rule")
KDA = dataclasses.replace(LIBRARY, module=f"{_FOLDER}.kda", provides="chunk_kda")
RECURRENT = dataclasses.replace(
    LIBRARY, module=f"{_FOLDER}.fused_recurrent", provides="fused_recurrent_gated_delta_rule_update"
)


def _why_not_chunked(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.d_head > 256:
        yield "keys have at most 256 channels"


def _why_not_recurrent(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.output_scale <= 0:
        yield "the scale must be positive"


@register_backend(
    variants=["gdn", "kda"],
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    prepares=True,
    unavailable=lambda device: GDN.unavailable(device) or KDA.unavailable(device),
    why_not=_why_not_chunked,
)
def sglang_chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> Call:
    """SGLang's chunked Triton kernels, for a prefill."""
    states = States(q, v, initial_state, cu_seqlens, state_indices)
    is_kda = variant_of(log_decay, beta) == "kda"
    attend = KDA.load().chunk_kda if is_kda else GDN.load().chunk_gated_delta_rule
    repeated = head_repeater(q, v, takes_groups=not is_kda)
    options = {"scale": scale, "initial_state_indices": states.slots, "cu_seqlens": cu_seqlens}
    if is_kda:
        annotate(v="copied at each call")

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if is_kda:  # it takes no strides, and writes its output over v
            q, k = repeated(q).contiguous(), repeated(k).contiguous()
            v = v.clone(memory_format=torch.contiguous_format)
        pool = states.current()
        with torch.cuda.device(q.device):
            returned = attend(q, k, v, g=log_decay, beta=beta, initial_state=pool, **options)
        return returned if is_kda else returned[0], states.as_result(pool)

    return call


@register_backend(
    variants=["gdn"],
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16", "fp32"],
    needs=["state_indices"],
    prepares=True,
    unavailable=RECURRENT.unavailable,
    why_not=_why_not_recurrent,
)
def sglang_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> Call:
    """SGLang's Triton kernel that takes one token at a time, and updates a pool."""
    update = RECURRENT.load().fused_recurrent_gated_delta_rule_update
    states = States(q, v, initial_state, cu_seqlens, state_indices)
    options = {
        "scale": scale,
        "initial_state_source": states.current(),
        "initial_state_indices": states.slots,
        "cu_seqlens": cu_seqlens,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(q.device):
            return update(q, k, v, g=log_decay, beta=beta, **options), initial_state

    return call
