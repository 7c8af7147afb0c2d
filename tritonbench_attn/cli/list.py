"""`list`: operators, metrics, and backends with what they support."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import Config
from tritonbench_attn.errors import ExitCode, require_known
from tritonbench_attn.family import DEFAULT_FAMILY
from tritonbench_attn.report.metrics import METRICS
from tritonbench_attn.report.text import hardware, wrap

SECTIONS = ("operators", "metrics", "backends")
Entry = Mapping[str, Any]


EXAMPLES = """\
  tritonbench-attn list backends
  tritonbench-attn list backends --arch sm_90 --json
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("sections", nargs="*", metavar="WHAT", help=", ".join(SECTIONS))
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_options(Config, "kernels", "plugins", "device", "arch")


def main(args: argparse.Namespace) -> int:
    require_known("section", args.sections, SECTIONS)
    return show(Config.from_flags(args.flags), args.sections or SECTIONS, as_json=args.json)


def show(config: Config, sections: Sequence[str], *, as_json: bool = False) -> int:
    found: dict[str, Sequence[Entry]] = {
        "metrics": [
            {"name": m.name, "unit": m.unit, "description": m.description} for m in METRICS.values()
        ]
    }
    titles = {section: section.capitalize() for section in SECTIONS}
    environment = None
    if set(sections) != {"metrics"}:
        from tritonbench_attn.listing import listing

        listed = listing(config, with_backends="backends" in sections)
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
    title = entry["name"]
    if entry.get("unit"):
        title += f" ({entry['unit']})"
    if entry.get("family", DEFAULT_FAMILY) != DEFAULT_FAMILY:
        title += f" [{entry['family']}]"
    if entry.get("fwd_only"):
        title += " [fwd_only]"
    if entry.get("description"):
        title += f": {entry['description']}"
    lines = [wrap(title, 2, hang=4)]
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
