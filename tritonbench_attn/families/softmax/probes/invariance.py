"""A sequence's output must have the same bits however a server batches it."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.axes import AXES
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.trials.rebatching import Piece, case_of, rebatched, rows_of
from tritonbench_attn.families.softmax.trials.recipes import Draft, can_be_drafted, typical
from tritonbench_attn.families.softmax.trials.trial import (
    LOGIT_FEATURES,
    Scope,
    Trial,
    packed,
    shape,
)
from tritonbench_attn.gate.catalog import BATCHINGS
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, Observation
from tritonbench_attn.verify.exceptions import is_refusal
from tritonbench_attn.verify.finding import Finding

Batches = Iterator[tuple[list[Piece], int]]  # each with how many of its last pieces are compared

_PERIOD = 29  # of the keys in `cancelling`; no tile is a multiple of it
_LARGE = 32.0
# The rest of v over its runs: where fp32's error is near the output's last bit, or as near to that
# as a quantised v can hold.
_REST = {"bf16": 2.0**-15, "fp16": 2.0**-12, "fp8": 2.0**-12, "int8": 2.0**-5}
_BATCHES = (9, 33, 272)  # the last has over two sequences for each SM of an H100
_CPU_LIMIT, _GPU_LIMIT = 1 << 25, 1 << 29  # of a larger batch's elements, and of its pairs
_MOST_SEQUENCES = 3
_GENERATED, _THRIFT = 60, 32
# These follow a row's place in the call.
_BY_POSITION = ("bias", "mask", "block_size", "score_mod", "dropout")


def cancelling(draft: Draft) -> None:
    """Makes two large runs of keys cancel in every other channel of v. The rest is small.

    An fp32 sum in another order rarely changes a 16-bit output, but here it often does. The rest
    keeps an output from being mere rounding error, which even float64 would change.
    """
    typical(draft)
    case = draft.case
    draft.budgets_quantising = False  # values that cancel cost so much that zeros would pass
    draft.sinks -= math.log(case.seq_len_kv)  # a heavy one would flush fp8's weights
    if case.top_k or case.dtype == "fp32":  # the runs are not seen whole; any change shows
        return
    draft.k = draft.k[:, :, torch.arange(case.seq_len_kv) % _PERIOD]
    v = draft.v[..., 1::2]
    runs = v.sign() * _LARGE * (1 + draft.uniform(*v.shape)) / 2
    v.copy_(runs * _REST[case.kv_dtype or case.dtype])
    for (b, (_, keys)), channel in itertools.product(enumerate(case.lengths), range(v.shape[3])):
        if (most := (keys - 2) // (2 * _PERIOD)) > 0:
            size, place = draft.uniform(2).tolist()
            length = _PERIOD * min(most, int((most + 1) ** size))
            start = 1 + int(place**2 * (keys - 2 * length - 1))
            run = runs[b, :, start : start + length, channel]
            v[b, :, start : start + 2 * length, channel] = torch.cat([run, -run], 1)
    if case.v_from_k:
        draft.k[..., 1 : case.d_head_v : 2], draft.q[..., 1 : case.d_head_v : 2] = v, 0


def alone(case: Case, limit: int) -> Batches:
    if case.batch > 1:
        for b in _sequences(case):
            yield [Piece.of(case, b)], 1


def among_more(case: Case, limit: int) -> Batches:
    """Adds other sequences, which are short where they can be, so that there can be many."""
    own = [Piece.of(case, b) for b in range(case.batch)]
    other = own[_sequences(case)[0]]
    if case.q_lens:
        other = other._replace(rows=range(1))
    if case.kv_lens:
        other = other._replace(keys=min(other.keys, len(other.rows) + 16))
    pairs = case.n_heads * max(16, len(other.rows)) * max(128, other.keys)
    elements = case.n_heads_kv * case.seq_len_kv * case.d_head
    for size in (case.batch + 1, *_BATCHES):
        if size == case.batch + 1 or (case.batch < size <= limit // max(8 * pairs, elements)):
            yield [*[other] * (size - case.batch), *own], case.batch


def moved(case: Case, limit: int) -> Batches:
    if case.batch > 1:
        yield [Piece.of(case, b % case.batch) for b in range(1, case.batch + 1)], case.batch


def decoded(case: Case, limit: int) -> Batches:
    """Decodes some rows singly: the first, the last, those around a tile's end, and a few more."""
    b = _longest(case)
    queries, keys = case.lengths[b]
    if queries == 1:  # it is a decode already
        return
    ends = [end + side - (keys - queries) for end in (64, 128, 256) for side in (-1, 0)]
    rows = {queries - 1, *range(0, queries, math.ceil(queries / 12)), *ends}
    for row in sorted(row for row in rows if 0 <= row < queries):
        yield [Piece.of(case, b, range(row, row + 1))], 1


def chunked(case: Case, limit: int) -> Batches:
    """Prefills once in chunks that end anywhere, and once in whole tiles."""
    b = _longest(case)
    queries = case.lengths[b][0]
    tile = 1 << max(1, (queries // 2).bit_length() - 1)
    for size in dict.fromkeys(size for size in (queries * 2 // 5 + 1, tile) if 1 < size < queries):
        for start in range(0, queries, size):
            yield [Piece.of(case, b, range(start, min(start + size, queries)))], 1


_WAYS: dict[str, Callable[[Case, int], Batches]] = dict(
    zip(BATCHINGS, (alone, among_more, moved, decoded, chunked), strict=True)
)
_SPLITS_ROWS = (decoded, chunked)


@dataclasses.dataclass(frozen=True)
class Rebatched:
    way: str  # one of BATCHINGS
    thrift: int = 1  # divides the limit on a larger batch

    def __call__(self, attempt: Attempt) -> Evidence:
        case, inputs = attempt.case, attempt.inputs
        if reason := _obstacle(case, self.way):
            raise NotApplicable(reason)
        attempt.launches.retunes = True
        out = attempt.bind().run(backward=False)["out"].clone()
        yield Observation({"out": out}, inputs)
        limit = _CPU_LIMIT if computes_on_cpu(attempt.device) else _GPU_LIMIT
        compared = 0
        for pieces, count in _WAYS[self.way](case, limit // self.thrift):
            attempt.activity = f"{BATCHINGS[self.way]} ({_describe(pieces)})"
            called = _call(attempt, pieces)
            if called is None:
                continue
            new_inputs, new_out = called
            for b, piece in list(enumerate(pieces))[-count:]:
                found = new_inputs.query_rows(new_out, b)
                whole = rows_of(inputs, out, piece)
                if not torch.equal(found, whole):  # by which zeros of either sign are equal
                    yield Finding(self.way, "fail", _difference(found, whole, piece))
            compared += 1
        if not compared:
            raise NotApplicable(f"it takes no case in which a sequence is {BATCHINGS[self.way]}")
        yield Finding(self.way, "pass", "the bits are the same")


def _call(attempt: Attempt, pieces: list[Piece]) -> tuple[Inputs, Tensor] | None:
    """Returns the inputs and the output for these pieces, or None if the kernel refuses them."""
    cases = []
    for trims in (True, False):
        with contextlib.suppress(UsageError):
            cases.append(case_of(attempt.case, pieces, trims=trims))
    for case in dict.fromkeys(cases):
        if unsupported_reasons(attempt.backend, case, attempt.device):
            continue
        inputs = rebatched(attempt.inputs, pieces, case).clone(attempt.backend.layout)
        try:
            return inputs, attempt.bind(inputs).run(backward=False)["out"]
        except NotImplementedError as error:
            if not is_refusal(error):
                raise
    return None


def _obstacle(case: Case, way: str) -> str | None:
    if AXES.without(case, _BY_POSITION) != case:
        return (
            "invariance is not checked with a bias, a mask of any pattern, a score_mod or dropout"
        )
    if _WAYS[way] in _SPLITS_ROWS and (case.tree or not case.causal):
        return "only a causal sequence can be decoded, or prefilled in chunks"
    if not _sequences(case) or not any(_WAYS[way](case, 0)):
        return f"in this case no sequence can be {BATCHINGS[way]}"
    return None


def _sequences(case: Case) -> list[int]:
    """Picks a few sequences that are not empty, from the fewest keys to the most."""
    found = sorted((keys, b) for b, (queries, keys) in enumerate(case.lengths) if queries and keys)
    return [b for _, b in (*found[:-1][: _MOST_SEQUENCES - 1], *found[-1:])]


def _longest(case: Case) -> int:
    return max(_sequences(case), key=lambda b: case.lengths[b])


def _describe(pieces: list[Piece]) -> str:
    if len(pieces) > 1:
        return f"{len(pieces)} sequences"
    (b, rows, keys), *_ = pieces
    which = f"row {rows[0]}" if len(rows) == 1 else f"rows {rows[0]} to {rows[-1]}"
    return f"{which} of sequence {b}, over {keys} keys"


def _difference(found: Tensor, whole: Tensor, piece: Piece) -> str:
    differs = found != whole
    head, row, column = differs.nonzero()[0].tolist()
    return (
        f"{int(differs.sum()):,} of the {differs.numel():,} values of sequence {piece.b} changed. "
        f"The first, at head {head}, row {piece.rows[row]}, column {column}, is "
        f"{float(found[head, row, column]):.8g}, and was {float(whole[head, row, column]):.8g}"
    )


def trials_of(case: Case, scope: Scope | None = None) -> Iterator[Trial]:
    """Yields a trial for each way of batching, so that the report can say which of them broke."""
    values = cancelling if can_be_drafted(case) else None
    for way, batches in _WAYS.items():
        about = ("causal",) if batches in _SPLITS_ROWS else ()
        yield Trial(case, values, Rebatched(way), about=about, backward=False)


def trials(scope: Scope) -> Iterator[Trial]:
    prefill: dict[str, Any] = {"batch": 2, "causal": True}
    served: dict[str, Any] = {"heads": (4, 1), "causal": True}
    cases = [
        # The first one's trials have the numbers of those of a user's case.
        (shape(300, 300, **prefill), ()),
        (shape(300, 300, heads=(1, 1), dim=128, **prefill), ()),
        (shape(300, 300, heads=(1, 1), dim=192, d_head_v=128, **prefill), ()),
        (shape(1, 1100, kv_lens=(1100, 600, 130), **served), ()),
        (shape(8, 4700, kv_lens=(1300, 4700), **served), ()),
        (shape(8, 1100, kv_lens=(1100, 300), page_size=16, **served), ("page_size",)),
        (packed((1, 700), (150, 300), (1, 130), packed_kv=False, **served), ("q_lens",)),
        (shape(100, 400, window=(255, 0), **prefill, **LOGIT_FEATURES), ()),
    ]
    for turn, (case, about) in enumerate(cases):
        for way, trial in zip(_WAYS, trials_of(case), strict=True):
            if not _obstacle(case, way):
                yield dataclasses.replace(trial, about=trial.about + about, turn=turn)
    generated = itertools.islice(scope.generator.round(0), None if scope.is_full else _GENERATED)
    for turn, (case, _) in enumerate(generated):
        yield from itertools.islice(_in_turn(case, turn), 1)


def _in_turn(case: Case, turn: int) -> Iterator[Trial]:
    """Yields the trials that a generated case allows, starting with the way whose turn it is."""
    ways = list(zip(_WAYS, trials_of(AXES.without(case, _BY_POSITION)), strict=True))
    for way, trial in (ways[(turn + step) % len(ways)] for step in range(len(ways))):
        own = dataclasses.replace(trial.case, causal=case.causal or "causal" in trial.about)
        if not _obstacle(own, way):
            procedure = Rebatched(way, _THRIFT)
            yield dataclasses.replace(trial, case=own, procedure=procedure, dtypes=(case.dtype,))
