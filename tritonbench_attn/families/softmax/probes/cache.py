"""Fills a cache's unused slots with infinity and stale values. Other probes put NaN there."""

import dataclasses
import math
from collections.abc import Iterator

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence


@dataclasses.dataclass(frozen=True)
class Garbage:
    value: float

    def __call__(self, attempt: Attempt) -> Evidence:
        attempt.activity = f"with {self.value} in unused slots"
        dirty = attempt.inputs.with_unused_slots(self.value)
        yield from attempt.observe(attempt.bind(dirty.clone(attempt.backend.layout)), dirty)


def trials(scope: Scope) -> Iterator[Trial]:
    about, lens = ("kv_lens",), (150, 67, 1, 128)
    yield Trial(shape(5, 150, kv_lens=lens), about=about)
    yield Trial(shape(1, 600, heads=(4, 1), kv_lens=(257, 40), causal=True), about=about)
    cache = shape(5, 150, kv_lens=lens, causal=True)
    yield Trial(cache, procedure=Garbage(30.0), about=about, turn=0)
    yield Trial(cache, procedure=Garbage(math.inf), about=about, backward=False, turn=1)
    about = ("page_size",)
    for turn, page_size in enumerate((16, 64, 256, 24, 1)):
        keys = 3 * max(page_size, 64)
        lens = (keys, keys - page_size + 1, 1, page_size)
        paged = shape(3, keys, heads=(4, 2), kv_lens=lens, page_size=page_size, causal=True)
        yield Trial(paged, about=about, turn=turn)
