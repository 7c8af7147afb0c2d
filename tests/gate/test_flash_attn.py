"""A fault that nobody planted: flash-attn 2's Triton backend takes a window and a softcap, and
ignores both. Its real kernels run on the virtual GPU.
"""

import pytest

from tests.helpers import cli
from tests.operators.backends.matrix import flash_v2_in_triton


@pytest.mark.slow
def test_the_gate_finds_that_window_and_softcap_are_ignored(tmp_path):
    flags = (
        "--kernel flash_attn:flash_attn_func --arch sm_90 --probe features --dtype fp16 --mode fwd"
    )
    done = cli(f"check {flags}", tmp_path, save=True, env=flash_v2_in_triton())
    assert done.code == 1, done.stderr
    assert "only AMD GPUs take waves_per_eu" in done.stdout
    # ALiBi is an error row: this backend refuses the [H] slopes that its interface documents.
    for row in (row for row in done.rows if row["status"] == "ok"):
        is_ignored = row["case"]["window"] or row["case"]["softcap"]
        assert (row["accuracy"]["verdict"] == "fail") == bool(is_ignored), row["case_id"]
    assert (
        sum(row["status"] == "ok" and row["accuracy"]["verdict"] == "fail" for row in done.rows)
        == 2
    )
