"""Remembers which trials a kernel failed, so that its next gate starts with them.

This changes when a trial runs, and never whether it does. So a cache that is lost, damaged or
read-only costs nothing but time.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tritonbench_attn.gate.step_result import StepResult
from tritonbench_attn.gate.steps import StepName
from tritonbench_attn.problem import digest

_MOST = 8


def _cache_folder() -> Path:
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TRITONBENCH_ATTN_CACHE_DIR") or Path(users, "tritonbench-attn"))


class LastFailures:
    def __init__(self, kernel: str) -> None:
        """`kernel` is any text that tells it from others, and stays the same when it is edited."""
        self._file = _cache_folder() / "last-failures" / digest(os.fsencode(kernel))
        self.names: list[StepName] = []
        with contextlib.suppress(OSError):
            self.names = self._file.read_text(errors="replace").splitlines()

    def update(self, results: Sequence[StepResult]) -> None:
        """Keeps the smallest of these that failed, and the earlier failures that did not run."""
        failed = [each.step for each in results if any(row.is_failure for row in each.rows)]
        failed.sort(key=lambda step: step.case.size)
        ran = {each.step.name for each in results}
        names = [step.name for step in failed] + [name for name in self.names if name not in ran]
        with contextlib.suppress(OSError):
            if names:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text("\n".join(names[:_MOST]))
            else:
                self._file.unlink(missing_ok=True)
