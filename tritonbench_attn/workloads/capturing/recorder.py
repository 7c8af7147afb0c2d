"""Turns attention calls into cases with their tensors: exactly, or not at all."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.mask_fit import Inexpressible, fit, runs_of
from tritonbench_attn.families.softmax.masks import key_ranges
from tritonbench_attn.parsing.limits import MAX_CAPTURE_BYTES, MAX_CASES
from tritonbench_attn.workloads.capture_file import Call

_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items() if name != "fp8"}


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.refused: list[str] = []
        self._bytes = 0

    @contextmanager
    def attempt(self, name: str) -> Iterator[str]:
        """Yields the call's label. What cannot be recorded in the block is noted in `refused`."""
        label = name or f"call {len(self.calls) + len(self.refused)}"
        try:
            with torch.no_grad():
                yield label
        except (Inexpressible, UsageError) as error:
            self.refused.append(f"{label}: {error}")

    def add(
        self,
        tensors: dict[str, Tensor],
        *,
        out: Tensor | None = None,
        mask: Tensor | None = None,
        top_left_causal: bool = False,
        **fields: Any,
    ) -> None:
        """Records a call. `tensors` and `fields` are in our convention, and `mask` in SDPA's."""
        stored = [*tensors.values(), *([] if out is None else [out])]
        size = sum(tensor.numel() * tensor.element_size() for tensor in stored)
        if self._bytes + size > MAX_CAPTURE_BYTES or len(self.calls) >= MAX_CASES:
            limits = f"{MAX_CAPTURE_BYTES >> 30} GiB or {MAX_CASES:,} calls"
            raise Inexpressible(f"the capture has reached its limit of {limits}")
        case = _plain_case(tensors, fields)
        tensors = {name: _copy(tensor) for name, tensor in tensors.items()}
        starts = [0] * case.batch
        if mask is not None or top_left_causal:
            case, starts = _with_mask(case, tensors, mask, top_left_causal)
        _keep_seen_keys(case, tensors, starts)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise Inexpressible(f"{name} holds NaN or infinity")
        self.calls.append(Call(_as_decode(case), tensors, None if out is None else _copy(out)))
        self._bytes += size + (tensors["bias"].nbytes if "bias" in tensors else 0)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _plain_case(tensors: dict[str, Tensor], fields: dict[str, Any]) -> Case:
    q, k, v = (tensors[name] for name in "qkv")
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    ):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise Inexpressible(f"q, k and v are {shapes}, which do not fit [B, H, S, D]")
    if q.dtype not in _DTYPE_NAMES or not q.dtype == k.dtype == v.dtype:
        raise Inexpressible(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}")
    for name in ("sinks", "alibi_slopes"):
        if name in tensors and tensors[name].shape != q.shape[1:2]:
            raise Inexpressible(f"{name} is not one number for each head")
    batch, heads, queries, dim = q.shape
    if (scale := fields.get("scale")) is not None:
        # The two ways to write the default differ in the last bit of a float64.
        fields["scale"] = None if math.isclose(scale, dim**-0.5, rel_tol=1e-15) else float(scale)
    fields |= {"sinks": "sinks" in tensors, "alibi": "alibi_slopes" in tensors}
    sizes = (batch, heads, k.shape[1], queries, k.shape[2], dim, v.shape[3])
    return Case(*sizes, dtype=_DTYPE_NAMES[q.dtype], **fields)


def _with_mask(
    case: Case, tensors: dict[str, Tensor], mask: Tensor | None, top_left_causal: bool
) -> tuple[Case, list[int]]:
    """Splits a mask into the keys that it hides and a bias, which joins `tensors`."""
    first, stop = key_ranges(case, case.seq_len, case.seq_len_kv, "cpu")
    if top_left_causal:
        stop = stop.minimum(torch.arange(1, case.seq_len + 1))
    if mask is not None:
        mask = mask.detach().cpu()[(None,) * (4 - mask.ndim)]
        keys = torch.arange(case.seq_len_kv)
        keep = _kept(mask) & (keys >= first[:, None]) & (keys < stop[:, None])
        if mask.is_floating_point():
            case = _with_bias(case, tensors, mask, keep)
        first, stop = runs_of(keep)
    return fit(case, first.expand(case.batch, -1), stop.expand(case.batch, -1))


def _kept(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    # Models hide a key with the dtype's lowest value, or with something like it.
    keep = ~(mask <= torch.finfo(mask.dtype).min / 2)
    if (~keep.any(-1) & mask.isfinite().any(-1)).any():
        raise Inexpressible("a row is wholly masked by finite values, which averages hidden keys")
    return keep


def _with_bias(case: Case, tensors: dict[str, Tensor], mask: Tensor, keep: Tensor) -> Case:
    bias = mask.where(keep, 0)
    if not bias.any():
        return case
    if not torch.equal(bias.to(dtype := tensors["q"].dtype).to(bias.dtype), bias):
        raise Inexpressible(f"its {bias.dtype} bias cannot be held in {dtype}")
    shape = (case.batch, case.n_heads, case.seq_len, case.seq_len_kv)
    if math.prod(shape) * dtype.itemsize > MAX_CAPTURE_BYTES:
        raise Inexpressible(f"its bias is over the limit of {MAX_CAPTURE_BYTES >> 30} GiB")
    tensors["bias"] = _copy(bias.to(dtype).expand(shape))
    return replace(case, bias="full")


def _keep_seen_keys(case: Case, tensors: dict[str, Tensor], starts: list[int]) -> None:
    """Moves each sequence's keys to the front, and clears the slots after them."""
    for name, axis in (("k", 2), ("v", 2), ("bias", 3)):
        if name in tensors:
            kept = torch.zeros_like(tensors[name].narrow(axis, 0, case.seq_len_kv))
            for b, (start, (_, keys)) in enumerate(zip(starts, case.lengths, strict=True)):
                seen = tensors[name][b].narrow(axis - 1, start, keys)
                kept[b].narrow(axis - 1, 0, keys).copy_(seen)
            tensors[name] = kept


def _as_decode(case: Case) -> Case:
    """Restates a call with one query as a decode, the form in which KV-cache kernels take it."""
    if case.seq_len > 1 or case.doc_lens or case.prefix_len is not None:
        return case
    return replace(case, causal=True, kv_lens=tuple(keys for _, keys in case.lengths))
