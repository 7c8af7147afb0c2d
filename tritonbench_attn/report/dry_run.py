"""The plan that --dry-run prints."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tritonbench_attn.bench.plan import PlanEntry
from tritonbench_attn.report.text import case_title, count, notices, number, wrap


def render_plan(entries: Sequence[PlanEntry], environment: Mapping[str, Any]) -> str:
    lines = notices(environment, timed=False)
    for title, group in itertools.groupby(entries, lambda entry: case_title(entry.row())):
        by_obstacle: dict[tuple[str, str] | None, list[str]] = defaultdict(list)
        flops = None
        for entry in group:
            flops = entry.work.flops or flops
            by_obstacle[entry.obstacle].append(entry.backend + " (forced)" * entry.forced)
        lines.append(f"{title}, {number(flops / 1e9)} GFLOP" if flops else title)
        lines.append(wrap(f"runs: {', '.join(by_obstacle.get(None, ['nothing']))}", 2))
        for obstacle, names in by_obstacle.items():
            if obstacle:
                lines.append(wrap(f"{obstacle[0]}: {', '.join(names)}: {obstacle[1]}", 2))
    planned = sum(not entry.obstacle for entry in entries)
    lines.append(f"\n{count(planned, 'row')} would run. Nothing was measured.")
    return "\n".join(lines)
