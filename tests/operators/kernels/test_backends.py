import pytest
import torch

from tests.helpers import FAST, TINY, cli
from tests.operators.kernels.judging import case
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.selection import unsupported_reasons

OURS = ["triton_flash", "triton_flash_tma", "triton_decode"]
CPU = torch.device("cpu")


@pytest.mark.slow
def test_a_run_gives_verdicts_and_configurations_but_no_interpreter_timings(tmp_path):
    done = cli(f"{TINY} {FAST} --causal --bwd --only {','.join(OURS)}", tmp_path, save=True)
    for name, kernel in (("triton_flash", "flash_forward"), ("triton_flash_tma", "forward_tma")):
        row = done.row(name)
        assert (row["accuracy"]["verdict"], row["latency_ms"]) == ("pass", None)
        assert f"{kernel}: 128x128 w8 s3; flash_backward_dq: " in row["details"]["config"]
    forced = done.row("triton_decode")
    assert (forced["status"], forced["forced"]) == ("error", True)
    assert "fwd_only" in forced["reason"]


@pytest.mark.parametrize("name", OURS)
def test_without_triton_they_are_skipped(monkeypatch, name):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    (reason,) = map(str, unsupported_reasons(BACKENDS[name], case(), CPU))
    assert "pip install triton" in reason


@pytest.mark.parametrize("name", OURS)
def test_a_case_that_would_take_the_interpreter_hours_is_skipped(name):
    assert unsupported_reasons(BACKENDS[name], case(seq_len=2048), CPU) == []
    (reason,) = map(str, unsupported_reasons(BACKENDS[name], case(seq_len=65536), CPU))
    assert "too large for Triton's interpreter" in reason
