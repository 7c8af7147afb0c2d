"""Solves the recurrence chunk by chunk: exactly for the reference, or rounding for a yardstick.

Within a chunk, `total` is the running sum of log_decay. Only differences of it that are at most 0
are exponentiated, so no decay can overflow. The gradients come from autograd, and so a yardstick's
casts round its backward too.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tritonbench_attn.backends.inputs import QKV, TORCH_DTYPES, Tensors
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.inputs import LinearInputs
from tritonbench_attn.hardware.tf32 import true_fp32

# So many heads times tokens times dims are solved at once, which bounds the memory.
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 2**20, 2**23
_TOKENS_FOR_A_STATE = 8  # a sequence's state takes about as much room


@dataclass(frozen=True)
class Method:
    """One way to order and to round the work. The default is the reference."""

    chunk: int = 64  # a power of 2
    operands: torch.dtype | None = None  # what each operand of a product is rounded to
    solves_last: bool = False  # the triangular inverse meets the corrected values, not k and v
    dither: float = 1.0  # values are rounded as multiples of this, which gives other errors

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.operands is None else torch.float32

    def rounded(self, tensor: Tensor) -> Tensor:
        if self.operands is None:
            return tensor
        if self.dither == 1:
            return tensor.to(self.operands).float()
        return (tensor / self.dither).to(self.operands).float() * self.dither


def solve(inputs: LinearInputs, method: Method, *, backward: bool) -> Tensors:
    """Returns `out`, each sequence's final `state`, and with `backward` every gradient."""
    case, learnable = inputs.case, inputs.learnable if backward else ()
    like = {f"d{name}": inputs.tensors[name].shape for name in learnable}
    like["out"] = inputs.grad_out.shape
    like["state"] = torch.Size((case.batch, case.n_heads, case.d_head, case.d_head_v))
    found = {
        name: torch.zeros(shape, dtype=method.accumulator, device=inputs.device)
        for name, shape in like.items()
    }
    with true_fp32(inputs.device), torch.set_grad_enabled(backward):
        for block in _blocks(inputs):
            given = block.gather(method.accumulator)
            leaves = [given[name].requires_grad_() for name in learnable]
            out, state = _chunked(given, case.output_scale, method)
            block.add(found, "out", out.detach())
            block.add(found, "state", state.detach())
            if backward:
                loss = (out * given["grad_out"]).sum() + (state * given.get("grad_state", 0)).sum()
                for name, grad in zip(learnable, torch.autograd.grad(loss, leaves), strict=True):
                    block.add(found, f"d{name}", grad)
    if method.operands:
        for name in found.keys() & {"out", "dq", "dk", "dv"}:
            found[name] = found[name].to(TORCH_DTYPES[case.dtype])
    return found


class _Block:
    """Some heads of some sequences, which are padded with zeros to one length."""

    def __init__(self, inputs: LinearInputs, sequences: list[int], heads: range) -> None:
        case, device = inputs.case, inputs.device
        self._inputs = inputs
        self._sequences = torch.tensor(sequences, device=device)[:, None]
        self._heads = torch.tensor(heads, device=device)
        lens = case.lens
        longest = max(1, *(lens[each] for each in sequences))
        positions = torch.arange(longest, device=device)
        own = torch.tensor([lens[each] for each in sequences], device=device)
        self._is_token = (positions < own[:, None])[:, None, :, None]
        self._rows, self._positions = self._sequences[..., None], positions
        if case.q_lens:
            starts = inputs.tensors["cu_seqlens"][self._rows].long()
            self._rows = torch.zeros_like(self._rows)
            self._positions = (starts + positions).clamp(max=sum(lens) - 1)

    def gather(self, dtype: torch.dtype) -> Tensors:
        """Returns its part of each input as [sequences, heads, tokens or Dk, width]."""
        inputs, given = self._inputs, {}
        for name, tensor in (inputs.tensors | {"grad_out": inputs.grad_out}).items():
            if name in (*inputs.by_token, "grad_out"):
                rows = _with_width(tensor)[self._index(name)]
                given[name] = torch.where(self._is_token, rows, 0).to(dtype)
            elif name == "initial_state" and inputs.case.pool_size:
                slots = inputs.tensors["state_indices"][self._sequences].long()
                given[name] = tensor[slots, self._heads].to(dtype)
            elif name in ("initial_state", "grad_state"):
                given[name] = tensor[self._sequences, self._heads].to(dtype)
        return given

    def add(self, found: Tensors, name: str, part: Tensor) -> None:
        """Adds its part of a result to the whole. The heads of a group share dq and dk."""
        if name in ("state", "dinitial_state"):
            found[name][self._sequences, self._heads] = part
        else:
            part = torch.where(self._is_token, part, 0)
            _with_width(found[name]).index_put_(self._index(name), part, accumulate=True)

    def _index(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        group = self._inputs.case.group_size if name in ("q", "k", "dq", "dk") else 1
        return self._rows, (self._heads // group)[:, None], self._positions


def _with_width(tensor: Tensor) -> Tensor:
    return tensor[..., None] if tensor.dim() == 3 else tensor


def _blocks(inputs: LinearInputs) -> Iterator[_Block]:
    """Splits a case into blocks whose sequences are about as long as each other."""
    case, lens = inputs.case, inputs.case.lens
    room = _BLOCK_ON_CPU if inputs.device.type == "cpu" else _BLOCK_ON_GPU

    def rank(sequence: int) -> int:
        return (lens[sequence] // 16).bit_length()

    for _, group in itertools.groupby(sorted(range(case.batch), key=rank), rank):
        alike = list(group)
        most_heads = max(1, room // _cost_of_a_head(case, max(lens[each] for each in alike)))
        heads = min(most_heads, case.n_heads)
        sequences = most_heads // heads
        for first in range(0, len(alike), sequences):
            for head in range(0, case.n_heads, heads):
                some_heads = range(head, min(head + heads, case.n_heads))
                yield _Block(inputs, alike[first : first + sequences], some_heads)


def _cost_of_a_head(case: LinearCase, length: int) -> int:
    return (length + _TOKENS_FOR_A_STATE) * max(case.d_head, case.d_head_v, 64)


def _chunked(given: Tensors, scale: float, method: Method) -> tuple[Tensor, Tensor]:
    rounded, length = method.rounded, given["q"].shape[2]
    size = min(method.chunk, 1 << (length - 1).bit_length())

    def in_chunks(tensor: Tensor) -> Tensor:
        return torch.unflatten(functional.pad(tensor, (0, 0, 0, -length % size)), 2, (-1, size))

    q, k, v = (in_chunks(given[name]) for name in QKV)
    log_decay = in_chunks(given["log_decay"]) if "log_decay" in given else v[..., :1].detach() * 0
    total = (log_decay * math.log2(math.e)).cumsum(3)  # in base 2, as a GPU's exp is
    since, until = total.exp2(), (total[..., -1:, :] - total).exp2()
    writers, kept = rounded(k * until).mT, since[..., -1, :, None]
    state = given.get("initial_state", v.new_zeros(*v.shape[:2], k.shape[4], v.shape[4]))

    # A delta rule writes `inverse @ (values - readers @ state)`, where the others write v.
    inverses: Tensor | None = None
    readers: Tensor | None = None
    if "beta" in given:
        beta = in_chunks(given["beta"])
        lower = rounded(_pairs(rounded(k * beta), k, total, method))
        identity = torch.eye(size, dtype=k.dtype, device=k.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
        if method.solves_last:
            inverses, readers = rounded(inverse * beta.mT), rounded(k * since)
        else:
            inverse = rounded(inverse)
            v = rounded(inverse @ rounded(v * beta))
            readers = rounded(inverse @ rounded(k * beta * since))

    states, writes = [], []
    for values, writer, factor, reader, own_inverse in _by_chunk(
        v, writers, kept, readers, inverses
    ):
        states.append(rounded(state))
        if reader is not None:
            values = rounded(values - reader @ states[-1])
        if own_inverse is not None:
            values = rounded(own_inverse @ values)
        writes.append(values)
        state = state * factor + writer @ values
    from_states = rounded(q * since) @ torch.stack(states, 2)
    from_chunk = rounded(_pairs(q, k, total, method)) @ torch.stack(writes, 2)
    out: Tensor = scale * (from_states + from_chunk)
    return out.flatten(2, 3)[:, :, :length], state


def _by_chunk(*tensors: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    """Yields each chunk of the tensors in turn. One that is None stays so."""
    return itertools.zip_longest(*(() if each is None else each.unbind(2) for each in tensors))


def _pairs(rows: Tensor, k: Tensor, total: Tensor, method: Method) -> Tensor:
    """Multiplies each row with its own and each earlier key, as far as that has decayed since."""
    if total.shape[-1] == 1:
        return ((rows @ k.mT) * (total - total.mT).tril().exp2()).tril()
    size = rows.shape[-2]
    if size == 1:
        return (rows * k).sum(-1, keepdim=True)
    # With a decay for each channel, the halves meet through the last token of the first.
    rows, k, total = (each.unflatten(-2, (2, size // 2)) for each in (rows, k, total))
    first, second = _pairs(rows, k, total, method).unbind(-3)
    early, late = total.unbind(-3)
    middle = early[..., -1:, :]
    later_rows = method.rounded(rows.select(-3, 1) * (late - middle).exp2())
    across = later_rows @ method.rounded(k.select(-3, 0) * (middle - early).exp2()).mT
    top = functional.pad(first, (0, size // 2))
    return torch.cat([top, torch.cat([across, second], -1)], -2)
