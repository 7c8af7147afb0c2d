"""Carries out the task that action.yml names, and exits with the code of its outcome."""

import sys
from pathlib import Path

from tritonbench_attn.action import nightly, pull_request
from tritonbench_attn.action.job import Job, given, publish
from tritonbench_attn.errors import ExitCode, RunError, UsageError, require_known
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.results.outcome import Complaint, Outcome

_TASKS = {"gate": pull_request.gate, "measure": nightly.measure, "track": nightly.track}


def main(folder: Path) -> int:
    job = Job(folder)
    try:
        require_known("task", [given("task")], _TASKS)
        overview = _TASKS[given("task")](job)
    except (UsageError, RunError) as error:
        code = ExitCode.BAD_INPUT if isinstance(error, UsageError) else ExitCode.COULD_NOT_RUN
        stopped = Outcome([Complaint(code, str(error), "Mend that, and run the job again.")])
        overview = Overview(job.saved_runs(), told=[stopped, *job.outcomes])
    publish(overview, folder)
    return overview.outcome.exit_code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
