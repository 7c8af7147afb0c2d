"""A case's tensors: seeded, and all on the case's device."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import QKV, TORCH_DTYPES, BaseInputs, Tensors, garbage
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import sparse_tensors
from tritonbench_attn.families.softmax.quantise import quantised

LEARNABLE = (*QKV, "bias", "relative_bias", "sinks")

# In a cache's unused slots: large, so that a leak shows, but finite, as in a server's cache.
# flash-attn 3 and 4 let NaN through from there, which only the gate's other trials hold against it.
_GARBAGE, _FP8_GARBAGE = 30.0, 448.0


@dataclass(frozen=True)
class Inputs(BaseInputs):
    """The tensors of a softmax case. With `v_from_k`, v is always made a view of k."""

    case: Case
    unquantized: dict[str, Tensor] | None = None  # fp8: the q, k and v that were quantised
    grad_lse: Tensor | None = None  # float32, [B, H, S]: the loss uses the log-sum-exp too

    def __post_init__(self) -> None:
        if self.case.v_from_k:
            latent = {"v": self.tensors["k"][..., : self.case.d_head_v]}
            if "k_descale" in self.tensors:
                latent["v_descale"] = self.tensors["k_descale"]
            object.__setattr__(self, "tensors", self.tensors | latent)

    @property
    def drawn(self) -> tuple[str, ...]:
        names = [name for name in LEARNABLE if name in self.tensors]
        if self.case.v_from_k:  # v changes with k
            names.remove("v")
        return tuple(names)

    def with_tensors(self, **tensors: Tensor) -> Self:
        return dataclasses.replace(super().with_tensors(**tensors), unquantized=None)

    def transformed(self, change: Callable[[Tensors], Tensors]) -> Self:
        unquantized = change(self.unquantized) if self.unquantized else None
        return dataclasses.replace(super().transformed(change), unquantized=unquantized)

    def overwrite(self, source: BaseInputs) -> None:
        super().overwrite(source)
        for name, tensor in self.tensors.items():
            if name.endswith("_descale"):
                tensor.data.copy_(source.tensors[name])

    def with_unused_slots(self, value: float) -> "Inputs":
        """Returns these inputs with `value` in the cache's slots past each length."""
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
        """Returns sequence b's [H, queries, ...] view of a tensor that is laid out like q."""
        if self.case.q_lens is None:
            return tensor[b]
        return tensor[0].narrow(1, sum(self.case.q_lens[:b]), self.case.q_lens[b])

    def key_slots(self, tensor: Tensor, b: int) -> Tensor:
        """Returns sequence b's [H, slots, D] of a tensor laid out like k. Its keys come first."""
        case = self.case
        if case.kv_lens and case.packed_kv:
            return tensor[0].narrow(1, sum(case.kv_lens[:b]), case.kv_lens[b])
        if case.page_size:
            return tensor[self.tensors["page_table"][b].long()].transpose(0, 1).flatten(1, 2)
        return tensor[b]


def tensor_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each random tensor of a case."""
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
    """Draws normal values, or loads the captured ones. Unused cache slots hold NaN.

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


def timed_inputs(case: Case, device: torch.device, seed: int, *, is_second: bool) -> Inputs:
    """Draws the values of `run`, with finite garbage in a cache's unused slots."""
    inputs = make_inputs(case, device, seed)
    if is_second and case.capture:  # a seed does not change recorded tensors
        inputs = inputs.transformed(_with_v_flipped)
    if is_second and case.dropout and not case.is_quantised:
        # On a few rows, dropout's noise would hide an answer that was kept from the first call.
        inputs = inputs.with_tensors(v=inputs.tensors["v"] / 64)
    return inputs.with_unused_slots(_FP8_GARBAGE if case.is_quantised else _GARBAGE)


def _with_v_flipped(tensors: Tensors) -> Tensors:
    v = tensors["v"]
    return tensors | {"v": v.float().flip(-1).to(v.dtype)}


def blank_inputs(case: Case, device: torch.device) -> Inputs:
    """Makes real lengths, tables and scales, and fills q, k, v and any bias with ones."""
    bias = "head" if case.bias == "full" else case.bias
    thin_case = dataclasses.replace(case, d_head=1, d_head_v=1, bias=bias, capture=None)
    thin = make_inputs(thin_case, device)
    tensors = thin.tensors | {"grad_out": thin.grad_out}
    for name, shape in tensor_shapes(case).items():
        tensors[name] = tensors[name].new_ones(shape)
    grad_out = tensors.pop("grad_out")
    return Inputs(case, tensors, grad_out)


def finish_inputs(inputs: Inputs) -> Inputs:
    """Poisons a cache's unused slots, and quantises q, k and v if the case asks for that."""
    inputs, case = inputs.with_unused_slots(math.nan), inputs.case
    if not case.is_quantised:
        return inputs
    # A quantised cache is the kernel's given: what its format loses is none of the kernel's budget.
    original = None if case.kv_dtype else {name: inputs.tensors[name] for name in QKV}
    tensors = inputs.tensors | quantised(case, inputs.tensors)
    return dataclasses.replace(inputs, tensors=tensors, unquantized=original)


def _dtype(case: Case, name: str) -> torch.dtype:
    return torch.float32 if name in ("sinks", "relative_bias") else TORCH_DTYPES[case.out_dtype]


def constants(case: Case) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that follow from the case, on the CPU."""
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
    """Loads the tensors that a capture stores as `CALL.q`, `CALL.k` and so on."""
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
    """Marks the slots past each sequence's length, as [B, Sk] or [pages, page size]."""
    pools, _, slots, _ = inputs.tensors["k"].shape
    slot = torch.arange(pools * slots // inputs.case.batch, device=inputs.device)
    unused = (slot >= inputs.tensors["kv_lens"][:, None]).view(pools, slots)
    if inputs.case.page_size:
        return unused[inputs.tensors["page_table"].flatten().argsort()]
    return unused
