"""Keeps the table in docs/backends.md true to the declarations."""

import re

import pytest
import torch

from tests.helpers import ROOT
from tests.operators.backends.families import backends_of
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.backend import KEYWORDS

WORDS = {
    "causal": "causal",
    "scale": "scale",
    "window": "window",
    "chunk_size": "chunks",
    "softcap": "softcap",
    "alibi_slopes": "ALiBi",
    "sinks": "sinks",
    "bias": "bias",
    "relative_bias": "relative bias",
    "mask": "any mask",
    "mask_mod": "any mask",
    "key_indices": "top-k",
    "tree_mask": "tree",
    "block_mask": "block mask",
    "block_size": "block mask",
    "score_mod": "score function",
    "dropout_p": "dropout",
    "deterministic": "deterministic",
    "return_lse": "log-sum-exp",
}
VERIFIED = ("real kernel", "real Python layer only", "compiles", "chosen")


def declared_cells(backend):
    on_gpu, on_cpu = (_has_backward(backend, device) for device in ("cuda", "cpu"))
    features, needs = backend.keywords, set(backend.needs) - {"v_from_k", "block_mask"}
    takes = {
        "dense": not needs,
        "packed": "cu_seqlens_k" in features,
        "cache": "kv_lens" in features,
        "paged": "page_table" in features,
        "mixed": {"cu_seqlens_q", "kv_lens"} <= features,
    }
    return [
        f"`{backend.name}`",
        "yes" if on_cpu and on_gpu else "on a GPU" if on_gpu else "`fwd_only`",
        ", ".join([*backend.claimed_dtypes, *(f"{d} cache" for d in backend.claimed_kv_dtypes)]),
        ", ".join(kind for kind, is_taken in takes.items() if is_taken)
        + "; latent only" * ("v_from_k" in backend.needs)
        + ("; block masks only" if "block_mask" in backend.needs else ""),
        ", ".join(dict.fromkeys(word for name, word in WORDS.items() if name in features)),
    ]


def _has_backward(backend, device):
    return not backend.is_fwd_only(torch.device(device))


@pytest.mark.cuda
def test_the_table_says_what_each_backend_declares():
    text = (ROOT / "docs" / "backends.md").read_text()
    table = text[text.index("| backend | backward |") :].partition("\n\n")[0]
    rows = [re.split(r" *\| *", line)[1:-1] for line in table.splitlines()[2:]]
    declared = [declared_cells(BACKENDS[name]) for name in backends_of("softmax")]
    assert [" | ".join(row[:-1]) for row in rows] == [" | ".join(row) for row in declared]
    assert all(row[-1].startswith(VERIFIED) for row in rows)


def test_the_table_has_a_word_for_every_keyword():
    shown_elsewhere = ("kv_lens", "page_table", "cu_seqlens", "max_seqlen", "descale")
    assert {name for name in KEYWORDS if not any(p in name for p in shown_elsewhere)} == set(WORDS)
