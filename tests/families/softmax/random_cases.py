"""Seeded small cases that mix every feature, and two flex functions to go in them."""

import dataclasses
import random

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.user_code.loading import function_source

_TREES = {4: (1, 2), 5: (2, 1), 7: (2, 2), 9: (2, 3)}


def stripes(b, h, row, key):
    return (row + key + h + b) % 3 != 0


def bend(score, b, h, row, key):
    return score * (1 + h) / 2 + score.sin() * ((row - key + b) % 4)


def random_case(seed, longest=7):
    rng = random.Random(seed)
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 2)
    queries, keys = rng.randint(1, longest), rng.randint(1, longest)

    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.4 else None

    def lengths(most):
        return rng.sample([most, *(rng.randint(0, most) for _ in range(batch - 1))], batch)

    fields = {
        "causal": rng.random() < 0.5,
        "window": sometimes((0, 0), (2, -1), (-1, 1), (1, 2), (100, 0)),
        "softcap": sometimes(0.7, 20.0),
        "scale": sometimes(0.9, -0.4),
        "alibi": rng.random() < 0.3,
        "sinks": rng.random() < 0.3,
    }
    kind = rng.choice(["dense", "cache", "paged", "packed", "mixed", "prefix", "documents"])
    if kind in ("cache", "paged", "packed", "mixed"):
        fields["kv_lens"] = lengths(keys)
    if kind in ("packed", "mixed"):
        fields |= {"q_lens": lengths(queries), "packed_kv": kind == "packed"}
    if kind == "paged" or (kind == "mixed" and rng.random() < 0.5):
        fields["page_size"] = rng.randint(1, 4)
    if kind == "prefix":
        fields |= {"causal": False, "prefix_len": rng.randint(0, keys + 1)}
    if kind == "documents":
        keys, cut = queries, rng.randint(0, queries)
        fields["doc_lens"] = (cut, 0, queries - cut)
    if kind not in ("paged", "packed", "mixed"):
        fields |= {
            "bias": sometimes("full", "head", "relative"),
            "mask_mod": sometimes(function_source("tests.families.softmax.random_cases:stripes")),
            "score_mod": sometimes(function_source("tests.families.softmax.random_cases:bend")),
        }
    heads = kv_heads * rng.randint(1, 2)
    value_dim, fields["chunk_size"] = rng.choice([4, 3]), sometimes(1, 3, 100)
    return Case(batch, heads, kv_heads, queries, keys, 4, value_dim, **fields)


def serving_case(seed, longest=7):
    """A random case with some of a quantised cache, a latent v, top-k, a tree and blocks."""
    rng, case = random.Random(-seed), random_case(seed, longest)
    fields = {
        "kv_dtype": rng.choice([None, None, "fp8", "int8"]),
        "v_from_k": rng.random() < 0.4,
        "top_k": rng.choice([None, None, None, 1, 2, 4, 9]),
    }
    if not case.q_lens and 1 < case.seq_len <= min(keys for _, keys in case.lengths):
        fields["tree"] = _TREES.get(case.seq_len, (case.seq_len - 1,))
    if not (case.q_lens or case.page_size) and rng.random() < 0.6:
        fields |= {"block_size": rng.randint(1, 3), "block_sharing": rng.choice([None, "group"])}
    return dataclasses.replace(case, **fields)
