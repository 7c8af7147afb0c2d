"""The task `gate`: is each kernel right, and no slower than at the base?"""

import dataclasses
import json
import os
from pathlib import Path

from tritonbench_attn.action.job import Job, given, parsed
from tritonbench_attn.cli import check, run
from tritonbench_attn.config import PROGRAM, CheckConfig
from tritonbench_attn.errors import NoOldSelfError, UsageError
from tritonbench_attn.git_command import git
from tritonbench_attn.progress import log
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.results.outcome import Outcome


def gate(job: Job) -> Overview:
    # A shared runner's cores are too uneven for timing on several of them.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config = check.config_from(parsed(check))
    if not (config.locations or config.only):
        raise UsageError(
            f"no kernel is named: set the input `kernel`, or that key of [tool.{PROGRAM}] in "
            "pyproject.toml"
        )
    base = _base()
    # One at a time, as the base may have some of the kernels and lack others.
    lineups: list[tuple[str, ...]] = [(spec,) for spec in config.kernels] or [()]
    for number, kernels in enumerate(lineups, 1):
        suffix = f"-{number}" if len(lineups) > 1 else ""
        save = job.folder / f"check{suffix}.jsonl"
        if _passes_against(job, dataclasses.replace(config, kernels=kernels, save=save), base):
            _time(job, kernels, base, job.folder / f"run{suffix}.jsonl")
    return Overview(job.saved_runs(), told=job.outcomes)


def _passes_against(job: Job, config: CheckConfig, base: str) -> bool:
    """Runs the gate. Returns whether there is a speed to compare."""
    why_alone = "there is no base"
    if base:
        try:
            outcome = check.execute(parsed(check), dataclasses.replace(config, against=base))
        except NoOldSelfError as error:
            why_alone = "the base has no such kernel that loads"
            log(f"note: {error}")
        else:
            job.outcomes.append(outcome)
            return outcome.word != "fail"
    job.outcomes.append(check.execute(parsed(check), dataclasses.replace(config, against=None)))
    job.outcomes.append(Outcome([], f"speed was not compared, as {why_alone}"))
    return False


def _time(job: Job, kernels: tuple[str, ...], base: str, save: Path) -> None:
    args = parsed(run, "--against", base)
    config = dataclasses.replace(run.config_from(args), save=save, runs_quick_gate=False)
    if kernels:
        config = dataclasses.replace(config, kernels=kernels)
    job.outcomes.append(run.execute(args, config))


def _base() -> str:
    """Returns the commit to compare with, after fetching it. It is empty if there is none."""
    if (wanted := given("base") or _base_of_the_event()) in ("", "none"):
        return ""
    if wanted.startswith("-"):
        raise UsageError(f"the input base is no revision: {wanted!r}")
    if commit := _commit(wanted):
        return commit
    is_shallow = _git("rev-parse", "--is-shallow-repository") == "true"
    _git("fetch", "--no-tags", *(["--depth=1"] if is_shallow else []), "origin", wanted)
    return _commit("FETCH_HEAD")


def _base_of_the_event() -> str:
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    if request := event.get("pull_request"):
        # The checkout is the request merged into its base, which may be newer than the event says.
        header = _git("cat-file", "commit", "HEAD").partition("\n\n")[0].splitlines()
        parents = [line.removeprefix("parent ") for line in header if line.startswith("parent ")]
        is_merged = parents[1:] == [request["head"]["sha"]]
        return parents[0] if is_merged else str(request["base"]["sha"])
    if group := event.get("merge_group"):
        return str(group["base_sha"])
    before = str(event.get("before", ""))  # of a push; all zeros for a new branch
    return before if before.strip("0") else ""


def _commit(ref: str) -> str:
    return _git("rev-parse", "--verify", "--quiet", "--short=10", f"{ref}^{{commit}}", check=False)


def _git(*arguments: str, check: bool = True) -> str:
    return git(Path.cwd(), *arguments, check=check)
