"""q, k and v in eight bits, with a float32 scale for each sequence and KV head."""

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.case import Case

LARGEST = {"fp8": 448.0, "int8": 127.0}
_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


def quantised(case: Case, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that the case has in eight bits, and their descales."""
    kind = case.kv_dtype or case.dtype
    dtype, most = _DTYPES[kind], LARGEST[kind]
    found: dict[str, Tensor] = {}
    for name in ("k", "v") if case.kv_dtype else ("q", "k", "v"):
        values = tensors[name].float().unflatten(1, (case.n_heads_kv, -1))
        largest = values.nan_to_num(0).abs()
        if case.kv_dtype:
            owners = _owners(case, tensors)
            largest = _by_owner(largest[:, :, 0].amax(3), owners, case.batch)
            descale = torch.where(largest > 0, largest / most, 1) * _headroom(largest, name)
            divisor = descale[owners].transpose(1, 2)[:, :, None, :, None]
        else:  # sequences that share a buffer share a scale
            shared = case.q_lens if name == "q" else case.packed_kv or case.page_size
            largest = largest.amax((0, 2, 3, 4) if shared else (2, 3, 4), keepdim=True)
            divisor = torch.where(largest > 0, largest / most, 1)
            descale = divisor.flatten(1).expand(case.batch, -1)
        levels = (values / divisor).flatten(1, 2)
        levels = levels if dtype.is_floating_point else levels.nan_to_num(most).round()
        found |= {name: levels.to(dtype), f"{name}_descale": descale.contiguous()}
    return found


def _owners(case: Case, tensors: dict[str, Tensor]) -> Tensor:
    """Returns the sequence that each slot of k belongs to, as [B or pages or 1, slots]."""
    k = tensors["k"]
    if case.packed_kv:
        return torch.repeat_interleave(tensors["cu_seqlens_k"].diff().long())[None]
    owners = torch.arange(len(k), device=k.device)
    if case.page_size:
        owners = tensors["page_table"].flatten().argsort() // tensors["page_table"].shape[1]
    return owners[:, None].expand(-1, k.shape[2])


def _by_owner(by_slot: Tensor, owners: Tensor, batch: int) -> Tensor:
    """Returns the largest value of each sequence's slots, as [B, Hkv]."""
    by_slot = by_slot.transpose(1, 2).flatten(0, 1)
    index = owners.reshape(-1, 1).expand_as(by_slot)
    return by_slot.new_zeros(batch, by_slot.shape[1]).scatter_reduce_(0, index, by_slot, "amax")


def _headroom(like: Tensor, name: str) -> Tensor:
    """Returns factors that set the scales apart, so that one from the wrong place shows."""
    b, h = (torch.arange(size, device=like.device) for size in like.shape)
    shift = 3 if name == "v" else 0
    return 1 + (b[:, None] + 2 * h + shift) % 5 / 4
