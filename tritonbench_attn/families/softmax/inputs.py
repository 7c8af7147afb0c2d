"""A case's tensors: seeded, and all on the case's device."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.families.softmax.case import Case, is_quantised
from tritonbench_attn.families.softmax.masks import sparse_tensors
from tritonbench_attn.families.softmax.quantise import garbage, quantised

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
QKV = ("q", "k", "v")
LEARNABLE = (*QKV, "bias", "relative_bias", "sinks")


@dataclass(frozen=True)
class Inputs:
    """`tensors` holds q, k, v and each tensor keyword under its name in the calling convention.

    q, k, v and `grad_out` are always indexed [B, H, S, D], whatever their strides. With `v_from_k`,
    v is always a view of k, whichever v was given.
    """

    case: Case
    tensors: dict[str, Tensor]
    grad_out: Tensor
    unquantized: dict[str, Tensor] | None = None  # fp8: the q, k and v that were quantised
    grad_lse: Tensor | None = None  # float32, [B, H, S]: the loss uses the log-sum-exp too

    def __post_init__(self) -> None:
        if self.case.v_from_k:
            latent = {"v": self.tensors["k"][..., : self.case.d_head_v]}
            if "k_descale" in self.tensors:
                latent["v_descale"] = self.tensors["k_descale"]
            object.__setattr__(self, "tensors", self.tensors | latent)

    @property
    def device(self) -> torch.device:
        return self.tensors["q"].device

    @property
    def learnable(self) -> tuple[str, ...]:
        if is_quantised(self.case):
            return ()
        own = self.tensors.keys() - ({"v"} if self.case.v_from_k else set())
        return tuple(name for name in LEARNABLE if name in own)

    def with_tensors(self, **tensors: Tensor) -> "Inputs":
        """These inputs with some tensors replaced, `grad_out` among them."""
        grad_out = tensors.pop("grad_out", self.grad_out)
        return Inputs(self.case, self.tensors | tensors, grad_out, grad_lse=self.grad_lse)

    def clone(self, layout: str = "bhsd") -> "Inputs":
        """A private copy, with q, k, v and `grad_out` contiguous in `layout`."""

        def relaid(tensor: Tensor) -> Tensor:
            if layout == "bshd":
                tensor = tensor.transpose(1, 2)
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            return tensor.transpose(1, 2) if layout == "bshd" else tensor

        tensors = {n: relaid(t) if n in QKV else t.clone() for n, t in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors, grad_out=relaid(self.grad_out))

    def overwrite(self, source: "Inputs") -> None:
        """Put `source`'s values in these buffers, with no trace in their version counters."""
        self.grad_out.data.copy_(source.grad_out)
        for name, tensor in self.tensors.items():
            if name in LEARNABLE or name.endswith("_descale"):
                tensor.data.copy_(source.tensors[name])

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of one of these."""
        own = (
            each.untyped_storage().data_ptr() for each in (*self.tensors.values(), self.grad_out)
        )
        return tensor.untyped_storage().data_ptr() in own

    def with_unused_slots(self, value: float) -> "Inputs":
        """These inputs with `value` in the slots of a cache that lie past each length."""
        if not self.case.kv_lens or self.case.packed_kv:
            return self
        unused = _unused_slots(self)[:, None, :, None]
        filled = {
            name: torch.where(unused, tensor.new_full((), garbage(value, tensor.dtype)), tensor)
            for name, tensor in self.tensors.items()
            if name in ("k", "v")
        }
        return dataclasses.replace(self, tensors=self.tensors | filled)

    def query_rows(self, tensor: Tensor, b: int) -> Tensor:
        """Sequence b's [H, queries, ...] view of a tensor that is laid out like q."""
        if self.case.q_lens is None:
            return tensor[b]
        return tensor[0].narrow(1, sum(self.case.q_lens[:b]), self.case.q_lens[b])

    def key_slots(self, tensor: Tensor, b: int) -> Tensor:
        """Sequence b's [H, slots, D] part of a tensor laid out like k. Its keys come first."""
        case = self.case
        if case.kv_lens and case.packed_kv:
            return tensor[0].narrow(1, sum(case.kv_lens[:b]), case.kv_lens[b])
        if case.page_size:
            return tensor[self.tensors["page_table"][b].long()].transpose(0, 1).flatten(1, 2)
        return tensor[b]


def tensor_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    """The shape of each random tensor of a case."""
    queries = (1, sum(case.q_lens)) if case.q_lens else (case.batch, case.seq_len)
    keys = (case.batch, case.seq_len_kv)
    if case.kv_lens and case.packed_kv:
        keys = (1, sum(case.kv_lens))
    elif case.page_size:
        keys = (case.batch * math.ceil(case.seq_len_kv / case.page_size), case.page_size)
    shapes: dict[str, tuple[int, ...]] = {
        "q": (queries[0], case.n_heads, queries[1], case.d_head),
        "k": (keys[0], case.n_heads_kv, keys[1], case.d_head),
        "v": (keys[0], case.n_heads_kv, keys[1], case.d_head_v),
        "grad_out": (queries[0], case.n_heads, queries[1], case.d_head_v),
    }
    if case.bias == "full":
        shapes["bias"] = (case.batch, case.n_heads, case.seq_len, case.seq_len_kv)
    elif case.bias == "head":
        shapes["bias"] = (1, case.n_heads, 1, case.seq_len_kv)
    elif case.bias == "relative":
        shapes["relative_bias"] = (case.n_heads, case.seq_len + case.seq_len_kv - 1)
    if case.sinks:
        shapes["sinks"] = (case.n_heads,)
    return shapes


def make_inputs(case: Case, device: torch.device | str, seed: int = 0) -> Inputs:
    """Normal values in the case's dtype, or its captured ones, with NaN in unused cache slots.

    The seed changes values only. Lengths, slopes, masks and the page table follow from the case.
    """
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {
        name: torch.randn(shape, generator=generator, device=device, dtype=_dtype(case, name))
        for name, shape in tensor_shapes(case).items()
    }
    tensors |= {name: tensor.to(device) for name, tensor in constants(case)}
    if case.capture:
        tensors |= _captured(case, tensors)
    grad_out = tensors.pop("grad_out")
    return finish_inputs(Inputs(case, tensors, grad_out))


def finish_inputs(inputs: Inputs) -> Inputs:
    """Given q, k and v in the output's dtype: poison unused cache slots, and quantise."""
    inputs, case = inputs.with_unused_slots(math.nan), inputs.case
    if not is_quantised(case):
        return inputs
    # A quantised cache is the kernel's given: what its format loses is none of the kernel's budget.
    original = None if case.kv_dtype else {name: inputs.tensors[name] for name in QKV}
    tensors = inputs.tensors | quantised(case, inputs.tensors)
    return dataclasses.replace(inputs, tensors=tensors, unquantized=original)


def _dtype(case: Case, name: str) -> torch.dtype:
    return torch.float32 if name in ("sinks", "relative_bias") else TORCH_DTYPES[case.out_dtype]


def constants(case: Case) -> Iterator[tuple[str, Tensor]]:
    """The tensors that follow from the case, on the CPU."""
    yield from sparse_tensors(case).items()
    ints: dict[str, Any] = {"dtype": torch.int32, "device": "cpu"}
    if case.alibi:
        heads = torch.arange(1, case.n_heads + 1, dtype=torch.float32, device="cpu")
        yield "alibi_slopes", torch.exp2(heads * (-8 / case.n_heads))
    if case.q_lens:
        yield "cu_seqlens_q", torch.tensor([0, *itertools.accumulate(case.q_lens)], **ints)
    if case.kv_lens and case.packed_kv:
        yield "cu_seqlens_k", torch.tensor([0, *itertools.accumulate(case.kv_lens)], **ints)
    elif case.kv_lens:
        yield "kv_lens", torch.tensor(case.kv_lens, **ints)
    if case.page_size:
        pages = tensor_shapes(case)["k"][0]
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0), **ints)
        yield "page_table", order.view(case.batch, -1)


def _captured(case: Case, random: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a capture stores as `CALL.q`, `CALL.k`, ..., given `FILE:CALL`."""
    from safetensors import SafetensorError, safe_open

    assert case.capture is not None
    path, _, call = case.capture.location.rpartition(":")
    try:
        with safe_open(path, "pt") as file:
            keys = set(file.keys())
            found = {n: file.get_tensor(f"{call}.{n}") for n in random if f"{call}.{n}" in keys}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read the capture {path}: {summarize(error)}") from error
    if not set(QKV) <= set(found) or any(t.shape != random[n].shape for n, t in found.items()):
        raise UsageError(f"{path}: the tensors of call {call} do not fit its case, {case.id}")
    return {name: tensor.to(random[name]) for name, tensor in found.items()}


def _unused_slots(inputs: Inputs) -> Tensor:
    """[B, Sk], or [pages, page size]: true past each sequence's length."""
    pools, _, slots, _ = inputs.tensors["k"].shape
    slot = torch.arange(pools * slots // inputs.case.batch, device=inputs.device)
    unused = (slot >= inputs.tensors["kv_lens"][:, None]).view(pools, slots)
    if inputs.case.page_size:
        return unused[inputs.tensors["page_table"].flatten().argsort()]
    return unused
