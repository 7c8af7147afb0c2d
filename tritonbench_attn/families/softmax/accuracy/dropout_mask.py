"""Reads back which weights a kernel's dropout keeps, so that it has an exact reference.

Under one seed the mask is the same whatever the values. With even weights and a one-hot V, each
channel of the output shows one key's column of it. With a one-hot grad_out, each channel of dV
shows one query's row.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.accuracy.dropout import BY_ITS_MASK, judge_kept
from tritonbench_attn.families.softmax.accuracy.sample import ROW_RUNS, Sample
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.verify.attempt import (
    Evidence,
    Observation,
    changed_inputs,
    join_activities,
)
from tritonbench_attn.verify.finding import Extent

if TYPE_CHECKING:
    from tritonbench_attn.families.softmax.attempt import Attempt

_MOST_CALLS = 6
_OF_LOGITS = ("q", "bias", "relative_bias", "alibi_slopes", "sinks")
_NO_REPLAY = "gradients under dropout, as torch.manual_seed does not bring its mask back"

Masks = dict[int, Tensor]  # by sequence: [heads, rows, keys]


def with_its_mask(
    attempt: "Attempt", inputs: Inputs, bind: Callable[[Inputs], Binding] | None = None
) -> Evidence:
    """Reads the mask back, then has a call with that mask judged exactly.

    `bind` joins the backend to a copy of the inputs that it is given.
    """
    attempt.activity = join_activities(
        attempt.activity, "with the weights that its dropout keeps under one seed"
    )
    reader = _Reader(
        attempt, inputs, bind or (lambda x: attempt.bind(x.clone(attempt.backend.layout)))
    )
    masks = reader.read()
    if masks is not None:
        inputs = reader.sample.confine(inputs)
    binding, answer = reader.call(inputs, backward=attempt.backward)
    yield from changed_inputs(binding, inputs)
    if masks is None:
        yield Observation(answer, inputs)
        return
    sample, lossy = reader.sample, attempt.backend.lossy
    checked = Extent(f"{sample.describe(inputs.case)}; {BY_ITS_MASK}", takes_priority=True)
    yield Observation(
        answer, inputs, judge=lambda: (judge_kept(inputs, answer, sample, masks, lossy), checked)
    )


class _Reader:
    def __init__(
        self, attempt: "Attempt", inputs: Inputs, bind: Callable[[Inputs], Binding]
    ) -> None:
        self.inputs, self._attempt, self._bind = inputs, attempt, bind
        self.sample = Sample.of(inputs, backward=attempt.backward)
        zeros = {n: torch.zeros_like(t) for n, t in inputs.tensors.items() if n in _OF_LOGITS}
        self._even = dataclasses.replace(inputs.with_tensors(**zeros), grad_lse=None)

    def call(self, inputs: Inputs, *, backward: bool) -> tuple[Binding, dict[str, Tensor]]:
        device = inputs.device
        gpus = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(gpus, device_type=device.type):
            torch.manual_seed(self._attempt.seed)
            binding = self._bind(inputs)
            return binding, binding.run(backward=backward)

    def read(self) -> Masks | None:
        """Reads the masks. Returns None if that takes too many calls, or no seed replays them."""
        case = self.inputs.case
        keys = max(keys for _, keys in case.lengths)
        if keys <= _MOST_CALLS * case.d_head_v:
            count, part, joined = max(1, keys), self._columns, self._from_columns
        elif self._attempt.backward:
            most = max(1, _MOST_CALLS * case.d_head_v // case.group_size // ROW_RUNS) * ROW_RUNS
            if case.seq_len > most:
                self.sample = dataclasses.replace(
                    self.sample, rows=min(most, self.sample.rows or most)
                )
            rows = min(case.seq_len, self.sample.rows or case.seq_len)
            count, part, joined = rows * case.group_size, self._rows, self._from_rows
        else:
            return None
        parts = [part(start) for start in range(0, count, case.d_head_v)]
        if not all(map(torch.equal, parts[0], part(0))):
            self._attempt.remarks["unchecked"] = _NO_REPLAY
            return None
        by_sequence = zip(self.sample.sequences, zip(*parts, strict=True), strict=True)
        return {b: joined(b, torch.cat(blocks, -1)) for b, blocks in by_sequence}

    def _columns(self, start: int) -> list[Tensor]:
        """Returns each sequence's mask for the keys from `start`, as [heads, rows, keys]."""
        inputs, v = self._even, self._even.tensors["v"]
        slots = torch.arange(len(v) * v.shape[2], device=v.device)
        key = torch.full_like(slots, -1)
        for b, (_, keys) in enumerate(inputs.case.lengths):
            own = inputs.key_slots(slots.view(len(v), 1, -1, 1), b).flatten()[:keys]
            key[own] = torch.arange(keys, device=v.device)
        one_hot = self._one_hot(key.view(len(v), 1, -1), start, v)
        _, answer = self.call(inputs.with_tensors(v=one_hot), backward=False)
        return [block != 0 for block in self.sample.blocks(inputs, "out", answer["out"])]

    def _from_columns(self, b: int, block: Tensor) -> Tensor:
        return block[..., : self.inputs.case.lengths[b][1]]

    def _rows(self, start: int) -> list[Tensor]:
        """Returns each sequence's mask for the rows from `start`, as [KV heads, slots, rows]."""
        inputs, case = self._even, self._even.case
        place = torch.full(inputs.grad_out.shape[:3], -1, device=inputs.device)
        for b in self.sample.sequences:
            rows = list(self._sampled_rows(b))
            numbers = torch.arange(case.group_size * len(rows), device=inputs.device)
            by_head = numbers.view(case.group_size, len(rows)).repeat(case.n_heads_kv, 1)
            inputs.query_rows(place, b)[:, rows] = by_head
        one_hot = self._one_hot(place, start, inputs.grad_out)
        _, answer = self.call(inputs.with_tensors(grad_out=one_hot), backward=True)
        return [block != 0 for block in self.sample.blocks(inputs, "dv", answer["dv"])]

    def _from_rows(self, b: int, block: Tensor) -> Tensor:
        group, rows = self.inputs.case.group_size, len(list(self._sampled_rows(b)))
        by_row = block[..., : group * rows].mT
        return by_row.reshape(len(block) * group, rows, block.shape[1])

    def _sampled_rows(self, b: int) -> Iterator[int]:
        for run in self.sample.runs(self.inputs.case.lengths[b][0]):
            yield from run

    def _one_hot(self, place: Tensor, start: int, like: Tensor) -> Tensor:
        channels = torch.arange(start, start + like.shape[3], device=like.device)
        return (place[..., None] == channels).to(like.dtype).expand(like.shape).contiguous()
