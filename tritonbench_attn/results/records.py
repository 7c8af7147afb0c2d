"""The nested objects of a results file. docs/reference/results.md describes the file.

The reader has msgspec check a file against these types. A file that another tool wrote may lack any
field that is not `Required`.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from msgspec import Meta

# The bounds lie far beyond any measurement, and far from overflow when two are multiplied.
Amount = Annotated[float, Meta(ge=0, lt=1e100)]
Positive = Annotated[float, Meta(gt=1e-100, lt=1e100)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]
Interval = Annotated[list[Amount], Meta(min_length=2, max_length=2)]
Fraction = Annotated[list[Count], Meta(min_length=2, max_length=2)]  # a part, and the whole
Scalar = bool | int | float | str | None
Verdict = Literal["pass", "imprecise", "fail"]
Details = dict[str, Any]  # what a backend chose to `annotate`
Method = dict[str, Scalar | list[Scalar]]
# For each backend of the user's, and for the installed ones together: its modules' digests, its
# libraries' versions, and which function it is.
Code = dict[str, dict[str, str]]
FILE = "the file"  # the part of a backend's code that its --kernel or --plugin names


class TensorAccuracy(TypedDict, total=False):
    verdict: Required[Verdict]
    budget_used: Amount | None
    eager_budget_used: Amount | None
    relative_error: Amount | None
    worst: dict[str, int | float | None] | None


class Smallest(TypedDict):
    case: dict[str, Any]  # as `BaseCase.to_dict` gives it
    repro: str | None


class Mark(StrEnum):
    """How the worst row in a cell of an error map compares with its budget. The worst is last."""

    NOT_COMPARED = " "
    WITHIN = "."
    NEAR = "o"
    BEYOND = "#"
    NOT_FINITE = "N"


class MapLine(TypedDict):
    sequence: Count
    head: Count
    marks: str  # a `Mark` for each run of positions


class ErrorMap(TypedDict):
    tensor: str
    position_name: str  # what that tensor's positions are called
    length: Count
    step: Count  # positions to a mark
    lines: list[MapLine]  # of the worst heads
    heads: Count  # that were compared, in all sequences
    heads_over_budget: Count


class Accuracy(TypedDict, total=False):
    verdict: Verdict
    summary: str | None
    checked: str
    is_whole: bool
    tensors: dict[str, TensorAccuracy]
    error_map: ErrorMap
    explanation: str
    smallest: Smallest


class Remarks(TypedDict, total=False):
    """The fields of a row that are learnt while the backend runs. `Row` describes them."""

    levels: dict[str, str]
    unchecked: str
    autotuned: list[str]
    same_configs: list[str]
    left_out: dict[str, str]
    undefined_loads: list[str]
    raced_at: str
    answer_digest: str


class Clocks(TypedDict):
    sm_mhz: Count | None
    max_sm_mhz: Count | None
    memory_mhz: Count | None
    throttled_by: list[str] | None


class StoredPeaks(TypedDict):
    source: str
    tflops: dict[str, Amount]
    gbps: Amount


class UsedDefaults(TypedDict):
    file: str
    flags: list[str]  # that it added to the command


class Environment(TypedDict, total=False):
    device: str
    device_type: str
    device_name: str
    virtual: str | None
    driver: str | None
    exclusive: bool  # the GPU serves one process at a time, so all backends share one
    python: str
    platform: str
    cpu_threads: Count
    versions: dict[str, str | None]
    git_commit: str | None
    git_subject: str | None
    git_dirty: bool | None
    roots: list[str]  # the paths that lead to the top of the checkout
    defaults: UsedDefaults
    clocks: Clocks | None
    peaks: StoredPeaks | None


class WaiverUse(TypedDict):
    scope: str
    reason: str
    trials: Count  # that it matched
    failures: Count  # among those


class FailureGroup(TypedDict):
    description: str
    failures: Count
    repro: str | None  # of its smallest example
    dump: NotRequired[str]  # the folder that --dump wrote


class SinceRevision(TypedDict):
    """What `check --against` found, in rows."""

    revision: str
    new: Count
    known: Count
    fixed: Count
    fixed_probes: list[str]
    no_longer_checked: Count  # the old kernel took these trials, and today's does not
    is_unchanged: NotRequired[bool]  # all that it loaded was the same, byte for byte


class UnreachedLines(TypedDict):
    file: str
    first: Count
    last: Count


class Coverage(TypedDict):
    """How much `check` checked of one backend, in trials."""

    backend: str
    required: bool  # it was asked for, so a shortfall is an error
    checked: Count
    declined: Count
    out_of_memory: Count
    backward_checked: Count
    backward_missed: Count
    not_run: list[str]  # probes, as the gate stopped early
    unclaimed: list[str]
    shortfall: NotRequired[str | None]  # why this is too little for a pass
    # Of the generated trials' levels: how many met in a checked trial, and how many can meet.
    pairs: NotRequired[Fraction]
    triples: NotRequired[Fraction]
    never_ran: NotRequired[list[UnreachedLines]]  # of the kernel's own code
    level: NotRequired[str]  # unless it is the default
    is_strict: NotRequired[bool]
    has_every_probe: NotRequired[bool]  # no probes and no cases were named
    against: NotRequired[SinceRevision]
    skipped_probes: NotRequired[list[str]]
    waivers: NotRequired[list[WaiverUse]]
    causes: NotRequired[list[FailureGroup]]
    slip: NotRequired[str]  # a likely one in its wrapper


class Pairing(TypedDict):
    """What `run --against` set out to compare."""

    revision: str  # as the user named it
    commit: str
    threshold: Amount  # percent
    olds: dict[str, str]  # for each backend, the name of its old self


class Header(TypedDict, total=False):
    """A run's first line. A `resume` line has some of the same fields."""

    schema: int
    started: str
    has_end_line: bool
    command: list[str]
    environment: Environment
    method: Method  # what --resume must find unchanged
    sweep: str
    shard: Fraction | None
    planned_rows: Count
    definitions: dict[str, str]  # the file and line of each of the user's backends
    against: Pairing


class CodeLine(TypedDict):
    code: Code


class StoredComplaint(TypedDict):
    exit_code: Literal[1, 2, 3]
    text: str
    advice: str


class EndLine(TypedDict, total=False):
    finished: str
    complaints: list[StoredComplaint]  # of `run`
    # The rest are of `run --against`.
    edited: list[str]  # the imported files and modules that differ
    is_unchanged: bool  # all that it loaded was the same, so nothing was timed
    notes: list[str]


def code_changes(before: Code, after: Code) -> list[str]:
    """Describes each difference between two records of code.

    A record holds only what had been imported, so two differ only where both name the same part.
    """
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
