"""Runs a backend on every case that its declarations accept, and judges it."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.helpers import ROOT, expected_to_fail_from, user_environment
from tests.operators.backends.stand_ins.folders import folder_of
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.errors import summarize
from tritonbench_attn.families.softmax import masks
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.reasons import joined
from tritonbench_attn.user_code.loading import function_source
from tritonbench_attn.verify.finding import worst_finding

STAND_INS = Path(__file__).parent / "stand_ins"
HINTS = {"max_seqlen_q", "max_seqlen_k", "deterministic", "return_lse"}  # no case needs these

before_triton_3_9 = expected_to_fail_from(
    "triton", (3, 9), "the Triton kernels of xformers and flash-attn 2 do not work with it"
)


def flash_v2_in_triton():
    """The environment in which flash-attn 2 runs its Triton kernels."""
    return {"PYTHONPATH": str(folder_of("flash_v2")), "FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"}


def case(**fields):
    shape = {"batch": 2, "n_heads": 4, "n_heads_kv": 2, "seq_len": 35, "d_head": 64}
    return Case.of(**(shape | fields))


def cache(queries, kv_lens, capacity=300, **fields):
    return case(batch=len(kv_lens), seq_len=queries, seq_len_kv=capacity, kv_lens=kv_lens, **fields)


def packed(q_lens, kv_lens, **fields):
    return cache(max(q_lens), kv_lens, max(kv_lens), q_lens=q_lens, packed_kv=True, **fields)


def latent(queries, kv_lens, **fields):
    return cache(queries, kv_lens, capacity=128, **LATENT | fields)


LATENT = {"v_from_k": True, "n_heads_kv": 1, "d_head": 576, "d_head_v": 512}
SPARSE = {"n_heads": 64, "top_k": 8}
CASES = {
    "plain": case(n_heads_kv=4),
    "causal": case(causal=True, dtype="fp16"),
    "fp32": case(causal=True, dtype="fp32"),
    "fewer queries": case(causal=True, seq_len=5, seq_len_kv=150, scale=0.3),
    "more queries": case(causal=True, seq_len_kv=9),
    "causal window": case(seq_len=4, seq_len_kv=40, causal=True, window=(3, -1)),
    "two-sided window": case(window=(0, 2)),
    "chunks": case(chunk_size=8, causal=True, seq_len=20, seq_len_kv=35),
    "chunks, more queries": case(chunk_size=4, seq_len_kv=9),
    "softcap": case(softcap=1.5),
    "alibi": case(alibi=True, seq_len=7, seq_len_kv=35),
    "sinks": case(sinks=True, causal=True, seq_len_kv=30),
    "full bias": case(bias="full", causal=True),
    "head bias": case(bias="head"),
    "relative bias": case(bias="relative", seq_len=8, seq_len_kv=32),
    "documents": case(doc_lens=(20, 0, 15), causal=True),
    "user's functions": case(
        mask_mod=function_source("tests.families.softmax.random_cases:stripes"),
        score_mod=function_source("tests.families.softmax.random_cases:bend"),
    ),
    "narrow values": case(d_head=192, d_head_v=128, seq_len=9),
    "dropout": case(dropout=0.5),
    "decode": cache(1, (70, 300, 1), causal=True, scale=0.3),
    "decode, whole tiles": cache(1, (128, 256), capacity=256, n_heads=8),
    "decode window": cache(1, (70, 300), window=(5, 0)),
    "decode softcap": cache(1, (70, 300), softcap=1.5),
    "decode alibi": cache(2, (70, 300), alibi=True),
    "decode sinks": cache(1, (3, 0), sinks=True),
    "decode biases": cache(3, (20, 2), capacity=24, bias="relative", causal=True),
    "several tokens": cache(3, (70, 300, 3), causal=True),
    "empty cache": cache(1, (0, 40)),
    "pages": cache(2, (300, 257, 7), causal=True, page_size=256),
    "small pages": cache(1, (40, 16, 17), capacity=40, page_size=16),
    "mixed": cache(5, (300, 9, 70), q_lens=(1, 5, 2), causal=True, page_size=256),
    "mixed, unmasked": cache(5, (300, 9), q_lens=(1, 5)),
    "packed": packed((35, 7, 7), (35, 7, 7), causal=True, scale=0.3, n_heads_kv=4),
    "packed, unequal": packed((35, 7), (20, 40)),
    "packed, empty": packed((0, 35, 3, 0), (0, 35, 0, 4)),
    "packed, empty late": packed((35, 0, 7), (35, 0, 7), causal=True),
    "packed window": packed((35, 7), (35, 9), window=(3, 1), n_heads_kv=4),
    "packed chunks": packed((35, 7), (35, 9), chunk_size=4, causal=True),
    "packed softcap": packed((35, 7), (35, 7), softcap=1.5),
    "packed alibi": packed((35, 7), (35, 9), alibi=True),
    "packed sinks": packed((35, 7), (35, 7), sinks=True, causal=True),
    "packed dropout": packed((35, 30), (35, 30), dropout=0.5),
    "fp8": case(dtype="fp8", causal=True),
    "fp8 decode": cache(1, (70, 300), dtype="fp8", page_size=64),
    "fp8 packed": packed((35, 7), (35, 7), dtype="fp8"),
    "fp8 cache": cache(1, (70, 9), capacity=70, kv_dtype="fp8", page_size=16),
    "int8 cache": cache(2, (40, 9), capacity=40, kv_dtype="int8", causal=True, dtype="fp16"),
    "v is k": case(v_from_k=True, causal=True, seq_len=9, seq_len_kv=64),
    "v is part of k": case(v_from_k=True, d_head=192, d_head_v=128, seq_len=9, n_heads_kv=4),
    "top-k": cache(2, (70, 3), capacity=70, top_k=8, causal=True, page_size=16),
    "tree": cache(3, (40, 3), capacity=40, tree=(2,)),
    "blocks": case(block_size=64, seq_len=70, seq_len_kv=200, softcap=1.5),
    "causal blocks": case(block_size=64, block_sharing="group", seq_len=150, causal=True),
    "odd blocks": case(block_size=5, block_sharing="all", seq_len=20, seq_len_kv=35, scale=0.3),
    "decode blocks": cache(1, (300, 150), block_size=128, block_sharing="group", causal=True),
}
# Only the libraries of serving kernels get these too, as most need DeepSeek's large sizes.
ALL_CASES = CASES | {
    "fp8 cache, dense": case(kv_dtype="fp8", seq_len=5, seq_len_kv=35, causal=True),
    "fp8 cache, mixed": cache(5, (9, 70), 70, q_lens=(1, 5), kv_dtype="fp8", page_size=16),
    "causal alibi": cache(3, (70, 33), alibi=True, causal=True),
    "decode chunks": cache(3, (70, 33), chunk_size=16, causal=True, page_size=16),
    "v is k, in pages": cache(1, (70, 256), capacity=256, v_from_k=True, page_size=256),
    "top-k, mixed": cache(3, (40, 9), 40, q_lens=(3, 1), top_k=8, window=(20, 1)),
    "tree in a window": cache(7, (40, 9), 40, tree=(2, 2), window=(4, 0), page_size=16),
    "blocks in a window": case(block_size=256, seq_len=530, window=(270, 3), batch=1),
    "blocks, ungrouped": cache(20, (70, 0, 33), 70, block_size=16, n_heads_kv=4, softcap=1.5),
    "blocks after a prefix": case(
        block_size=16, block_sharing="all", seq_len=20, seq_len_kv=52, causal=True
    ),
    "latent": latent(1, (70, 128), page_size=64, scale=0.1),
    "latent, large pages": latent(2, (70, 128), page_size=128, causal=True, dtype="fp16"),
    "latent, no pages": latent(2, (70, 3)),
    "latent, mixed": latent(3, (70, 9), q_lens=(1, 3), causal=True, page_size=16),
    "latent, dense": case(**LATENT, seq_len=3, seq_len_kv=64, causal=True),
    "latent, packed": packed((3, 2), (9, 2), **LATENT, causal=True),
    "latent, fp8 cache": latent(2, (70, 9), kv_dtype="fp8", page_size=64, causal=True),
    "sparse latent": latent(2, (70, 3), **SPARSE, causal=True, page_size=16),
    "sparse latent, mixed": latent(2, (70, 9), **SPARSE, q_lens=(2, 1), window=(30, 0)),
    "sparse latent, tree": latent(3, (70, 9), **SPARSE, tree=(2,), chunk_size=32),
    "sparse latent, dense": case(
        **LATENT | SPARSE | {"d_head": 512}, seq_len=2, seq_len_kv=40, sinks=True, scale=0.1
    ),
}
# A query that sees no key gets NaN, or no output at all: see examples/published/README.md.
KNOWN_FAILURES = {
    "vllm_unified": {"more queries", "empty cache", "decode sinks"},
    "sglang_decode": {"empty cache"},
}


def awkward_tables():
    """A context in which block masks have rows that are empty, full or without their own block."""
    awkward = functools.partial(masks.block_table, is_awkward=True)
    return mock.patch.object(masks, "block_table", awkward)


def built_in_backends():
    load_installed_plugins()
    ours = "tritonbench_attn_operators."
    return [name for name, found in BACKENDS.items() if found.function.__module__.startswith(ours)]


def outcome(backend, case, device="cpu", *, backward=None, **overrides):
    """A verdict, "skipped" or "error"; all but "pass" go on to say why."""
    device = torch.device(device)
    if reasons := unsupported_reasons(backend, case, device):
        return f"skipped: {joined(reasons)}"
    inputs = make_inputs(case, device)
    if may_drop_backward := backward is None:
        backward = bool(inputs.learnable) and not backend.is_fwd_only(device)
    try:
        if case.dropout:
            return _dropout_outcome(backend, inputs)
        learnable = inputs.learnable if backward else ()
        copy = inputs.clone(backend.layout)
        with torch.device("meta"):  # the set-up must make its tensors on q's device
            binding = Binding(backend, copy, learnable, **overrides)
        answer = binding.run(backward=backward)
    except NotImplementedError as error:
        if may_drop_backward and "no backward" in str(error):
            return outcome(backend, case, device, backward=False, **overrides)
        return f"skipped: {error}"
    except Exception as error:
        return f"error: {summarize(error)}"
    worst = worst_finding(Oracle(inputs, backward=backward).judge(answer))
    return "pass" if worst.verdict == "pass" else f"{worst.verdict}: {worst.summary}"


def _dropout_outcome(backend, inputs):
    """With even weights and values of one, the output is the share kept over 1 - p."""
    q, v = inputs.tensors["q"], inputs.tensors["v"]
    inputs = inputs.with_tensors(q=torch.zeros_like(q), v=torch.ones_like(v))
    torch.manual_seed(0)
    out = Binding(backend, inputs.clone(backend.layout)).run(backward=False)["out"].float()
    p, keys = inputs.case.dropout, inputs.case.seq_len_kv
    mean, spread = float(out.mean()), float(out.std()) / (p / (1 - p) / keys) ** 0.5
    is_right = abs(mean - 1) < 0.06 and 0.75 < spread < 1.3
    return "pass" if is_right else f"fail: mean {mean:.2f}, spread {spread:.2f} of the expected"


def outcomes(backend, device="cpu", cases=CASES, **options):
    return {name: outcome(backend, case, device, **options) for name, case in cases.items()}


def outcomes_with(plugin, *names, **environment):
    """On a virtual GPU, in a process of their own, with the stand-ins of `plugin` if given."""
    program = [sys.executable, "-m", "tests.operators.backends.on_virtual_gpu"]
    done = subprocess.run(
        [*program, str(STAND_INS / plugin) if plugin else "", *names],
        cwd=ROOT,
        env=user_environment(**environment),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def passed(found):
    return {name for name, said in found.items() if said == "pass"}


def faults(found, allowed=("pass", "skipped")):
    return {name: said for name, said in found.items() if not said.startswith(allowed)}


def unproven_claims(backend, found):
    """The features that the backend names but that no right answer has used."""
    right = [name for name, said in found.items() if said.startswith(("pass", "imprecise"))]
    used = {keyword for name in right for keyword in backend.keywords_used(ALL_CASES[name])}
    return backend.keywords - HINTS - used
