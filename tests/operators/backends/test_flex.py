import dataclasses
import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as library

from tests.families.softmax.random_cases import stripes
from tests.helpers import ROOT
from tests.operators.backends.matrix import (
    CASES,
    awkward_tables,
    cache,
    case,
    faults,
    outcome,
    unproven_claims,
)
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.backends.selection import unavailable_reason
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn_operators.backends import flex, flex_mods, flex_options

CPU = torch.device("cpu")
FLEX = BACKENDS["flex_attention"]
TRAINED = (
    "more queries",
    "sinks",
    "chunks",
    "head bias",
    "user's functions",
    "decode biases",
    "decode softcap",
    "mixed",
    "packed alibi",
    "packed window",
    "fewer queries",
    "top-k",
    "tree",
    "causal blocks",
)


@pytest.fixture
def traced(monkeypatch):
    """Traces as for a GPU, backward included, but runs torch's unfused reference of the kernel."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    monkeypatch.setattr(library, "_validate_device", lambda q, k, v: None)
    flex._compiled.cache_clear()
    yield counter
    flex._compiled.cache_clear()


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(
    "rich",
    [
        dataclasses.replace(CASES["user's functions"], causal=True, bias="full", softcap=2.0),
        cache(5, (300, 9, 0), q_lens=(1, 5, 2), window=(200, 0), alibi=True, page_size=16),
        cache(7, (300, 9), tree=(2, 2), top_k=40, v_from_k=True, d_head=64, d_head_v=32),
        cache(5, (300, 9, 0), q_lens=(1, 5, 2), top_k=40, causal=True, page_size=16),
    ],
    ids=["dense", "paged", "served", "packed top-k"],
)
def test_the_compiled_cpu_kernel(rich):
    assert outcome(FLEX, rich) == "pass"


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(
    "sparse",
    [
        case(block_size=64, seq_len=150, seq_len_kv=270, causal=True),
        cache(1, (1100, 530), capacity=1100, block_size=32, n_heads=8),
    ],
    ids=["prefill", "decode"],
)
def test_the_compiled_cpu_kernel_follows_an_awkward_block_mask(sparse):
    with awkward_tables():
        assert outcome(FLEX, sparse) == "pass"


@pytest.mark.parametrize(("size", "block"), [(16, 16), (64, 64), (128, 128), (192, 64), (256, 128)])
def test_dropped_blocks_are_skipped_and_kept_ones_need_no_mask(monkeypatch, size, block):
    monkeypatch.setattr(flex, "_compiled", lambda mode: lambda *arguments: arguments[-1])
    with awkward_tables():
        inputs = make_inputs(case(block_size=size, seq_len=2 * size, seq_len_kv=3 * size), CPU)
    lists = Binding(FLEX, inputs).forward()["block_mask"]
    table, parts = inputs.tensors["block_mask"], size // block
    expected = table.repeat_interleave(parts, 2).repeat_interleave(parts, 3)
    assert (block, block) == lists.BLOCK_SIZE
    assert torch.equal(lists.to_dense().bool(), expected)
    assert not lists.kv_num_blocks.any()


@pytest.mark.slow
@pytest.mark.integration
def test_every_claim_in_training_and_past_dynamos_recompile_limit(traced):
    trains = dataclasses.replace(FLEX, fwd_only=False, why_not=None)
    found = {name: outcome(trains, CASES[name], backward=True) for name in TRAINED}
    assert faults(found, allowed=("pass", "imprecise")) == {}
    assert unproven_claims(FLEX, found) == set()
    assert traced.frame_count == len(TRAINED) > 8


@pytest.mark.slow
def test_prepared_calls_stay_compiled_and_share_what_they_can(traced):
    first, second = (make_inputs(cache(1, lens), CPU) for lens in ((3, 200), (290, 1)))
    kept = Binding(FLEX, first)
    expected = kept.forward()
    Binding(FLEX, second).forward()
    Binding(FLEX, make_inputs(case(), CPU)).forward()
    assert torch.equal(kept.forward(), expected)
    assert traced.frame_count == 2


def test_it_refuses_to_run_eagerly():
    with torch.compiler.set_stance("force_eager"):
        assert outcome(FLEX, case()).startswith("skipped: torch.compile is switched off")


def test_it_is_fwd_only_on_the_cpu_alone():
    assert FLEX.is_fwd_only(CPU)
    assert not FLEX.is_fwd_only(torch.device("cuda"))
    assert "does not support backward on CPU" in outcome(FLEX, case(), backward=True)


def test_no_compiler_is_a_skip_that_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler: install no-such-compiler" in unavailable_reason(FLEX, CPU).text


def test_max_autotune_reaches_torch_compile_and_the_row(monkeypatch):
    modes = []
    monkeypatch.setenv("TRITONBENCH_ATTN_MAX_AUTOTUNE", "1")
    monkeypatch.setattr(torch, "compile", lambda function, mode, **_: modes.append(mode))
    monkeypatch.setattr(flex, "_compiled", flex._compiled.__wrapped__)
    with collect_details() as details:
        Binding(FLEX, make_inputs(case(), CPU))
    assert modes == [details["compile_mode"]] == ["max-autotune-no-cudagraphs"]


@pytest.mark.parametrize(("kv_lens", "is_copied"), [((128, 300), False), ((127, 300), True)])
def test_a_cache_is_copied_only_if_garbage_would_be_read(kv_lens, is_copied):
    with collect_details() as details:
        Binding(FLEX, make_inputs(cache(1, kv_lens), CPU))
    assert ("kv" in details) == is_copied


@pytest.mark.parametrize(
    ("mask_mod", "shared"),
    [
        (lambda b, h, row, key: key <= row, (1, 1)),
        (lambda b, h, row, key: stripes(b, h, row, key) & (key <= row + 130 * h), (1, 3)),
    ],
)
def test_a_block_mask_built_in_parts_equals_torchs(monkeypatch, mask_mod, shared):
    monkeypatch.setattr(flex_mods, "PAIRS_AT_ONCE", 1)
    ours = flex_mods.block_mask(mask_mod, 2, 3, 300, 400, CPU)
    theirs = library.create_block_mask(mask_mod, *shared, 300, 400, device=CPU)
    assert ours.shape == theirs.shape
    for table in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "q_indices"):
        assert torch.equal(getattr(ours, table), getattr(theirs, table))


SHORT = {"n_heads": 8, "n_heads_kv": 1, "seq_len": 35, "seq_len_kv": 256}
BLOCKS_OF_64 = {f"bwd_BLOCK_{side}": 64 for side in ("M1", "N1", "M2", "N2")} | {"bwd_num_warps": 4}
FORWARD_OF_64 = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4}
SHARED_64 = SHORT | {"block_size": 64, "block_sharing": "all"}
RELATIVE, FULL = {"bias": "relative"}, {"bias": "full"}


@pytest.mark.parametrize(
    ("arch", "fields", "options"),
    [
        (90, SHORT | {"causal": True}, {"FORCE_USE_FLEX_ATTENTION": True}),
        (90, SHORT | {"causal": True, "seq_len": 16}, None),
        (90, RELATIVE | {"d_head": 128}, {"bwd_num_stages": 2}),
        (90, RELATIVE | {"d_head": 64}, {"fwd_num_stages": 2}),
        (90, RELATIVE | {"d_head": 64, "seq_len": 1}, None),
        (90, FULL | {"d_head": 128}, None),
        (89, FULL | {"d_head": 128}, {"fwd_num_stages": 2}),
        (89, {"bias": "head", "d_head": 128}, None),
        (90, {"block_size": 128}, None),
        (90, {"block_size": 64}, BLOCKS_OF_64 | FORWARD_OF_64),
        (90, SHARED_64 | {"seq_len": 8}, BLOCKS_OF_64),
        (
            90,
            SHARED_64 | {"seq_len": 9},
            BLOCKS_OF_64 | FORWARD_OF_64 | {"FORCE_USE_FLEX_ATTENTION": True},
        ),
        (None, SHORT | {"causal": True}, None),
    ],
)
def test_kernel_options_reach_torch_and_the_row(monkeypatch, arch, fields, options):
    monkeypatch.setattr(flex_options, "architecture", lambda device: arch)
    monkeypatch.setattr(flex, "_compiled", lambda mode: lambda *arguments: arguments[-1])
    with collect_details() as details:
        passed = Binding(FLEX, make_inputs(case(**{"seq_len": 128} | fields), CPU)).forward()
    assert passed.get("kernel_options") == options
    assert ("kernel_options" in details) == bool(options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "cases"),
    [
        (80, [RELATIVE | {"d_head": 256}, {"d_head": 160}]),
        (86, [RELATIVE | {"d_head": 128}]),
        (89, [FULL | {"d_head": 128}, RELATIVE | {"d_head": 256}]),
        (90, [SHORT, SHORT | {"seq_len": 127, "d_head": 128, "causal": False}]),
        (90, [RELATIVE | {"d_head": dim} for dim in (64, 96, 128, 192, 256)]),
        (90, [FULL | {"d_head": dim} for dim in (128, 192)]),
        (100, [RELATIVE | {"d_head": dim} for dim in (64, 128)]),
        (120, [FULL | {"d_head": 96}, {"d_head": 256}]),
        pytest.param(90, [{"block_size": n, "d_head": 128} for n in (16, 64, 128)], id="90-blocks"),
        pytest.param(89, [{"block_size": 64, "d_head": n} for n in (128, 256)], id="89-blocks"),
    ],
)
def test_both_kernels_fit_the_gpu(arch, cases):
    wanted = json.dumps([[arch, {"seq_len": 256, "causal": True} | fields] for fields in cases])
    program = [sys.executable, "-m", "tests.operators.backends.compile_flex", wanted]
    environ = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(program, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found == ["flex_attention flex_attention_backward"] * len(cases)
