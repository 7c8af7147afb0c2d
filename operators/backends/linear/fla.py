"""flash-linear-attention's chunked and recurrent kernels, for all five variants."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import LinearCase, annotate, register_backend

from ..library import Library
from .calls import Call, head_repeater, variant_of

LIBRARY = Library(
    "fla",
    module="fla.ops",
    provides="chunk_kda",
    install="pip install fla-core",
    runs_on_rocm=True,
    is_machine_code=False,
)
# Each variant's name in fla, which follows `chunk_` or `fused_recurrent_`.
OPERATORS = {
    "gdn": "gated_delta_rule",
    "kda": "kda",
    "gla": "gla",
    "mamba2": "simple_gla",
    "delta": "delta_rule",
}


def _why_not_chunked(case: LinearCase, device: torch.device) -> Iterator[str]:
    if "beta" in case.gates and case.d_head > 256:
        yield "a delta rule's keys have at most 256 channels"


def _why_not_recurrent(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.variant == "delta" and case.output_scale <= 0:
        yield "the scale of delta must be positive"


@register_backend(
    variants=OPERATORS,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not_chunked,
)
def fla_chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Call:
    """flash-linear-attention's chunked Triton kernels."""
    return _prepared("chunk", q, v, log_decay, beta, scale, initial_state, cu_seqlens)


# Only gla, mamba2 and delta have a backward, so it claims none. --only still runs theirs.
@register_backend(
    variants=OPERATORS,
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16", "fp32"],
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not_recurrent,
)
def fla_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Call:
    """flash-linear-attention's Triton kernels that take one token at a time."""
    return _prepared("fused_recurrent", q, v, log_decay, beta, scale, initial_state, cu_seqlens)


def _prepared(
    form: str,
    q: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Call:
    variant = variant_of(log_decay, beta)
    entry_point = f"{form}_{OPERATORS[variant]}"
    attend = getattr(LIBRARY.load(), entry_point)
    annotate(entry_point=entry_point)
    decay_keyword = "gk" if entry_point == "fused_recurrent_gla" else "g"
    gates = {decay_keyword: log_decay, "beta": beta}
    options = {
        **{name: gate for name, gate in gates.items() if gate is not None},
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": True,
        "cu_seqlens": cu_seqlens,
    }
    repeated = head_repeater(q, v, takes_groups=variant in ("gdn", "kda"))

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(q.device):
            out, state = attend(repeated(q), repeated(k), v, **options)
        return out, state

    return call
