"""--shard, --repeats, --devices, --dry-run and --slurm."""

import json

import pytest

from tests.helpers import FAST, cli, read_rows

pytestmark = [pytest.mark.slow, pytest.mark.integration]
SWEEP = f"--only aten,sdpa --batch 1 --n-heads 1 --d-head 16 --seq-len 8,16,24 {FAST}"
PID_KERNEL = """
import os, torch
from tritonbench_attn import annotate
def where(q, k, v):
    annotate(pid=os.getpid())
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


def lengths(rows):
    return sorted(row["case"]["seq_len"] for row in rows if row["backend"] == "sdpa")


def test_shards_split_a_sweep_and_read_back_as_one_run(tmp_path):
    files = [tmp_path / "shards" / f"{k}.jsonl" for k in (1, 2)]
    for k, file in enumerate(files, 1):
        assert cli(f"{SWEEP} --shard {k}/2 --save {file}", tmp_path).code == 0
    assert [lengths(read_rows(file)) for file in files] == [[8, 24], [16]]
    assert len({json.loads(file.read_text().splitlines()[0])["sweep"] for file in files}) == 1
    assert len(cli("report shards --format csv", tmp_path).stdout.splitlines()) == 1 + 6


def test_each_repeat_has_a_fresh_worker(tmp_path):
    (tmp_path / "k.py").write_text(PID_KERNEL)
    run = cli(f"{SWEEP} --kernel k.py:where --repeats 2", tmp_path, save=True)
    pairs = {
        (row["repeat"], row["details"]["pid"]) for row in run.rows if row["backend"] == "where"
    }
    assert len(run.rows) == 2 * 3 * 3
    assert len(pairs) == len({pid for _, pid in pairs}) == 2


def test_devices_share_out_the_cases(tmp_path):
    (tmp_path / "k.py").write_text(PID_KERNEL)
    run = cli(f"{SWEEP} --kernel k.py:where --devices cpu,cpu", tmp_path, save=True)
    assert lengths(run.rows) == [8, 16, 24]
    assert len({row["details"]["pid"] for row in run.rows if row["backend"] == "where"}) == 2


def test_a_dry_run_prints_the_plan_and_runs_nothing(tmp_path):
    (tmp_path / "k.py").write_text(
        "from tritonbench_attn import register_backend\n"
        "@register_backend(fwd_only=True)\n"
        "def lazy(q, k, v): raise SystemExit\n"
    )
    run = cli("--dry-run --kernel k.py:lazy --bwd --seq-len 64", tmp_path)
    assert "runs: aten" in run.stdout and "skipped: lazy: fwd_only" in run.stdout
    assert (run.code, [path.name for path in tmp_path.iterdir()]) == (0, ["k.py"])


@pytest.mark.exhaustive
def test_slurm_runs_the_shards_and_gathers_them(tmp_path):
    run = cli(f"{SWEEP} --device cpu --slurm 2 --slurm-option time=10 --save out", tmp_path)
    assert run.code == 0, run.stderr
    files = sorted((tmp_path / "out").glob("*.jsonl"))
    assert [lengths(read_rows(file)) for file in files] == [[8, 24], [16]]
    assert run.stdout.count("flash_attention fwd") == 3


INTERRUPTING_KERNEL = """
import os, pathlib, subprocess, time, torch
def interrupted(q, k, v):
    once = pathlib.Path(__file__).with_name("interrupted")
    if q.shape[2] == 16 and not once.exists():
        once.touch()
        subprocess.run([*{command}, os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(100)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


def interrupted_on_slurm(command, folder):
    (folder / "k.py").write_text(INTERRUPTING_KERNEL.format(command=command.split()))
    flags = "--device cpu --kernel k.py:interrupted --slurm --slurm-option exclusive --save out"
    return cli(f"{SWEEP} {flags}", folder), read_rows(folder / "out" / "shard-1-of-1.jsonl")


@pytest.mark.exhaustive
def test_slurm_resumes_a_requeued_shard(tmp_path):
    """It takes minutes: Slurm holds a requeued job back for two."""
    run, rows = interrupted_on_slurm("scontrol requeue", tmp_path)
    assert run.code == 0, run.stderr
    assert lengths(rows) == [8, 16, 24]
    assert {row["status"] for row in rows} == {"ok"}


@pytest.mark.exhaustive
def test_slurm_reports_a_killed_shard(tmp_path):
    run, rows = interrupted_on_slurm("scancel --signal=KILL --full", tmp_path)
    assert run.code == 3 and "shard 1/1 did not end cleanly" in run.stderr
    assert lengths(rows) == [8]


@pytest.mark.exhaustive
def test_slurm_passes_on_a_refusal(tmp_path):
    run = cli(f"{SWEEP} --device cpu --slurm --slurm-option partition=nowhere", tmp_path)
    assert run.code == 3 and "invalid partition" in run.stderr.lower()
