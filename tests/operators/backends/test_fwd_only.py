"""The selection rule, end to end, on xformers' real split-K kernel."""

import pytest

from tests.helpers import cli
from tests.operators.backends.matrix import before_triton_3_9

pytestmark = [pytest.mark.slow, before_triton_3_9]


def run(flags, tmp_path):
    return cli(f"--arch sm_90 --op decoding_attention {flags}", tmp_path, save=True)


def test_named_its_backward_is_attempted_and_the_other_rows_are_kept(tmp_path):
    done = run("--only aten,xformers_splitk --bwd", tmp_path)
    assert done.code == 3, done.stderr
    row = done.row("xformers_splitk")
    assert (row["status"], row["forced"], row["latency_ms"]) == ("error", True, None)
    assert "fwd_only" in row["reason"]
    assert "output does not require grad" in row["reason"]
    assert done.row("aten")["accuracy"]["verdict"] in ("pass", "imprecise")


def test_unnamed_it_runs_forward_and_is_skipped_backward(tmp_path):
    others = "flex_attention,triton_flash,triton_flash_tma,triton_decode,sdpa,sdpa_math,sdpa_flash"
    done = run(f"--mode fwd,bwd,fwd_bwd --skip {others}", tmp_path)
    assert done.code == 0, done.stderr
    forward = done.row("xformers_splitk", mode="fwd")
    assert (forward["status"], forward["accuracy"]["verdict"]) == ("ok", "pass")
    assert forward["interpreted"]
    for mode in ("bwd", "fwd_bwd"):
        row = done.row("xformers_splitk", mode=mode)
        assert (row["status"], row["forced"]) == ("skipped", False)
        assert "fwd_only" in row["reason"]
        assert done.row("aten", mode=mode)["status"] == "ok"
