import os
import sys

import pytest
import torch

from tritonbench_attn_operators.backends.library import Library, architecture

pytestmark = pytest.mark.cuda
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """`library(source)` is one whose `kernels.api` module holds `source`."""

    defaults = {"is_machine_code": False}

    def make(source, **fields):
        (tmp_path / "some_kernels").mkdir()
        (tmp_path / "some_kernels" / "__init__.py").touch()
        if source is not None:
            (tmp_path / "some_kernels" / "api.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return Library(
            "Some", "some_kernels.api", "attend", "pip install some", **defaults | fields
        )

    yield make
    for name in ("some_kernels", "some_kernels.api"):
        sys.modules.pop(name, None)


def test_a_whole_library_is_available(library):
    assert library("attend = 1").unavailable(GPU) is None


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_parent_package_alone_is_not_an_installation(library, device):
    assert library(None).unavailable(device) == "Some is not installed: pip install some"
    assert "some_kernels" not in sys.modules


def test_a_module_from_another_distribution_is_not_an_installation(library):
    assert "not installed" in library("attend = 1", distribution="some-4").unavailable(GPU)


def test_the_cpu_is_refused_without_an_import(library):
    assert library("attend = 1").unavailable(CPU) == "Some needs a CUDA GPU"
    assert "some_kernels" not in sys.modules


def test_a_failed_import_gives_its_cause_in_one_short_line(library):
    reason = library("raise OSError('undefined symbol:\\n' + 'x' * 999)").unavailable(GPU)
    assert reason.startswith("Some does not import (OSError: undefined symbol: xxx")
    assert reason.endswith("pip install some")
    assert len(reason) < 220


def test_an_empty_module_is_not_available(library):
    assert library("").unavailable(GPU) == (
        "this Some has no some_kernels.api.attend: pip install some"
    )


@pytest.mark.parametrize(
    ("least", "most", "reason"),
    [
        (10, 20, "Some needs sm_{least} or later, not sm_{own}"),
        (-20, -1, "Some needs sm_{most} or earlier, not sm_{own}"),
        (0, 0, ""),
    ],
)
def test_the_gpu_must_be_one_that_it_was_written_for(library, least, most, reason):
    own = architecture(GPU)
    least, most = own + least, own + most
    found = library("attend = 1", architectures=range(least, most + 1)).unavailable(GPU)
    assert found == (reason.format(least=least, most=most, own=own) or None)


def test_an_amd_gpu_is_refused_unless_declared(library, monkeypatch):
    found = library("attend = 1")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert found.unavailable(GPU) == "Some needs an NVIDIA GPU"
    found.runs_on_rocm = True
    assert found.unavailable(GPU) is None


def test_what_an_import_sets_for_the_whole_process_is_put_back(library, monkeypatch):
    monkeypatch.setenv("SOME_THREADS", "8")
    source = """
import os, torch
os.environ.update(SOME_THREADS="1", SOME_CACHE="elsewhere")
torch.backends.cuda.enable_cudnn_sdp(False)
attend = 1
"""
    assert library(source, changes_settings=True).unavailable(GPU) is None
    assert (os.environ["SOME_THREADS"], os.environ.get("SOME_CACHE")) == ("8", None)
    assert torch.backends.cuda.cudnn_sdp_enabled()
