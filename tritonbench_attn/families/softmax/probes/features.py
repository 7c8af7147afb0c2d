"""Plain attention, then each feature with no other."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.case import FEATURES
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

ALONE: list[tuple[str, Any]] = [
    ("causal", True),
    ("scale", 0.3),
    ("window", (20, 7)),
    ("softcap", 2.0),
    ("alibi", True),
    ("sinks", True),
    ("kv_lens", (150, 67)),
    ("bias", "full"),
]


def trials(scope: Scope) -> Iterator[Trial]:
    yield Trial(shape(128, 128, heads=(2, 2)))
    yield Trial(shape(batch=2))
    for feature, value in ALONE:
        yield Trial(shape(**{"batch": 2, feature: value}), about=(feature,))
    yield Trial(shape(batch=2, scale=1.0), about=("scale",), turn=0)
    # Every other feature gets the example value that it declares.
    for name, declared in FEATURES.items():
        if declared.example and name not in dict(ALONE):
            yield Trial(shape(**{"batch": 2, name: declared.example}), about=(name,))
