"""The nested objects of a results file. docs/results-file.md describes each field.

A file from another release may lack any of them, so readers use `get`.
"""

from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

SEPARATOR = "; "  # between the items of a detail that lists several
Scalar = bool | int | float | str | None
Details = dict[str, Scalar]  # what a backend chose to `annotate`
# For each backend of the user's, and for the installed ones together: its modules' digests, its
# libraries' versions, and which function it is.
Code = dict[str, dict[str, str]]


class TensorAccuracy(TypedDict):
    verdict: str
    budget_used: float | None
    eager_budget_used: float | None
    relative_error: float | None
    worst: dict[str, float] | None


class Smallest(TypedDict):
    case: dict[str, Any]  # as `Case.to_dict` gives it
    repro: str | None


class Accuracy(TypedDict, total=False):
    verdict: str
    summary: str | None
    checked: str
    tensors: dict[str, TensorAccuracy]
    explanation: str
    smallest: Smallest


class Clocks(TypedDict):
    sm_mhz: int | None
    max_sm_mhz: int | None
    memory_mhz: int | None
    throttled_by: list[str] | None


class StoredPeaks(TypedDict):
    source: str
    tflops: dict[str, float]
    gbps: float


class Environment(TypedDict):
    device: str
    device_type: str
    device_name: str
    virtual: str | None
    driver: str | None
    exclusive: bool  # the GPU serves one process at a time, so all backends share one
    python: str
    platform: str
    cpu_threads: int
    versions: dict[str, str]
    git_commit: str | None
    git_dirty: bool | None
    clocks: Clocks | None
    peaks: NotRequired[StoredPeaks | None]


class WaiverUse(TypedDict):
    scope: str
    reason: str
    trials: int  # that it matched
    failures: int  # among those


class FailureGroup(TypedDict):
    description: str
    failures: int
    repro: str | None  # of its smallest example


class Coverage(TypedDict):
    """How much `check` checked of one backend, in trials."""

    backend: str
    required: bool  # it was asked for, so a shortfall is an error
    checked: int
    declined: int
    out_of_memory: int
    backward_checked: int
    backward_missed: int
    not_run: list[str]  # probes, as the gate stopped early
    unclaimed: list[str]
    shortfall: str | None  # why this is too little for a pass
    # Of the generated trials' levels: how many met in a checked trial, and how many can meet.
    pairs: NotRequired[list[int]]
    triples: NotRequired[list[int]]
    skipped_probes: NotRequired[list[str]]
    waivers: NotRequired[list[WaiverUse]]
    causes: NotRequired[list[FailureGroup]]
    slip: NotRequired[str]  # a likely one in its wrapper


class Header(TypedDict):
    """The first line, but for its kind, schema and time, which the writer adds."""

    command: list[str]
    environment: Environment
    method: NotRequired[dict[str, Scalar | list[float]]]  # what --resume must find unchanged
    sweep: NotRequired[str]
    shard: NotRequired[list[int] | None]
    planned_rows: NotRequired[int]


def code_changes(before: Code, after: Code) -> list[str]:
    return [
        f"{part} of {owner} was {was} and is {now}"
        for owner, parts in after.items()
        for part, now in parts.items()
        if (was := before.get(owner, {}).get(part, now)) != now
    ]


def merged_code(records: Iterable[Code]) -> Code:
    merged: Code = {}
    for record in records:
        for owner, parts in record.items():
            merged.setdefault(owner, {}).update(parts)
    return merged
