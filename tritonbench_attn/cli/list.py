"""`list`: operators, metrics, and backends with what they support."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tritonbench_attn.cli.common import add_arch_argument, add_loading_arguments, loading_fields
from tritonbench_attn.config import Config
from tritonbench_attn.errors import ExitCode, unknown
from tritonbench_attn.report.metrics import METRICS
from tritonbench_attn.report.text import hardware, wrap

SECTIONS = ("operators", "metrics", "backends")
Entry = Mapping[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sections", nargs="*", metavar="WHAT", help=", ".join(SECTIONS))
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_loading_arguments(parser)
    add_arch_argument(parser)


def main(args: argparse.Namespace) -> int:
    for section in args.sections:
        if section not in SECTIONS:
            raise unknown("section", section, SECTIONS)
    return show(args, args.sections or SECTIONS, as_json=args.json)


def show(args: argparse.Namespace, sections: Sequence[str], *, as_json: bool = False) -> int:
    found: dict[str, Sequence[Entry]] = {
        "metrics": [
            {"name": m.name, "unit": m.unit, "description": m.description} for m in METRICS.values()
        ]
    }
    titles = {section: section.capitalize() for section in SECTIONS}
    environment = None
    if set(sections) != {"metrics"}:
        from tritonbench_attn.listing import listing

        listed = listing(Config(**loading_fields(args)), with_backends="backends" in sections)
        environment = listed.environment
        titles["backends"] = f"Backends, on {hardware(environment)}"
        found |= {"operators": listed.operators, "backends": listed.backends}
    if as_json:
        shown = {section: found[section] for section in sections}
        print(json.dumps({"environment": environment, **shown}, indent=2))
    else:
        pages = ([titles[section], *map(_describe, found[section])] for section in sections)
        print("\n\n".join("\n".join(page) for page in pages))
    return ExitCode.OK


def _describe(entry: Entry) -> str:
    marks = "".join(f" ({mark})" for mark in [entry.get("unit")] if mark)
    marks += " [fwd_only]" if entry.get("fwd_only") else ""
    description = f": {entry['description']}" if entry.get("description") else ""
    lines = [wrap(f"{entry['name']}{marks}{description}", 2, hang=4)]
    supports = [*entry.get("dtypes", ()), *entry.get("features", ())]
    for label, text in (
        ("flags", " ".join(entry.get("flags", ()))),
        ("supports", ", ".join(supports)),
        ("limits", "; ".join(entry.get("limits", ()))),
        ("unavailable here", entry.get("unavailable")),
    ):
        if text:
            lines.append(wrap(f"{label}: {text}", 6))
    return "\n".join(lines)
