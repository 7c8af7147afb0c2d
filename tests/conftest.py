import compileall
import json
import os
import sys
import tempfile
from unittest import mock

import pytest

# Before torch loads: tests run side by side, and their tensors are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests import forking
from tests.clock import simulation
from tests.helpers import IS_SIMULATED, ROOT, VIRTUAL_ARCH
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS

if IS_SIMULATED:
    _folder = tempfile.TemporaryDirectory()
    simulation.install(_folder.name)
elif VIRTUAL_ARCH:
    virtual_gpu.install(TARGETS[VIRTUAL_ARCH])

import torch

from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.hardware.memory import keep_freed_memory

keep_freed_memory()  # as a worker does: a gate in this process would wait a tenth longer for pages

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would spend a second on this.
for _package in ("tritonbench_attn", "operators"):
    compileall.compile_dir(ROOT / _package, quiet=2)

_cache = tempfile.TemporaryDirectory()  # for the gate's last failures, which change its order
os.environ["TRITONBENCH_ATTN_CACHE_DIR"] = _cache.name

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    interpreter.enable()
if VIRTUAL_ARCH or not HAS_CUDA:  # on a real GPU, workers start as they do for users
    if "PYTEST_XDIST_WORKER" not in os.environ:  # those share the servers of their controller
        _sockets = tempfile.TemporaryDirectory()
        os.environ[forking.FOLDER] = _sockets.name
    forking.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the tests' bytecode too, as each process of each target collects them all."""
    with mock.patch.object(sys, "dont_write_bytecode", False):
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """gpu-check splits the tests among processes, on machines that have no pytest-xdist."""
    index, count = map(int, os.environ.get("TEST_SHARD", "1/1").split("/"))
    items[:] = items[index - 1 :: count]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (VIRTUAL_ARCH or not HAS_CUDA):
        pytest.skip("needs a real GPU, for its profiler or its machine code")
    if item.get_closest_marker("clock") and VIRTUAL_ARCH and not IS_SIMULATED:
        pytest.skip("needs a clock: `make test-cuda` runs it on a simulated one")
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs CUDA: `make test-cuda` runs it on a virtual GPU")


@pytest.fixture(autouse=True)
def _forget_backends_that_a_test_registers():
    load_installed_plugins()
    before = dict(BACKENDS)
    yield
    BACKENDS.clear()
    BACKENDS.update(before)


@pytest.fixture
def model(tmp_path):
    """From a config, or its text, to the flag that names it."""

    def flags(config):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        return f"--model {tmp_path}"

    return flags
