"""Several workers, and what the gate says before it has finished."""

import signal
import subprocess
import time

import pytest

from tests.gate import edited
from tests.helpers import COMMAND, read_rows, user_environment

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def test_the_rows_are_the_same_for_any_number_of_workers(tmp_path):
    edited.write(tmp_path, "tail", "raise")
    one, three = (edited.check(tmp_path, f"--level quick --jobs {jobs}") for jobs in (1, 3))
    for row in one.rows + three.rows:  # how far shrinking gets depends on the clock
        for name in ("smallest", "explanation"):
            (row["accuracy"] or {}).pop(name, None)
    assert one.code == three.code == 1
    assert len(one.rows) > 50 and one.rows == three.rows


def test_trials_really_run_side_by_side(tmp_path):
    noting = "    open(f'{os.getpid()}.pid', 'w').close(); time.sleep(0.1)\n    dim, keys ="
    (tmp_path / "k.py").write_text(edited.source().replace("    dim, keys =", noting))
    assert edited.check(tmp_path, "--probe lengths --jobs 2").code == 0
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_a_crash_or_a_hang_costs_one_trial(tmp_path):
    flags = "--probe head_dims --dtype bf16 --timeout 3 --jobs 2"
    edited.write(tmp_path)
    whole = edited.check(tmp_path, flags)
    edited.write(tmp_path, "crash", "hang")
    done = edited.check(tmp_path, flags)
    lost = {40: "crash", 96: "crash", 72: "timeout"}
    expected = [lost.get(row["case"]["d_head"], row["status"]) for row in whole.rows]
    assert {"crash", "timeout"} <= set(expected)
    assert done.code == 1 and [row["status"] for row in done.rows] == expected


def test_what_failed_last_time_runs_first(tmp_path):
    edited.write(tmp_path, "wide")
    flags = "--probe lengths,head_dims --fail-fast"
    first, second = edited.check(tmp_path, flags), edited.check(tmp_path, flags)
    assert len(first.rows) > 20
    assert [row["case_id"] for row in second.rows] == [first.rows[-1]["case_id"]]


@pytest.mark.parametrize(("faults", "code"), [(["slow"], 3), (["slow", "tail"], 1)])
def test_ctrl_c_reports_what_was_found(tmp_path, faults, code):
    edited.write(tmp_path, *faults)
    rows, log = tmp_path / "rows.jsonl", tmp_path / "log"
    arguments = ["check", "--kernel", "k.py:attention", "--device", "cpu", "--save", rows]
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*COMMAND, *arguments, "--jobs", "2"],
            cwd=tmp_path,
            env=user_environment(),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
    # Both come long before the end: a failure as it is found, and the time left.
    awaited = "fails probe combinations" if code == 1 else " left"
    while awaited not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    report = process.communicate(timeout=60)[0]
    assert process.returncode == code
    assert f"attention: {'FAIL' if code == 1 else 'INCOMPLETE'}" in report
    assert ("rerun:" in report) == (code == 1)
    assert 0 < len(read_rows(rows)) < 100 and '"kind": "end"' not in rows.read_text()
