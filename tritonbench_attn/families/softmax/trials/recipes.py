"""Inputs that are built to make a fault large. A recipe works on any case."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.blocks import block_table
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import (
    Inputs,
    constants,
    finish_inputs,
    make_inputs,
    tensor_shapes,
)
from tritonbench_attn.families.softmax.masks import by_sequence, key_ranges, shuffled, spread

Recipe = Callable[["Draft"], None]

_FP16_LOGITS = 57344.0  # below fp16's largest number, so that honest eager code can hold them
_FP8_DROP = 2.0  # e4m3 holds such weights, and its error on such logits stays small
_MIDDLE_SPREAD = 0.6  # the deviation of the logits that lie between a row's edges
_MOST_ELEMENTS = 1 << 26
LEVEL_KEY = 16.0  # a key's value in a channel of `tied`, if its share is 1
LEVEL_CHANNELS = 5


class Draft:
    """Normal float32 values on the CPU, as dense [B, H, S, D] whatever the case's layout."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case = case
        self.generator = torch.Generator().manual_seed(seed)
        rows = (case.batch, case.n_heads, case.seq_len)
        keys = (case.batch, case.n_heads_kv, case.seq_len_kv)
        self.q, self.k = self.normal(*rows, case.d_head), self.normal(*keys, case.d_head)
        self.v, self.grad_out = self.normal(*keys, case.d_head_v), self.normal(*rows, case.d_head_v)
        # Sinks that weigh about as much as all the keys; slopes that no formula would guess.
        self.sinks = math.log(case.seq_len_kv) + self.normal(case.n_heads).clamp(-2, 2)
        order = torch.randperm(case.n_heads, generator=self.generator)
        self.slopes = torch.exp2(-2.3 - 5 * (order + self.uniform(case.n_heads) / 2) / len(order))
        shapes = {
            None: (0,),
            "full": (*rows, case.seq_len_kv),
            "head": (1, case.n_heads, 1, case.seq_len_kv),
            "relative": (case.n_heads, case.seq_len + case.seq_len_kv - 1),
        }
        self.bias = self.normal(*shapes[case.bias])
        self.grad_lse: Tensor | None = None
        self.budgets_quantising = True  # in fp8, the budget allows for what quantising costs

    def use_lse(self) -> None:
        """Makes the loss use the log-sum-exp too, with about as much effect as the output has."""
        self.grad_lse = self.normal(*self.q.shape[:3]) * math.sqrt(self.case.d_head_v)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def spread_logits(self, deviation: float | Tensor) -> None:
        self.q *= deviation / (abs(self.case.softmax_scale or 1) * math.sqrt(self.case.d_head))

    def by_row(self, *choices: float) -> Tensor:
        """Deals the choices out to the rows, as [B, H, Sq, 1]. Each lap is a little lower."""
        lap, place = self.turns() // len(choices), self.turns() % len(choices)
        return torch.tensor(choices, dtype=torch.float32)[place] * (1 - lap % 8 / 64)

    def turns(self) -> Tensor:
        """Numbers the rows, as [B, H, Sq, 1]. Each head and sequence starts one further on."""
        b, head, row = map(torch.arange, self.q.shape[:3])
        return (b[:, None, None] + head[:, None] + row)[..., None]

    def key_shares(self) -> Tensor:
        """Returns how far along its sequence each key is, from above 0 to 1, as [B, 1, Sk]."""
        lengths = torch.tensor([max(1, keys) for _, keys in self.case.lengths])
        return ((torch.arange(self.case.seq_len_kv) + 1) / lengths[:, None, None]).clamp(max=1)


def typical(draft: Draft) -> None:
    draft.spread_logits(1.25)


def edges(draft: Draft) -> None:
    """Gives a logit near 0 to the keys on both sides of each row's mask ends, and less to others.

    One wrong mask bit, a dropped last key or a counted key of zeros then moves the row a lot.
    """
    case = draft.case
    if case.d_head < 8:
        typical(draft)
        return
    _aim_at_edges(draft, lambda seen: math.log(case.seq_len_kv) + 5)
    draft.sinks -= math.log(case.seq_len_kv)


def edges_and_middle(draft: Draft) -> None:
    """Works as `edges`, but each such key moves a row as much as all its other keys do.

    The values of n other keys mostly cancel, and add up to the square root of n. So a wrong edge
    shows at any length, and so do keys that are lost anywhere between the edges.
    """
    case = draft.case
    if case.d_head < 8:
        typical(draft)
        return
    ranges = [key_ranges(case, *lengths, "cpu") for lengths in case.lengths]
    most = max([1, *(int((stop - first).max()) for first, stop in ranges if len(first))])
    # Where logits cannot lie that far apart, larger values on the edges make up for it.
    wanted = math.log(most) / 2 + 1
    deepest = _FP8_DROP if case.dtype == "fp8" else math.inf
    is_edge = _aim_at_edges(
        draft, lambda seen: (seen.clamp(min=1).log() / 2 + 1).clamp(max=deepest)
    )
    drop = min(wanted, deepest, case.softcap or math.inf)
    draft.v *= torch.where(is_edge, math.exp(wanted - drop), 1)[:, None, :, None]
    # A running maximum may start at the sink, so in fp8 a heavy one would flush the weights.
    heavy = min(math.log(1 + most * math.exp(-drop) / 2), deepest - 1)
    draft.sinks += heavy - math.log(case.seq_len_kv)
    draft.budgets_quantising = False  # tied values cost so much that zeros would pass
    draft.slopes *= min(1, 16 / max(most, case.seq_len))  # or the far edge would weigh nothing


def _aim_at_edges(draft: Draft, drop: Callable[[Tensor], Tensor | float]) -> Tensor:
    """Points each query at its edge keys, and returns those keys as a [B, Sk] mask.

    `drop` says how far below 0 the other logits lie, given how many keys each row sees.
    """
    case = draft.case
    is_edge = torch.zeros(case.batch, case.seq_len_kv, dtype=torch.bool)
    draft.k = draft.k.sign()
    # One channel lowers all logits alike. In a v that is from k, a large one would hide the rest.
    common = 1 if case.v_from_k else 4
    draft.k[..., 0] = common
    for b, (queries, keys) in enumerate(case.lengths):
        first, stop = key_ranges(case, queries, keys, "cpu")
        targets = torch.stack([first - 1, first, stop - 1, stop], 1).clamp(0, max(0, keys - 1))
        codes = draft.k[b, :, :, 1:][:, targets].double()  # [Hkv, rows, 4, D - 1]
        gram = codes @ codes.mT + 1e-3 * torch.eye(4)  # the ridge lets targets coincide
        duals = torch.linalg.solve(gram, codes).float()  # each has a product with one target only
        depth = torch.as_tensor(drop((stop - first)[:, None]))
        # Each head and row weighs its targets, and the keys between them, in a way of its own.
        rows = (case.n_heads_kv, case.group_size, queries)
        lifts = depth - draft.uniform(*rows, 4) * (depth / 2).clamp(max=1)
        noise = draft.normal(*rows, case.d_head - 1) * _MIDDLE_SPREAD / math.sqrt(case.d_head)
        lifts -= torch.einsum("hgrd,hrtd->hgrt", noise, codes.float())
        aimed = noise + torch.einsum("hgrt,hrtd->hgrd", lifts, duals)
        scale = case.softmax_scale or 1
        draft.q[b, :, :queries, 1:] = aimed.flatten(0, 1) / scale
        shift = (draft.uniform(case.n_heads, queries, 1) - 0.5) * (depth / 2).clamp(max=1.5)
        draft.q[b, :, :queries, :1] = (shift - depth) / (common * scale)  # for the log-sum-exp
        is_edge[b, targets] = True
    return is_edge


def tied(draft: Draft, levels: Tensor, shares: Callable[[int], Tensor | float]) -> None:
    """Makes each logit one product, so that equal ones tie in any precision, however large.

    A logit is its row's level times its key's share. `shares` is called for each of several
    channels, which the rows take in turn, so that neighbours weigh other keys. Each other channel
    is zero in q or in k, and random in the other for the sake of gradients.
    """
    half = (draft.case.d_head + 1) // 2
    channels = max(1, min(LEVEL_CHANNELS, half // 2))
    draft.q[..., half:] = 0
    draft.k[..., :half] = 0
    is_own = draft.turns() % channels == torch.arange(channels)
    draft.q[..., :channels] = is_own * levels / (draft.case.softmax_scale * LEVEL_KEY)
    for channel in range(channels):
        draft.k[..., channel] = LEVEL_KEY * shares(channel)


@dataclass(frozen=True)
class Ladder:
    """Each row's logits are one of `levels` for some keys, and `rest` times that for the others."""

    levels: tuple[float, ...]
    rest: float = 7 / 8
    late: bool = False  # the former are just the last few keys

    def __call__(self, draft: Draft) -> None:
        def shares(channel: int) -> Tensor:
            is_top = draft.uniform(*draft.k.shape[:3]) > 0.5
            if self.late:
                along = draft.key_shares()
                is_top = (is_top & (along > 0.97)) | (along == 1)
            return torch.where(is_top, 1, self.rest)

        case = draft.case
        most = _FP16_LOGITS * min(1, case.softmax_scale) if case.dtype == "fp16" else math.inf
        tied(draft, draft.by_row(*(max(-most, min(level, most)) for level in self.levels)), shares)


def can_be_drafted(case: Case) -> bool:
    """Whether a recipe can fill a user's case, which may be too large or have captured values."""
    elements = case.batch * case.n_heads * (case.seq_len + case.seq_len_kv) * case.d_head
    elements += math.prod(tensor_shapes(case).get("bias", ()))
    return elements <= _MOST_ELEMENTS and not case.capture


def draw(recipe: Recipe | None, case: Case, device: torch.device, seed: int) -> Inputs:
    """Makes a case's inputs by a recipe. With none, it gives the values that `run` uses."""
    if recipe is None:
        return make_inputs(case, device, seed)
    with torch.device("cpu"):
        draft = Draft(case, seed)
        recipe(draft)
        tensors = {name: tensor.to(device) for name, tensor in _laid_out(draft).items()}
    grad_out, grad_lse = tensors.pop("grad_out"), tensors.pop("grad_lse", None)
    inputs = finish_inputs(Inputs(case, tensors, grad_out, grad_lse=grad_lse))
    return inputs if draft.budgets_quantising else dataclasses.replace(inputs, unquantized=None)


def _laid_out(draft: Draft) -> dict[str, Tensor]:
    case, dtype = draft.case, TORCH_DTYPES[draft.case.out_dtype]
    tensors = dict(constants(case))
    names = ["q", "k", "v", "grad_out"]
    if draft.grad_lse is not None:
        names.append("grad_lse")
    for name in names:
        values = getattr(draft, name).to(torch.float32 if name == "grad_lse" else dtype)
        is_key = name in ("k", "v")
        packed_keys = case.kv_lens if case.packed_kv else None
        lens = packed_keys if is_key else case.q_lens
        if lens:
            values = torch.cat([values[b, :, :n] for b, n in enumerate(lens)], 1)[None]
        elif is_key and case.page_size:
            padded = torch.nn.functional.pad(values, (0, 0, 0, -case.seq_len_kv % case.page_size))
            pages = padded.unflatten(2, (-1, case.page_size)).transpose(1, 2).flatten(0, 1)
            values = pages[tensors["page_table"].flatten().argsort()]
        tensors[name] = values.contiguous()
    # The float32 ones hold values that the dtype can, as eager code casts them to it.
    if case.sinks:
        tensors["sinks"] = draft.sinks.to(dtype).float()
    if case.alibi:
        tensors["alibi_slopes"] = draft.slopes.to(dtype).float()
    if case.bias == "relative":
        tensors["relative_bias"] = draft.bias.to(dtype).float()
    elif case.bias:
        tensors["bias"] = draft.bias.to(dtype)
    if case.top_k:
        rows = [_awkward_indices(draft, case.top_k, *lengths) for lengths in case.lengths]
        tensors["key_indices"] = by_sequence(case, rows)
    if case.block_size:
        tensors["block_mask"] = block_table(case, draft.generator, is_awkward=True)
    return tensors


def _awkward_indices(draft: Draft, count: int, queries: int, keys: int) -> Tensor:
    """Lists the keys on both sides of each end of a row's masks, as no indexer would.

    Now and then one is -1 though there are keys to spare, and so is a whole row.
    """
    first, stop = key_ranges(draft.case, queries, keys, "cpu")
    if count > 4:
        ends = torch.stack([first - 1, first, stop - 1, stop], 1).sort().values
        is_repeat = ends.diff(prepend=torch.full((queries, 1), -1)) == 0
        ends = ends.masked_fill(is_repeat | (ends < 0) | (ends >= keys), -1).int()
        indices = torch.cat([ends, spread(first + 1, stop - 1, count - 4, draft.generator)], 1)
    else:
        indices = spread(
            (first - 1).clamp(0, keys), (stop + 1).clamp(max=keys), count, draft.generator
        )
    is_gap = (draft.uniform(queries, count) < 0.05) | (torch.arange(queries) % 29 == 11)[:, None]
    return shuffled(indices.masked_fill(is_gap, -1), draft.generator)
