"""Signals, a full disk, and --resume."""

import json
import resource
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.helpers import COMMAND, FAST, TEST_KERNELS, TINY, cli, read_rows, user_environment
from tritonbench_attn.results.reader import read_file

pytestmark = [pytest.mark.slow, pytest.mark.integration]
SWEEP = (
    f"{TEST_KERNELS} --device cpu --batch 1 --n-heads 2 --d-head 16 --seq-len 32,64 {FAST} "
    "--only good,hangs_on_long --save out.jsonl"
)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_and_hang(folder):
    pid_file = folder / "pids"
    process = subprocess.Popen(
        [*COMMAND, *shlex.split(SWEEP)],
        cwd=folder,
        env=user_environment(PID_FILE=str(pid_file)),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(pid_file.exists)
    return process, list(map(int, pid_file.read_text().split()))


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_keeps_finished_rows_and_leaves_no_process(tmp_path, number, code):
    process, pids = start_and_hang(tmp_path)
    process.send_signal(number)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == code and "Traceback" not in stderr
    wait_for(lambda: all(map(is_gone, pids)))
    rows = read_rows(tmp_path / "out.jsonl")
    assert [(row["case"]["seq_len"], row["status"]) for row in rows] == [(32, "ok")] * 2


def test_resume_runs_only_what_is_missing(tmp_path):
    path = tmp_path / "out.jsonl"
    process, _ = start_and_hang(tmp_path)
    busy = cli(f"{SWEEP} --resume out.jsonl", tmp_path)
    assert busy.code == 2 and "another run" in busy.stderr
    process.kill()
    process.communicate()
    assert not read_file(path).is_finished
    header, *others = path.read_text().splitlines(keepends=True)
    first, second = (line for line in others if json.loads(line)["kind"] == "row")
    path.write_text(header + first + second[:50])

    assert cli(f"{SWEEP} --resume out.jsonl", tmp_path).code == 0
    assert path.read_text().startswith(header + first) and read_file(path).is_finished
    rows = read_rows(path)
    assert len({(row["case_id"], row["backend"]) for row in rows}) == len(rows) == 4
    assert all(row["speedup"] for row in rows)  # the baseline ran again beside the missing row

    altered = json.loads(header)
    altered["environment"]["versions"]["torch"] = "2.0.0"
    path.write_text(before := json.dumps(altered) + "\n" + first)
    refused = cli(f"{SWEEP} --resume out.jsonl", tmp_path)
    assert refused.code == 2 and "torch was 2.0.0" in refused.stderr
    assert path.read_text() == before


def test_resume_refuses_an_edited_kernel(tmp_path):
    module = tmp_path / "mine.py"
    module.write_text("def attention(q, k, v): return q\n")
    command = f"--kernel mine:attention --seq-len 8 {FAST} --save out.jsonl"
    assert cli(command, tmp_path).code == 1
    module.write_text("def attention(q, k, v): return v + 0\n")
    refused = cli(f"{command} --resume out.jsonl", tmp_path)
    assert refused.code == 2 and "the file of attention was" in refused.stderr


def test_a_sigterm_that_reaches_the_worker_first_is_not_the_kernels_crash(tmp_path):
    (tmp_path / "k.py").write_text(
        "import pathlib, signal\n"
        "def attention(q, k, v):\n"
        "    pathlib.Path('called').touch()\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
    )
    flags = f"--kernel k.py:attention --only attention {TINY} --save out.jsonl"
    process = subprocess.Popen([*COMMAND, *flags.split()], cwd=tmp_path, env=user_environment())
    wait_for((tmp_path / "called").exists)
    time.sleep(0.5)  # the harness notices that the worker has died
    process.terminate()
    assert (process.wait(60), read_rows(tmp_path / "out.jsonl")) == (130, [])


def test_a_full_disk_is_one_clear_error_and_the_file_stays_whole(tmp_path):
    assert cli(SWEEP, tmp_path).code == 0
    whole = (tmp_path / "out.jsonl").read_bytes()
    room = whole.rindex(b'{"kind": "row"') - 500  # it ends inside the third of four rows
    (tmp_path / "out.jsonl").unlink()
    done = subprocess.run(
        [*COMMAND, *shlex.split(SWEEP)],
        cwd=tmp_path,
        env=user_environment(PYTHONDONTWRITEBYTECODE="1"),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert "cannot write to out.jsonl" in done.stderr
    assert 0 < len(read_rows(tmp_path / "out.jsonl")) < 4
