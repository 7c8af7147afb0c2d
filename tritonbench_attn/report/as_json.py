"""--format json: one object on stdout, for scripts. docs/reference/results.md has its fields."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonbench_attn.errors import ExitCode
from tritonbench_attn.results.frame import flat_row
from tritonbench_attn.results.outcome import Complaint, Outcome
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import without_nan

if TYPE_CHECKING:
    from tritonbench_attn.gate.causes import Cause
    from tritonbench_attn.gate.check import Checked
    from tritonbench_attn.revisions.change import Change
    from tritonbench_attn.revisions.compare import Comparison
    from tritonbench_attn.revisions.paired import Against

SCHEMA = 1
_OF_A_ROW = (
    *("op", "case_id", "backend", "mode", "repeat", "status", "reason", "verdict"),
    *("accuracy_summary", "latency_ms", "latency_low_ms", "latency_high_ms", "baseline"),
    *("speedup", "speedup_low", "speedup_high", "tflops", "gbps", "tokens_per_s", "repro"),
)


def error_json(command: str, code: ExitCode, message: str) -> str:
    """Writes the object of a command that did not get to its end."""
    causes: dict[str, Any] = {"causes": []} if command == "check" else {}
    return _written(command, Outcome([Complaint(code, message)]), causes)


def check_json(
    checked: Sequence["Checked"], outcome: Outcome, level: str, file: Path | None
) -> str:
    fields = {
        "level": level,
        "environment": checked[0].environment if checked else None,
        "results": str(file) if file and file.exists() else None,
        "kernels": [_kernel(each) for each in checked],
        "causes": [_cause(cause) for each in checked for cause in each.causes],
        "known_causes": [_cause(cause) for each in checked for cause in each.known_causes],
    }
    return _written("check", outcome, fields)


def run_json(
    rows: Sequence[Row],
    outcome: Outcome,
    environment: Environment,
    file: Path,
    against: "Against | None",
) -> str:
    fields: dict[str, Any] = {
        "environment": environment,
        "results": str(file),
        "rows": [_row(row) for row in rows],
    }
    if against:
        fields["against"], fields["unchanged"] = against.commit, against.is_unchanged
        fields["changes"] = [_change(change) for change in against.changes]
    return _written("run", outcome, fields)


def compare_json(comparison: "Comparison", outcome: Outcome) -> str:
    fields = {
        "threshold_pct": comparison.threshold_pct,
        "notes": [*comparison.environment_changes, *comparison.notes],
        "changes": [_change(change) for change in comparison.changes],
    }
    return _written("compare", outcome, fields)


def _written(command: str, outcome: Outcome, fields: Mapping[str, Any]) -> str:
    common = {
        "outcome": outcome.word,
        "headline": outcome.headline,
        "next_step": outcome.next_step or None,
        "exit_code": int(outcome.exit_code),
        "messages": [complaint.text for complaint in outcome.complaints],
        "schema": SCHEMA,
        "command": command,
    }
    return json.dumps(without_nan({**common, **fields}), indent=2) + "\n"


def _kernel(checked: "Checked") -> dict[str, Any]:
    rows, coverage = checked.rows, checked.coverage
    return {
        "backend": coverage["backend"],
        "checked": coverage["checked"],
        "failures": sum(row.is_failure for row in rows),
        "imprecise": sum(row.verdict == "imprecise" for row in rows),
        "waived": sum(bool(row.waived) for row in rows),
        "unchecked": list(dict.fromkeys(row.unchecked for row in rows if row.unchecked)),
        "never_ran": coverage.get("never_ran", []),
        "unclaimed": coverage["unclaimed"],
        "shortfall": coverage.get("shortfall"),
        "slip": coverage.get("slip"),
        "against": coverage.get("against"),
    }


def _cause(cause: "Cause") -> dict[str, Any]:
    example = cause.shrunk or cause.example
    return {
        "backend": example.backend,
        "summary": cause.description,
        "failures": len(cause.rows),
        "rerun": cause.record()["repro"],
        "probes": list(dict.fromkeys(row.probe for row in cause.rows)),
        "case_id": example.case_id,
        "smallest_case": example.smallest["case"] if example.smallest else None,
        "found": example.summary or example.reason,
        "raised_at": example.raised_at,
        "explanation": (example.accuracy or {}).get("explanation"),
        "dump": str(cause.dump) if cause.dump else None,
    }


def _row(row: Row) -> dict[str, Any]:
    flat = flat_row(row)
    return {name: flat[name] for name in _OF_A_ROW} | {"case": row.case.to_dict()}


def _change(change: "Change") -> dict[str, Any]:
    effect = change.effect
    return {
        "kind": change.kind.value,
        "detail": change.detail,
        "time_ratio": effect.ratio if effect else None,
        "time_ratio_low": effect.low if effect else None,
        "time_ratio_high": effect.high if effect else None,
        "row": _row(change.row),
        "base": _row(change.base) if change.base else None,
    }
