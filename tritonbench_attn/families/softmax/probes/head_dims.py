"""Head dims that are and are not powers of two, and a V whose dim is not Q's."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape

_DIMS = (16, 32, 40, 48, 72, 80, 96, 128, 160, 192, 256)


def trials(scope: Scope) -> Iterator[Trial]:
    declared = sorted(scope.backend.head_dims or ())
    ends = declared if len(declared) <= 8 else [declared[0], declared[-1]]
    for turn, dim in enumerate(dict.fromkeys((*_DIMS, *ends))):
        yield Trial(shape(40, 72, dim=dim, causal=True), turn=turn)
        features = MANY_FEATURES | {"kv_lens": (72,), "causal": False, "scale": None}
        yield Trial(shape(40, 72, dim=dim, **features), turn=turn + 1)
    yield Trial(shape(40, 72, dim=192, d_head_v=128, causal=True), turn=0)
    yield Trial(shape(40, 72, dim=32, d_head_v=64), turn=1)
