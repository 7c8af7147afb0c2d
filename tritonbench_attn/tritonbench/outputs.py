"""tritonbench's tables and flat JSON. A failed row is left empty: never 0, never averaged."""

import argparse
import csv
import dataclasses
import io
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonbench_attn.backends.aliases import ALIASES
from tritonbench_attn.report.files import write_atomically
from tritonbench_attn.results.repeats import combine
from tritonbench_attn.results.row import Row
from tritonbench_attn.tritonbench.their_metrics import THEIR_METRICS, Value

_RELATIVE = ("speedup", "accuracy")  # the baseline has no column for these


@dataclass
class Sheet:
    """One operator in one mode."""

    op: str
    name: str
    key_title: str
    keys: list[str]
    columns: dict[tuple[str, str], dict[str, Value]] = field(default_factory=dict)

    def average(self, column: tuple[str, str]) -> float | None:
        numbers = [value for value in self.columns[column].values() if isinstance(value, float)]
        return statistics.fmean(numbers) if numbers else None

    def lines(self) -> list[list[Value]]:
        return [
            [self.key_title, *(f"{backend}-{metric}" for backend, metric in self.columns)],
            *([key, *(cells.get(key) for cells in self.columns.values())] for key in self.keys),
            ["average", *map(self.average, self.columns)],
        ]


def replaces_our_table(args: argparse.Namespace) -> bool:
    return bool(args.csv or args.simple_output or args.skip_print)


def write_outputs(
    args: argparse.Namespace, rows: Sequence[Row], environment: Mapping[str, Any]
) -> None:
    if not (replaces_our_table(args) or args.output or args.output_json or args.output_dir):
        return
    sheets = _sheets(args, rows, environment)
    if not args.skip_print and args.csv:
        print(_as_csv(sheets), end="")
    elif not args.skip_print and args.simple_output:
        from tabulate import tabulate

        print("\n\n".join(tabulate(sheet.lines(), "firstrow") for sheet in sheets))
    if args.output:
        write_atomically(args.output, _as_csv(sheets))
    if args.output_json:
        write_atomically(args.output_json, _as_json(sheets))
    if args.output_dir:
        suffix, render = ("csv", _as_csv) if args.csv else ("json", _as_json)
        for op in dict.fromkeys(sheet.op for sheet in sheets):
            content = render([sheet for sheet in sheets if sheet.op == op])
            write_atomically(args.output_dir / f"{op}.{suffix}", content)


def sdpa_notices(args: argparse.Namespace, rows: Sequence[Row]) -> list[str]:
    kernels = sorted({_sdpa_stray(args, row) or "" for row in rows} - {""})
    return [
        f"sdpa ran torch's {kernel} kernel, where tritonbench pins it to flash (our sdpa_flash); "
        "tritonbench's formats file those rows under sdpa_native"
        for kernel in kernels
    ]


def _sdpa_stray(args: argparse.Namespace, row: Row) -> str | None:
    """The kernel that `sdpa` ran, if it is not the one that their `sdpa` stands for."""
    kernel = (row.details or {}).get("kernel")
    is_stray = row.backend == "sdpa" and kernel not in (None, "flash") and not args.native_sdpa
    return str(kernel) if is_stray else None


def _sheets(
    args: argparse.Namespace, rows: Sequence[Row], environment: Mapping[str, Any]
) -> list[Sheet]:
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in combine(rows):
        groups[row.op, row.mode].append(row)
    sheets = []
    for (op, mode), group in groups.items():
        name = f"{op}_{mode}"
        if args.benchmark_name:
            name = args.benchmark_name + (f"_{name}" if len(groups) > 1 else "")
        keys, title, metrics = _unique_keys(group), _key(group[0])[0], args.their_metrics
        if arch := environment.get("virtual"):  # verdicts are all that it has
            name, title = f"{name}_virtual_{arch}", f"{title} on a virtual {arch}"
            metrics = list(dict.fromkeys([*metrics, "accuracy"]))
        sheet = Sheet(op, name, title, list(keys.values()))
        baseline = None if arch else group[0].backend
        ran = {row.backend for row in group if row.status != "skipped"}
        for row in (row for row in group if row.backend in ran):
            if row.baseline != baseline:  # their column has no place to name another
                row = dataclasses.replace(row, speedup=None)
            for metric in metrics:
                if row.backend != baseline or metric not in _RELATIVE:
                    cells = sheet.columns.setdefault((_their_name(args, row), metric), {})
                    cells[keys[row.case_id]] = THEIR_METRICS[metric].value(row, environment)
        sheets.append(sheet)
    return sheets


def _their_name(args: argparse.Namespace, row: Row) -> str:
    if _sdpa_stray(args, row):
        return "sdpa_native"
    typed = [
        alias for op in ALIASES.values() for alias in op.items() if alias[0] in args.names_typed
    ]
    usual = {} if row.backend in args.names_typed else ALIASES.get(row.op, {})
    for theirs, ours in (*typed, *usual.items()):
        if ours == row.backend:
            return theirs
    # Their consumers split keys on other characters. Names that differ must still differ.
    return re.sub(r"[^a-z0-9_]", lambda found: _spelled(found[0]), row.backend)


def _spelled(character: str) -> str:
    return f"_{character.lower()}" if "A" <= character <= "Z" else f"_{ord(character):x}_"


def _key(row: Row) -> tuple[str, str]:
    """The title of the first column, and this row's entry in it."""
    c = row.case
    if row.op == "flex_attention":
        shape = (c.batch, c.n_heads, c.seq_len, c.n_heads_kv, c.seq_len_kv, c.d_head)
        return "(B, Hq, M, Hkv, N, D) | Mask Type", f"{shape} | {c.label or row.case_id}"
    if row.op == "decoding_attention":
        lengths = (c.batch, c.seq_len, max(c.kv_lens or [c.seq_len_kv]), c.seq_len_kv)
        title = "(Batch, SeqLenQ, SeqLenKV, MaxLenKV, HeadQ, HeadKV, HeadD)"
        return title, str((*lengths, c.n_heads, c.n_heads_kv, c.d_head))
    if row.op == "blackwell_attentions":
        shape = (c.batch, c.n_heads, c.n_heads_kv, c.seq_len, c.seq_len_kv, c.d_head)
        mask = " Local {},{}".format(*c.window) if c.window else " Causal" * c.causal
        title = "(Batch, Heads, Heads_KV, SeqLen, SeqLen_KV, Dhead)"
        return title, f"{shape}{mask} {row.mode.removesuffix('_no_grad')}"
    title = "(Batch, Heads, SeqLen, SeqLen_KV, Dhead)"
    return title, str((c.batch, c.n_heads, c.seq_len, c.seq_len_kv, c.d_head))


def _unique_keys(rows: Sequence[Row]) -> dict[str, str]:
    """By case id. Their keys leave out the dtype and the mask, so two cases can share one."""
    keys = {row.case_id: _key(row)[1] for row in rows}
    uses = Counter(keys.values())
    return {id_: key if uses[key] == 1 else f"{key} {id_}" for id_, key in keys.items()}


def _as_csv(sheets: Sequence[Sheet]) -> str:
    tables = []
    for sheet in sheets:
        text = io.StringIO()
        csv.writer(text, delimiter=";", lineterminator="\n").writerows(
            [_inert(cell) for cell in line] for line in sheet.lines()
        )
        tables.append(text.getvalue())
    return "\n".join(tables)


def _inert(cell: Value) -> Value:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def _as_json(sheets: Sequence[Sheet]) -> str:
    return json.dumps(dict(entry for sheet in sheets for entry in _entries(sheet)), indent=4) + "\n"


def _entries(sheet: Sheet) -> Iterator[tuple[str, Value]]:
    for (backend, metric), cells in sheet.columns.items():
        for key, value in cells.items():
            if value is not None:
                shown = str(value) if metric == "latency" else value
                yield f"tritonbench_{sheet.name}[x_{key}-{backend}]_{metric}", shown
        if (average := sheet.average((backend, metric))) is not None:
            yield f"tritonbench_{sheet.name}[{backend}]-{metric}-avg", average
