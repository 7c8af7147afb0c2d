"""What became of one row between two sides. `compare` and `run --against` share this rule."""

from dataclasses import dataclass
from enum import StrEnum

from tritonbench_attn.results.intervals import inverse, is_slower
from tritonbench_attn.results.repeats import merge
from tritonbench_attn.results.row import BROKEN, Row
from tritonbench_attn.revisions.estimates import Effect


class Kind(StrEnum):
    """What became of a row. The worst comes first."""

    LESS_ACCURATE = "less accurate"
    BROKEN = "broken"
    MISSING = "missing"
    SLOWER = "slower"
    FAILING = "failing"  # as it was in BASE, or with nothing there to hold it against
    UNCHECKED = "unchecked"  # it ran without a verdict, on either side
    UNDECIDED = "undecided"
    FASTER = "faster"
    FIXED = "fixed"
    NEW = "new"
    SAME = "same"
    REFERENCE = "reference"  # of --relative-to: its own time is not judged


REGRESSIONS = (Kind.LESS_ACCURATE, Kind.BROKEN, Kind.MISSING, Kind.SLOWER)

_RANK = {kind: rank for rank, kind in enumerate(Kind)}


@dataclass(frozen=True)
class Change:
    kind: Kind
    row: Row  # NEW's repeats combined, or BASE's where NEW has none
    base: Row | None
    effect: Effect | None = None
    detail: str = ""

    def seems_slower(self, limit: float) -> bool:
        """Whether the best estimate of NEW's time over BASE's is past `limit`, however unsure."""
        if self.effect:
            return self.effect.ratio > limit
        # With --relative-to, a case that the reference does not run has only its own times.
        if self.base and self.base.latency_ms and self.row.latency_ms:
            return self.row.latency_ms / self.base.latency_ms > limit
        return False


@dataclass(frozen=True)
class ChangeRule:
    """Decides the kind of a change, from both sides' repeats and the effect on the time."""

    limit: float  # the ratio that counts as a change
    relative_to: str | None

    def change(
        self, before: list[Row], after: list[Row], effect: Effect | None, shift: int
    ) -> Change:
        base = merge(before) if before else None
        if not after:
            assert base is not None
            if any(row.status == "ok" for row in before):
                return Change(Kind.MISSING, base, base, detail="was ok, and NEW has no such row")
            return Change(Kind.SAME, base, base, detail=f"was {base.status}, and is not in NEW")
        new = merge(after)
        kind, detail = self._kind(base, new, effect, shift)
        if new.status != "ok" and _ran(before) and not _ran(after) and kind not in REGRESSIONS:
            kind, detail = Kind.BROKEN, f"was ok in some repeats, now {new.status} in all"
        return Change(kind, new, base, effect, detail)

    def _kind(
        self, base: Row | None, new: Row, effect: Effect | None, shift: int
    ) -> tuple[Kind, str]:
        story = f"was {_state(base)}, now {_state(new)}"
        had_verdict = base is not None and (base.status == "ok" or base.verdict is not None)
        may_be_as_before = is_unchecked(base) and new.verdict == "imprecise"
        if had_verdict and shift > 0 and not may_be_as_before:
            return Kind.LESS_ACCURATE, story
        if base and had_verdict and new.verdict == "fail" and base.verdict != "fail":
            return Kind.BROKEN, f"{story}, on another seed's inputs"
        if base and base.status == "ok" and new.status != "ok":
            return Kind.BROKEN, story
        if effect and is_slower((effect.low, effect.high), self.limit):
            return Kind.SLOWER, ""
        if new.status in BROKEN or new.verdict == "fail":
            return Kind.FAILING, story
        if base is None or base.status == "skipped":
            return Kind.NEW, "" if new.status == "ok" else story
        if new.status != "ok":
            return Kind.SAME, story
        if base.status != "ok" or (new.verdict and shift < 0):
            return Kind.FIXED, story
        if base.verdict == "fail":
            return Kind.UNDECIDED, f"{story}, on another seed's inputs"
        return self._speed(effect) if effect else self._untimed(base, new)

    def _speed(self, effect: Effect) -> tuple[Kind, str]:
        if is_slower(inverse((effect.low, effect.high)), self.limit):
            return Kind.FASTER, ""
        is_inside = 1 / self.limit <= effect.low and effect.high <= self.limit
        return Kind.SAME if is_inside else Kind.UNDECIDED, ""

    def _untimed(self, base: Row, new: Row) -> tuple[Kind, str]:
        if base.has_valid_time != new.has_valid_time:
            return Kind.UNDECIDED, f"timed only in {'BASE' if base.has_valid_time else 'NEW'}"
        if not new.has_valid_time:
            return Kind.SAME, ""
        if new.backend == self.relative_to:
            return Kind.REFERENCE, ""
        return Kind.UNDECIDED, f"{self.relative_to} has no time for this case"


def is_unchecked(row: Row | None) -> bool:
    return row is not None and row.status == "ok" and row.verdict is None


def _ran(repeats: list[Row]) -> bool:
    return any(row.status == "ok" for row in repeats)


def _state(row: Row | None) -> str:
    if row is None:
        return "absent"
    return (row.verdict or "ok") if row.status == "ok" else row.status


def worst_first(change: Change) -> tuple[int, float]:
    ratio = change.effect.ratio if change.effect else 1.0
    return _RANK[change.kind], ratio if change.kind is Kind.FASTER else -ratio
