"""The backends whose kernels are published in Triton, on those kernels."""

import subprocess
import sys

import pytest

from tests.helpers import cli, user_environment
from tests.operators.backends.matrix import (
    KNOWN_FAILURES,
    faults,
    outcomes_with,
    passed,
    unproven_claims,
)
from tests.operators.backends.stand_ins.folders import folder_of
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins

pytestmark = pytest.mark.exhaustive

LIBRARIES = {"vllm_unified": "vllm", "sglang_decode": "sglang"}
MUST_RUN = {
    "vllm_unified": {"plain", "mixed", "decode chunks", "fp8 cache", "int8 cache", "v is k"},
    "sglang_decode": {"latent", "latent, no pages", "sparse latent", "v is part of k", "tree"},
}
SETTINGS = """
import os, sys, torch
import tritonbench_attn_operators.backends as adapters
before = dict(os.environ)
getattr(adapters, sys.argv[1]).LIBRARY.load()
assert dict(os.environ) == before, os.environ.items() - before.items()
"""


def on_path(backend):
    return {"PYTHONPATH": str(folder_of(LIBRARIES[backend]))}


@pytest.mark.parametrize("backend", LIBRARIES)
def test_it_is_right_but_for_known_faults_and_runs_all_that_it_claims(backend):
    load_installed_plugins()
    found = outcomes_with(None, backend, **on_path(backend))[backend]
    assert set(faults(found)) == KNOWN_FAILURES[backend]
    assert passed(found) >= MUST_RUN[backend]
    assert unproven_claims(BACKENDS[backend], found) == set()


@pytest.mark.parametrize("backend", LIBRARIES)
def test_its_import_leaves_the_environment_as_it_was(backend):
    program = [sys.executable, "-c", SETTINGS, LIBRARIES[backend]]
    env = user_environment(CUDA_VISIBLE_DEVICES="", **on_path(backend))
    done = subprocess.run(program, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", ["--kv-dtype fp8", "--kv-dtype fp8,int8 --n-heads-kv 4"])
def test_two_kernels_pass_on_a_quantised_paged_cache(flags, tmp_path):
    command = (
        "--arch sm_90 --op decoding_attention --page-size 16 --only triton_decode,vllm_unified"
    )
    done = cli(f"{command} {flags}", tmp_path, save=True, env=on_path("vllm_unified"))
    assert done.code == 0, done.stdout + done.stderr
    verdicts = {(row["backend"], row["accuracy"]["verdict"]) for row in done.rows}
    assert verdicts == {("triton_decode", "pass"), ("vllm_unified", "pass")}
    assert all("gathered" in r["details"]["scales"] for r in done.rows if "vllm" in r["backend"])


def test_deepseeks_decode_reaches_sglangs_latent_kernel(tmp_path):
    sizes = "--n-heads 128 --n-heads-kv 1 --d-head 576 --d-head-v 512 --v-from-k"
    command = f"--arch sm_90 --op decoding_attention {sizes} --only sglang_decode"
    row = cli(command, tmp_path, save=True, env=on_path("sglang_decode")).row("sglang_decode")
    assert (row["accuracy"]["verdict"], row["details"]["kernel"]) == ("pass", "latent")
