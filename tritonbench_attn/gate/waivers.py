"""--waivers: known failures, each with a reason, that do not fail the gate."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tritonbench_attn.errors import UsageError, at, unknown
from tritonbench_attn.gate.catalog import probe_names
from tritonbench_attn.parsing.documents import Node, parse_tree, read_text, user_path
from tritonbench_attn.results.records import WaiverUse
from tritonbench_attn.results.row import Row

_KEYS = ("reason", "probe", "case", "unless", "backend")


@dataclass(frozen=True)
class Waiver:
    """A known failure. Each field but the reason holds shell patterns, of which one must match."""

    reason: str
    probe: tuple[str, ...] = ("*",)
    case: tuple[str, ...] = ("*",)
    unless: tuple[str, ...] = ()  # case ids that it leaves out
    backend: tuple[str, ...] = ("*",)

    def covers(self, row: Row) -> bool:
        is_its_case = _any(self.case, row.case_id) and not _any(self.unless, row.case_id)
        return is_its_case and _any(self.probe, row.probe) and _any(self.backend, row.backend)

    @property
    def scope(self) -> str:
        parts = {"probe": self.probe, "case": self.case, "unless": self.unless}
        named = (f"{key} {' or '.join(each)}" for key, each in parts.items() if set(each) - {"*"})
        return ", ".join(named) or "every trial"


def waived(row: Row, waivers: Sequence[Waiver]) -> Row:
    """Adds the reasons of the waivers that cover a failed row. Its verdict stays."""
    reasons = [each.reason for each in waivers if row.verdict == "fail" and each.covers(row)]
    return dataclasses.replace(row, waived="; ".join(dict.fromkeys(reasons))) if reasons else row


def uses_of(waivers: Sequence[Waiver], backend: str, rows: Sequence[Row]) -> list[WaiverUse]:
    return [
        {
            "scope": waiver.scope,
            "reason": waiver.reason,
            "trials": sum(bool(row.verdict) and waiver.covers(row) for row in rows),
            "failures": sum(row.verdict == "fail" and waiver.covers(row) for row in rows),
        }
        for waiver in waivers
        if _any(waiver.backend, backend)
    ]


def read_waivers(file: str) -> tuple[Waiver, ...]:
    with at(file):
        root = parse_tree(read_text(user_path(file)))
        if isinstance(root.value, dict) and [key.lower() for key in root.value] == ["waivers"]:
            (root,) = root.value.values()
        if root.value == "":
            return ()
        entries = root.value if isinstance(root.value, list) else [root]
        return tuple(map(_waiver, entries))


def _waiver(node: Node) -> Waiver:
    if not isinstance(node.value, dict):
        raise UsageError(f"{node.place}: expected a waiver, with a reason and a probe or a case")
    given: dict[str, tuple[str, ...]] = {}
    for written, value in node.value.items():
        with at(node.key_place(written)):
            if (key := written.strip().lower()) not in _KEYS:
                raise unknown("key", written, _KEYS)
            if key in given:
                raise UsageError(f"{key!r} is given twice")
            given[key] = _texts(key, value)
    with at(node.place):
        if "reason" not in given:
            raise UsageError("a waiver needs a reason")
        if not given.keys() & {"probe", "case"}:
            raise UsageError("a waiver needs a probe or a case")
        for pattern in given.get("probe", ()):
            if not any(fnmatchcase(probe, pattern) for probe in probe_names()):
                raise unknown("probe", pattern, probe_names())
    return Waiver(" ".join(given.pop("reason")), **given)


def _texts(key: str, node: Node) -> tuple[str, ...]:
    values = [each.value for each in (node.value if isinstance(node.value, list) else [node])]
    texts = [" ".join(value.split()) for value in values if isinstance(value, str)]
    if key != "reason":
        texts = [part.strip() for text in texts for part in text.split(",")]
    if len(texts) < max(1, len(values)) or {"", "null", "~"} & set(texts):
        raise UsageError(f"{key} takes text, or a list of texts")
    return tuple(texts)


def _any(patterns: Sequence[str], text: str | None) -> bool:
    return any(fnmatchcase(text or "", pattern) for pattern in patterns)
