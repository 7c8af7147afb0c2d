import pytest

from tests.helpers import FAST, cli
from tritonbench_attn.workloads.operator import OPERATORS


@pytest.mark.slow
@pytest.mark.integration
def test_every_operator_runs_with_checked_backends(tmp_path):
    done = cli(f"--suite smoke --device cpu --skip flex_attention {FAST}", tmp_path, save=True)
    assert done.code == 0, done.stderr
    for op in OPERATORS:
        verdicts = {
            row["backend"]: row["accuracy"]["verdict"]
            for row in done.rows
            if (row["op"], row["status"]) == (op, "ok")
        }
        assert len(verdicts) >= (1 if op in ("fp8_attention", "linear_attention") else 2), op
        assert "fail" not in verdicts.values()
