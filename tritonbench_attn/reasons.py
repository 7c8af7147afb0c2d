"""Why a backend did not get to the end of a case. Code decides by `Stop`; people read the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

Status = Literal["ok", "skipped", "oom", "error", "crash", "timeout"]


class Stop(StrEnum):
    """The results file stores these values in `stop`."""

    FWD_ONLY = "fwd_only"  # it has no backward, and --only did not name it
    UNAVAILABLE = "unavailable"  # it runs nothing here, as when its library is missing
    CUDA_ONLY = "cuda_only"  # it declares CUDA, and the device is a CPU
    UNCLAIMED = "unclaimed"  # the case has a feature that it does not claim
    NEEDS_FEATURE = "needs_feature"  # the case lacks a feature that it needs
    LIMIT = "limit"  # the case is outside another limit that it declares
    REFUSED = "refused"  # it raised NotImplementedError
    NOT_APPLICABLE = "not_applicable"  # the trial can say nothing about it
    COULD_NOT_FAIL = "could_not_fail"  # the trial ran, but never met the fault that it seeks
    TOO_SLOW = "too_slow"  # the trial is left to --level full
    MACHINE_CODE = "machine_code"  # the virtual GPU cannot run it
    INTERPRETER_LIMIT = "interpreter_limit"  # Triton's interpreter cannot run it
    ASKS_FOR_CUDA = "asks_for_cuda"  # it raised because the device is a CPU
    OUT_OF_MEMORY = "out_of_memory"
    RAISED = "raised"
    IMPORT_FAILED = "import_failed"
    NOT_INTERPRETED = "not_interpreted"  # Triton was imported for a GPU, and there is none
    HARNESS_FAILED = "harness_failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"

    @property
    def status(self) -> Status:
        """The status of a row that stopped in this way."""
        return _STATUSES.get(self, "skipped")

    @property
    def needs_gpu(self) -> bool:
        """Whether a real GPU could have gone on."""
        return self in (Stop.MACHINE_CODE, Stop.INTERPRETER_LIMIT, Stop.ASKS_FOR_CUDA)


_STATUSES: dict[Stop, Status] = {
    Stop.OUT_OF_MEMORY: "oom",
    Stop.RAISED: "error",
    Stop.IMPORT_FAILED: "error",
    Stop.NOT_INTERPRETED: "error",
    Stop.HARNESS_FAILED: "error",
    Stop.CRASHED: "crash",
    Stop.TIMED_OUT: "timeout",
}


@dataclass(frozen=True)
class Reason:
    """A way of stopping, with the sentence that explains it."""

    stop: Stop
    text: str
    parts: tuple["Reason", ...] = ()  # if several were joined

    def __str__(self) -> str:
        return self.text


def joined(reasons: Sequence[Reason]) -> Reason:
    """Makes one reason of several. It stops as the first does."""
    parts = tuple(part for reason in reasons for part in reason.parts or [reason])
    return Reason(reasons[0].stop, "; ".join(reason.text for reason in parts), parts)
