"""vLLM's Triton kernels for GDN, KDA and Mamba-2: a chunked prefill, and decoding from a pool."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import LinearCase, annotate, register_backend

from ..library import Library, architecture
from .calls import Call, head_repeater, sequence_starts, variant_of
from .states import States
from .steps import CHUNK, Steps

GDN = Library(
    "vLLM",
    module="vllm.third_party.flash_linear_attention.ops",
    provides="fused_recurrent_gated_delta_rule",
    install="pip install vllm==0.35.0, or see operators/backends/README.md to keep your torch",
    runs_on_rocm=True,
    is_machine_code=False,
    changes_settings=True,
)
KDA = dataclasses.replace(GDN, module=f"{GDN.module}.kda", provides="chunk_kda")
MAMBA_PREFILL = dataclasses.replace(
    GDN,
    module="vllm.model_executor.layers.mamba.ops.ssd_combined",
    provides="mamba_chunk_scan_combined_varlen",
)
MAMBA_DECODE = dataclasses.replace(
    GDN, module="vllm.model_executor.layers.mamba.ops.mamba_ssm", provides="selective_state_update"
)
VARIANTS = ("gdn", "kda", "mamba2")


def _unavailable(device: torch.device) -> str | None:
    for library in (GDN, KDA, MAMBA_PREFILL, MAMBA_DECODE):
        if reason := library.unavailable(device):
            return reason
    return None


def _why_not_chunked(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.variant != "mamba2" and case.d_head > 256:
        yield "a delta rule's keys have at most 256 channels"
    if case.variant == "mamba2" and case.dtype == "fp16":
        yield "mamba2 takes v over the step dt, which overflows fp16"


def _why_not_recurrent(case: LinearCase, device: torch.device) -> Iterator[str]:
    if case.variant == "gdn" and case.output_scale <= 0:
        yield "the scale of gdn must be positive"
    if case.variant == "kda" and case.d_head != case.d_head_v:
        yield "kda gives its output the shape of k, so the head dims must be equal"


@register_backend(
    variants=VARIANTS,
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    prepares=True,
    unavailable=_unavailable,
    why_not=_why_not_chunked,
)
def vllm_chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Call:
    """vLLM's chunked Triton kernels, for a prefill."""
    states = States(q, v, initial_state, cu_seqlens)
    if beta is None:
        return _mamba_prefill(Steps(q, log_decay, scale), states, sequence_starts(q, cu_seqlens))
    is_kda = variant_of(log_decay, beta) == "kda"
    attend = KDA.load().chunk_kda if is_kda else GDN.load().chunk_gated_delta_rule
    repeated = head_repeater(q, v, takes_groups=not is_kda)
    options = {"scale": scale, "output_final_state": True, "cu_seqlens": cu_seqlens}
    if is_kda:
        annotate(v="copied at each call")

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if is_kda:  # it takes no strides, writes its output over v, and needs a state
            q, k = repeated(q).contiguous(), repeated(k).contiguous()
            v = v.clone(memory_format=torch.contiguous_format)
        first = states.current() if is_kda else states.given()
        with torch.cuda.device(q.device):
            out, last = attend(q, k, v, g=log_decay, beta=beta, initial_state=first, **options)
        return out, states.as_result(last)

    return call


@register_backend(
    variants=VARIANTS,
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16", "fp32"],
    needs=["state_indices"],
    prepares=True,
    unavailable=_unavailable,
    why_not=_why_not_recurrent,
)
def vllm_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    initial_state: Tensor,
    state_indices: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> Call:
    """vLLM's Triton kernels that take one token at a time, and update a pool."""
    states = States(q, v, initial_state, cu_seqlens, state_indices, reserved=1)  # 0 is padding
    starts = sequence_starts(q, cu_seqlens)
    if beta is None:
        return _mamba_decode(Steps(q, log_decay, scale), states, starts)
    is_kda = variant_of(log_decay, beta) == "kda"
    attend = (
        KDA.load().fused_recurrent_kda if is_kda else GDN.load().fused_recurrent_gated_delta_rule
    )
    repeated = head_repeater(q, v, takes_groups=not is_kda)
    options = {
        "scale": scale,
        "initial_state": states.current(),
        "cu_seqlens": cu_seqlens,
        # It stores the state after each token, in a slot that the token names.
        "ssm_state_indices": states.slots[:, None].repeat(1, int(starts.diff().max())),
        "use_qk_l2norm_in_kernel": False,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(q.device):
            out, _ = attend(repeated(q), repeated(k), v, g=log_decay, beta=beta, **options)
        return out, initial_state

    return call


def _mamba_prefill(steps: Steps, states: States, starts: Tensor) -> Call:
    scan = MAMBA_PREFILL.load().mamba_chunk_scan_combined_varlen
    annotate(chunk=CHUNK)
    options = {
        **_chunk_tables(starts),
        "chunk_size": CHUNK,
        "cu_seqlens": starts,
        "state_dtype": torch.float32,
        "final_state_indices": states.slots,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, last = v.new_empty(v.shape), states.blank()
        x, dt = steps.x_and_dt(v, v.dtype)
        x, dt, b, c, y = (each.flatten(0, 1) for each in (x, dt, k, steps.c(q), out))
        buffers = {"out": y, "initial_states": states.given(), "final_states_out": last}
        with torch.cuda.device(q.device):
            scan(x, dt, steps.a, b, c, **buffers, **options)
        return out, states.as_result(last)

    return call


def _chunk_tables(starts: Tensor) -> dict[str, Tensor]:
    """Cuts each sequence into chunks from its own start."""
    edges = starts.tolist()
    chunk_starts: list[int] = []
    owners: list[int] = []
    last_chunks: list[int] = []
    for sequence, (start, stop) in enumerate(itertools.pairwise(edges)):
        for token in range(start, stop, CHUNK):
            chunk_starts.append(token)
            owners.append(sequence)
        last_chunks.append(len(owners) - 1)
    return {
        "cu_chunk_seqlens": starts.new_tensor([*chunk_starts, edges[-1]]),
        "seq_idx": starts.new_tensor(owners),
        "last_chunk_indices": starts.new_tensor(last_chunks),
    }


def _mamba_decode(steps: Steps, states: States, starts: Tensor) -> Call:
    update, pool = MAMBA_DECODE.load().selective_state_update, states.current()
    # Strides of 0 tell it that a head has one decay.
    a = steps.a[:, None, None].expand(pool.shape[1:])
    zeros = torch.zeros_like(steps.a)[:, None].expand(pool.shape[1:3])
    options = {
        "D": zeros,
        "dt_bias": zeros,
        "state_batch_indices": states.slots,
        "cu_seqlens": None if bool((starts.diff() == 1).all()) else starts,
        "is_blackwell": (architecture(pool.device) or 0) // 10 == 10,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = v.new_empty(v.shape)
        x, dt = steps.x_and_dt(v, torch.float32)
        x, dt, b, c, y = (each.flatten(0, 1) for each in (x, dt, k, steps.c(q), out))
        update(pool, x, dt[..., None].expand(x.shape), a, b, c, out=y, **options)
        return out, states.as_result(pool)

    return call
