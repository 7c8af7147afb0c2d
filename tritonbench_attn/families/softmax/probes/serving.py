"""Quantised caches, a latent v, top-k and trees, each in the shapes in which it is served."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.probes.cache import Garbage
from tritonbench_attn.families.softmax.probes.fp8 import uneven
from tritonbench_attn.families.softmax.probes.state import new_values_in_the_same_buffers
from tritonbench_attn.families.softmax.trials.recipes import edges, edges_and_middle
from tritonbench_attn.families.softmax.trials.trial import LOGIT_FEATURES, Scope, Trial, shape

_LAYOUTS: tuple[dict[str, Any], ...] = ({}, {"page_size": 16})


def trials(scope: Scope) -> Iterator[Trial]:
    for turn, layout in enumerate(_LAYOUTS):
        served: dict[str, Any] = {"heads": (4, 2), "causal": True, **layout}
        short, long = (served | {"kv_lens": lens} for lens in ((150, 67, 40), (1100, 300)))

        def trial(feature: str, *arguments: Any, turn: int = turn, **options: Any) -> Trial:
            return Trial(*arguments, about=(feature,), turn=turn, backward=False, **options)

        for dtype in ("fp8", "int8"):
            cache = shape(1, 150, kv_dtype=dtype, **short)
            yield trial("kv_dtype", cache, uneven)
            yield trial("kv_dtype", cache, procedure=Garbage(30.0))
            yield trial("kv_dtype", cache, procedure=new_values_in_the_same_buffers)
            yield trial(
                "kv_dtype",
                shape(4, 1100, kv_dtype=dtype, **long, **LOGIT_FEATURES),
                uneven,
                lse=True,
            )
        yield trial("v_from_k", shape(1, 150, dim=96, d_head_v=64, v_from_k=True, **short))
        yield trial("top_k", shape(1, 1100, top_k=512, **long), edges_and_middle, lse=True)
        yield trial("top_k", shape(13, 150, top_k=37, window=(50, 0), **short), edges)
        yield trial("top_k", shape(40, 150, top_k=1, **short))
        yield trial("tree", shape(7, 1100, tree=(2, 2), **long), edges_and_middle, lse=True)
        yield trial("tree", shape(40, 150, tree=(3, 3, 3), **short | {"causal": False}))
