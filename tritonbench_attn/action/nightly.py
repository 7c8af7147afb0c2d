"""The tasks `measure` and `track`: time a sweep, and hold it to a baseline that a branch keeps."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonbench_attn.action.job import Job, given, parsed, portable_runs, set_output
from tritonbench_attn.cli import compare, run
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.git_command import git
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.runs import BASELINE_FILE

_RESULTS = "results.jsonl"
_RUNS_KEPT = 60
_AUTHOR = (
    *("-c", "user.name=github-actions"),
    *("-c", "user.email=github-actions@users.noreply.github.com"),
)


def measure(job: Job) -> Overview:
    baseline = portable_runs([Path(given("baseline"))]) if given("baseline") else []
    args, results = parsed(run), job.folder / _RESULTS
    set_output("results", results)
    job.outcomes.append(run.execute(args, dataclasses.replace(run.config_from(args), save=results)))
    return dataclasses.replace(_overview(job.saved_runs(), baseline), told=job.outcomes)


def track(job: Job) -> Overview:
    """Adds the results that `measure` left in the job's folder to the history."""
    tonight, branch = job.folder / _RESULTS, given("branch")
    is_clean = not Overview(portable_runs([tonight])).outcome.complaints
    with _checked_out(branch) as history:
        runs, baseline = history / "runs", history / BASELINE_FILE
        runs.mkdir(exist_ok=True)
        attempt = f"{os.environ['GITHUB_RUN_ID']}-{os.environ['GITHUB_RUN_ATTEMPT']}"
        shutil.copy(tonight, runs / f"{time.strftime('%F', time.gmtime())}-{attempt}.jsonl")
        for old in sorted(runs.glob("*.jsonl"))[:-_RUNS_KEPT]:
            old.unlink()
        # The baseline stays until someone accepts another, so that small slowdowns add up.
        if given("accept") == "true" or (is_clean and not baseline.exists()):
            shutil.copy(tonight, baseline)
        accepted = portable_runs([baseline]) if baseline.exists() else []
        overview = _overview(portable_runs([runs]), accepted)
        message = f"Add the results of {os.environ['GITHUB_SHA']}: {overview.outcome.word}"
        git(history, "add", "--all", "--force")
        git(history, *_AUTHOR, "commit", "--message", message)
        git(history, "push", "origin", f"HEAD:refs/heads/{branch}")
    return overview


def _overview(runs: Sequence[Run], baseline: Sequence[Run]) -> Overview:
    parser = Parser("compare")
    compare.add_rule_arguments(parser)
    rule = parser.parse(given("compare-flags").split())
    return Overview(runs, baseline, rule.threshold, rule.relative_to, is_of_the_last_run=True)


@contextlib.contextmanager
def _checked_out(branch: str) -> Iterator[Path]:
    """Yields a work tree of the branch, which is empty if there is no such branch yet."""
    repository, ref = Path.cwd(), f"refs/heads/{branch}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "history")
        if git(repository, "ls-remote", "origin", ref):
            git(repository, "fetch", "--no-tags", "--depth=1", "origin", ref)
            git(repository, "worktree", "add", "--detach", str(folder), "FETCH_HEAD")
        else:
            git(repository, "worktree", "add", "--detach", "--no-checkout", str(folder))
            git(folder, "switch", "--orphan", Path(scratch).name)
        try:
            yield folder
        finally:
            git(repository, "worktree", "remove", "--force", str(folder))
