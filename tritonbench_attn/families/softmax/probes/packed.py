"""Sequences in one buffer, empty ones among them, and batches that mix prefill with decode."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.recipes import edges
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, packed


def trials(scope: Scope) -> Iterator[Trial]:
    about = ("q_lens",)
    even = [(n, n) for n in (0, 65, 1, 0, 128, 31, 0)]
    uneven = [(40, 150), (1, 64), (20, 0), (0, 17), (70, 33)]
    yield Trial(packed(*even), edges, about=about, lse=True)
    yield Trial(packed(*even, causal=True), edges, about=about, turn=0)
    yield Trial(packed(*uneven, causal=True), edges, about=about, lse=True, turn=1)
    mixed = [(1, 150), (70, 70), (0, 9), (1, 1), (24, 129)]
    for turn, page_size in enumerate((None, 16)):
        case = packed(*mixed, packed_kv=False, page_size=page_size, causal=True)
        yield Trial(case, edges, about=about, lse=True, turn=turn)
