"""FlashInfer's GDN prefill and decoding, which it compiles from the CuTe DSL."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import LinearCase, annotate, register_backend

from ..library import Library
from .calls import Call, sequence_starts
from .states import States

PREFILL = Library(
    "FlashInfer",
    module="flashinfer.gdn_prefill",
    provides="chunk_gated_delta_rule",
    install="pip install flashinfer-python",
)
DECODE = dataclasses.replace(
    PREFILL,
    module="flashinfer.gdn_decode",
    provides="gated_delta_rule_decode_pretranspose",
    architectures=range(90, 1000),
)


def _why_not_chunked(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.scale == 0:
        yield "it takes a scale of 0 to mean the default"


def _why_not_recurrent(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.seq_len > 1:
        yield "it decodes: one token for a sequence"


@register_backend(
    variants=["gdn"],
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=[128],
    contiguous=True,
    prepares=True,
    unavailable=PREFILL.unavailable,
    why_not=_why_not_chunked,
)
def flashinfer_chunk(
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
    """FlashInfer's chunked GDN prefill."""
    attend = PREFILL.load().chunk_gated_delta_rule
    states = States(q, v, initial_state, cu_seqlens, state_indices)
    starts = sequence_starts(q, cu_seqlens)
    options: dict[str, Any] = {
        "gate_domain": "log",
        "scale": scale,
        "output_final_state": True,
        "cu_seqlens": starts,
        "cu_seqlens_cpu": starts.tolist(),
        "max_seqlen": int(starts.diff().max()),
    }
    if state_indices is not None:
        options["state_indices"] = states.slots
        if bool((states.slots < 0).any()):  # only this form, which splits no sequence, takes -1
            options["output_state_indices"] = states.slots

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        stored = states.current()  # also its output, as it writes no state for an empty sequence
        first = None if initial_state is None else stored
        tokens = [each.flatten(0, 1) for each in (q, k, v, log_decay, beta)]
        with torch.cuda.device(q.device):
            out, _ = attend(*tokens, initial_state=first, output_state=stored, **options)
        return out.view(v.shape), states.as_result(stored)

    return call


@register_backend(
    variants=["gdn"],
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16"],  # it rounds fp16 to that
    head_dims=[128],
    contiguous=True,
    needs=["state_indices"],
    prepares=True,
    unavailable=DECODE.unavailable,
    why_not=_why_not_recurrent,
)
def flashinfer_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
) -> Call:
    """FlashInfer's GDN decoding, of one token from a pool."""
    if float(beta.max()) > 1:
        raise NotImplementedError("it applies a sigmoid, so beta is at most 1")
    decode = DECODE.load().gated_delta_rule_decode_pretranspose
    states = States(q, v, initial_state, None, state_indices)
    zeros = beta.new_zeros(beta.shape[2])
    annotate(gates="inverted at each call")
    options = {
        "state": None,
        "A_log": zeros,
        "dt_bias": zeros,
        "scale": scale,
        "use_qk_l2norm": False,
        "initial_state": states.current(),
        "initial_state_indices": states.slots,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        a, b = _raw_gates(log_decay, beta)
        with torch.cuda.device(q.device):
            out, _ = decode(q, k, v, a=a, b=b, output=torch.empty_like(v), **options)
        return out, initial_state

    return call


def _raw_gates(log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a and b, of which log_decay is `-softplus(a)` and beta is `sigmoid(b)`.

    They must have 16 bits. In bf16 a small beta would be off by several roundings of the output.
    """
    a = (-log_decay).clamp(1e-20, 80).expm1().log()  # the limits keep it finite
    return a.half(), beta.logit(1e-7).half()
