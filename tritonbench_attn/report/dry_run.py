"""The plan that --dry-run prints."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tritonbench_attn.bench.entry import PlanEntry
from tritonbench_attn.phrases import count
from tritonbench_attn.reasons import Reason
from tritonbench_attn.report.text import case_title, defaults_line, notices, number, wrap
from tritonbench_attn.results.records import Environment


def render_plan(entries: Sequence[PlanEntry], environment: Environment) -> str:
    lines = notices(environment, timed=False)
    if "defaults" in environment:
        lines.append(wrap(defaults_line(environment)))
    for title, group in itertools.groupby(entries, lambda entry: case_title(entry.row())):
        by_obstacle: dict[Reason | None, list[str]] = defaultdict(list)
        flops = None
        for entry in group:
            flops = entry.facts.flops or flops
            name = f"{entry.backend} (forced)" if entry.forced else entry.backend
            by_obstacle[entry.obstacle].append(name)
        lines.append(f"{title}, {number(flops / 1e9)} GFLOP" if flops else title)
        lines.append(wrap(f"runs: {', '.join(by_obstacle.get(None, ['nothing']))}", 2))
        for obstacle, names in by_obstacle.items():
            if obstacle:
                lines.append(wrap(f"{obstacle.stop.status}: {', '.join(names)}: {obstacle}", 2))
    planned = sum(not entry.obstacle for entry in entries)
    lines.append(f"\n{count(planned, 'row')} would run. Nothing was measured.")
    return "\n".join(lines)
