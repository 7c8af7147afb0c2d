"""The real submitit, over scripts that stand in for Slurm. test_scale.py runs the real Slurm."""

import os
import pickle
import subprocess
from types import SimpleNamespace

import pytest

from tritonbench_attn.bench import slurm
from tritonbench_attn.errors import RunError, UsageError


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """It accepts a job and never runs it, and it has no sacct."""
    folder, tools, pauses = tmp_path / "out", tmp_path / "bin", []
    tools.mkdir()
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")

    def pause(seconds):
        pauses.append(seconds)
        assert len(pauses) < 100, "it waits for ever"

    monkeypatch.setattr("time.sleep", pause)
    monkeypatch.setattr(slurm, "_FILE_DELAY_S", 0)

    def submit(*options, squeue="true"):
        scripts = {"sbatch": "echo Submitted batch job 7", "srun": "true", "sacct": "false"}
        for name, body in (scripts | {"squeue": squeue}).items():
            (tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (tools / name).chmod(0o755)
        return slurm.run_shards([], 1, folder, options, gpus=0)

    return SimpleNamespace(
        submit=submit,
        folder=folder,
        pauses=pauses,
        script=lambda: (folder / "logs" / "7_submission.sh").read_text().splitlines(),
        job=lambda: pickle.loads((folder / "logs" / "7_submitted.pkl").read_bytes()),
    )


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        ("60", 60),
        ("10:30", 11),
        ("2:00:00", 120),
        ("1-2", 1560),
        ("1-2:03", 1563),
        ("1-0:00:01", 1441),
        ("0", 10**9),
        ("UNLIMITED", 10**9),
    ],
)
def test_sbatch_gets_the_time_as_written_and_submitit_gets_minutes(cluster, limit, minutes):
    cluster.submit(f"time={limit}")
    assert f"#SBATCH --time={limit}" in cluster.script()
    assert cluster.job()._timeout_min == minutes


def test_flags_and_values_reach_sbatch(cluster):
    cluster.submit("exclusive", "--no-requeue", "nice=5")
    wanted = ("exclusive", "no-requeue", "nice=5", "time=240")
    assert {f"#SBATCH --{option}" for option in wanted} <= set(cluster.script())


@pytest.mark.parametrize("option", ["account", "exclusive=", "=1", "qos=a\nb", "time=1h", "time"])
def test_a_bad_option_is_refused_before_anything_is_made(cluster, option):
    with pytest.raises(UsageError, match="--slurm-option"):
        cluster.submit(option)
    assert not cluster.folder.exists()


def test_a_job_that_starts_again_resumes_its_file(cluster, monkeypatch):
    cluster.submit()
    file, calls = slurm.shard_file(cluster.folder, 1, 1), []
    monkeypatch.setattr(subprocess, "call", lambda command: calls.append(command[-2:]))
    cluster.job().result()
    file.touch()
    cluster.job().result()
    assert calls == [["--save", str(file)], ["--resume", str(file)]]


@pytest.mark.parametrize("squeue", ["true", "echo error: Invalid job id specified >&2; exit 1"])
def test_a_job_that_left_the_queue_with_no_result_is_reported(cluster, squeue):
    file = slurm.shard_file(cluster.folder, 1, 1)
    (problem,) = cluster.submit(squeue=f"touch {file}; {squeue}")
    assert problem.startswith("shard 1/1 did not end cleanly")
    assert not file.exists()


def test_it_waits_for_a_queued_job_through_an_outage(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "running")
    polls = tmp_path / "polls"
    answers = '1|3) [ -n "$SQUEUE_STATES" ] || echo 7;; 2) exit 1;;'
    cluster.submit(squeue=f"echo >>{polls}; case $(wc -l <{polls}) in {answers} esac")
    assert polls.read_text() == "\n" * 4


def test_it_gives_up_on_a_controller_that_stays_down(cluster):
    with pytest.raises(RunError, match="job 7 may still be running, but squeue failed: no answer"):
        cluster.submit(squeue="echo no answer >&2; exit 1")
