"""Very negative logits: a padded key's is 0, and exp(0 - lse) overflows once lse is below -88."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.recipes import Ladder
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

_VERY_NEGATIVE = Ladder((-16.0, -64.0, -112.0, -256.0, -1024.0))


def trials(scope: Scope) -> Iterator[Trial]:
    yield Trial(shape(batch=2), _VERY_NEGATIVE, lse=True)
    yield Trial(shape(192, 192, heads=(1, 1)), _VERY_NEGATIVE, turn=0)
    yield Trial(shape(100, 100, causal=True), _VERY_NEGATIVE, turn=1)
    yield Trial(shape(kv_lens=(150, 67)), _VERY_NEGATIVE, about=("kv_lens",), turn=0)
