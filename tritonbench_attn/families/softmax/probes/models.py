"""The heads and dims of real models, as they are served. The seed draws the lengths and pages.

These cost too much for the generator to choose them, and kernels have special paths for them.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tritonbench_attn.families.softmax.axes.features import LATENT_DIMS
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.recipes import edges_and_middle
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


class Heads(NamedTuple):
    group: int
    dim: int
    dim_v: int | None = None


_MODELS = (
    Heads(4, 128),  # Llama 3 8B
    Heads(8, 128),  # Llama 3 70B
    Heads(16, 128),  # Llama 3 405B
    Heads(5, 128),  # Qwen2.5 14B
    Heads(6, 128),  # Mixtral 8x22B
    Heads(7, 128),  # Qwen2.5 7B
    Heads(12, 128),  # GLM-4.5
    Heads(8, 64),  # gpt-oss
    Heads(1, 96),  # Phi-3 mini
    Heads(2, 256),  # Gemma 3
    Heads(8, 256),  # Qwen3-Next
    Heads(16, 192, 128),  # MiMo-V2-Flash
    Heads(8, 512),  # the global layers of Gemma 4
    Heads(71, 64),  # Falcon 7B
    *(Heads(group, *LATENT_DIMS) for group in (16, 32, 64, 128)),  # DeepSeek, on 8 GPUs to 1
)
_LARGEST_GROUP = Heads(128, 64)  # for a kernel that does not take DeepSeek's dims
_QUERIES = ((1, 1), (2, 4), (5, 8))  # a decode, and speculative ones
_PAGE_SIZES = (None, None, 1, 16, 16, 32, 64, 128, 256)
_LARGE_GROUP = 32  # from here on, trials are fewer


def trials(scope: Scope) -> Iterator[Trial]:
    backend, rng = scope.backend, random.Random(scope.generator.seed)
    models = [heads for heads in _MODELS if _takes(backend, heads)]
    if not any(heads.dim == LATENT_DIMS[0] for heads in models):
        models.append(_LARGEST_GROUP)
    for heads in models:
        for queries, number_format in _kinds(heads, backend, rng):
            case = _decode(heads, rng.randint(*queries), scope, rng, **number_format)
            lse = rng.random() < 0.7
            yield Trial(case, edges_and_middle, dtypes=(case.dtype,), backward=False, lse=lse)
    prefill: dict[str, Any] = {"dim": 128, "causal": True}
    whole, chunked = rng.randint(513, 700), rng.randint(2049, 2300)
    yield Trial(
        shape(whole, whole, heads=(4, 2), **prefill), edges_and_middle, backward=False, turn=0
    )
    last_chunk = shape(256, chunked, heads=(4, 1), kv_lens=(chunked,), page_size=16, **prefill)
    yield Trial(last_chunk, edges_and_middle, backward=False, turn=1)
    if scope.is_full:
        yield from _long_contexts([heads for heads in models if heads.group < _LARGE_GROUP], rng)


def _long_contexts(models: list[Heads], rng: random.Random) -> Iterator[Trial]:
    """Libraries have other kernels for these, with a cache and without one."""
    for heads in models:
        keys = rng.randint(8193, 9000)
        for kv_lens in (None, (keys - 5, 8192)):
            case = shape(1, keys, batch=2, heads=(heads.group, 1), **_dims(heads))
            yield Trial(replace(case, kv_lens=kv_lens), edges_and_middle, backward=False, lse=True)


def _dims(heads: Heads) -> dict[str, Any]:
    is_latent = heads.dim == LATENT_DIMS[0]
    return {"dim": heads.dim, "d_head_v": heads.dim_v or heads.dim, "v_from_k": is_latent}


def _takes(backend: Backend, heads: Heads) -> bool:
    """Whether its declared dims allow a model. One that was moved to others would be no model."""
    dims = {heads.dim, heads.dim_v or heads.dim}
    if len(dims) > 1 and backend.unequal_head_dims is False:
        return False
    return backend.head_dims is None or dims <= set(backend.head_dims)


def _kinds(
    heads: Heads, backend: Backend, rng: random.Random
) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    """Crosses the numbers of queries with each 8-bit format. The wider dtypes take turns."""
    all_queries = list(_QUERIES)
    if heads.group >= _LARGE_GROUP:
        is_latent = heads.dim == LATENT_DIMS[0]
        all_queries = all_queries[:2] if is_latent else [rng.choice(all_queries)]
    wide = [dtype for dtype in backend.claimed_dtypes if dtype != "fp8"]
    halves = [dtype for dtype in wide if dtype != "fp32"]
    rng.shuffle(wide)
    for turn, queries in enumerate(all_queries):
        if wide:
            yield queries, {"dtype": wide[turn % len(wide)]}
        if "fp8" in backend.claimed_dtypes:
            yield queries, {"dtype": "fp8"}
        for kv_dtype in backend.claimed_kv_dtypes if halves else ():
            yield queries, {"dtype": rng.choice(halves), "kv_dtype": kv_dtype}


def _decode(heads: Heads, queries: int, scope: Scope, rng: random.Random, **fields: Any) -> Case:
    """Makes a batch in which one sequence is long enough to be split."""
    is_costly = heads.group > 8 or heads.dim > 128
    longest = rng.randint(257, 300) if is_costly else rng.randint(513, 570)
    kv_lens = [longest, rng.randint(queries, 63)]
    rng.shuffle(kv_lens)
    kv_heads = 2 if heads.group <= 4 else 1
    return shape(
        queries,
        longest + rng.randint(0, 9),
        heads=(heads.group * kv_heads, kv_heads),
        causal=True,
        kv_lens=tuple(kv_lens),
        page_size=rng.choice(_PAGE_SIZES) if scope.claims("page_table") else None,
        **_dims(heads),
        **fields,
    )
