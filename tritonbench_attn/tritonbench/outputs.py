"""tritonbench's tables and flat JSON. A failed row is left empty: never 0, never averaged."""

import csv
import dataclasses
import io
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritonbench_attn.backends.aliases import ALIASES
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.files import write_atomically
from tritonbench_attn.results.records import Environment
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


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Which of tritonbench's outputs the flags of these names ask for."""

    csv: bool
    simple_output: bool
    skip_print: bool
    output: Path | None
    output_json: Path | None
    output_dir: Path | None
    benchmark_name: str | None
    native_sdpa: bool
    metrics: list[str]  # by its names
    names_typed: set[str | None]  # of backends, which are filed as the user spelt them

    @property
    def replaces_our_table(self) -> bool:
        return self.csv or self.simple_output or self.skip_print


def write_outputs(wanted: Wanted, rows: Sequence[Row], environment: Environment) -> None:
    if not (wanted.replaces_our_table or wanted.output or wanted.output_json or wanted.output_dir):
        return
    sheets = _sheets(wanted, rows, environment)
    if not wanted.skip_print and wanted.csv:
        print(_as_csv(sheets), end="")
    elif not wanted.skip_print and wanted.simple_output:
        from tabulate import tabulate

        print("\n\n".join(tabulate(sheet.lines(), "firstrow") for sheet in sheets))
    if wanted.output:
        write_atomically(wanted.output, _as_csv(sheets))
    if wanted.output_json:
        write_atomically(wanted.output_json, _as_json(sheets))
    if wanted.output_dir:
        suffix, render = ("csv", _as_csv) if wanted.csv else ("json", _as_json)
        for op in dict.fromkeys(sheet.op for sheet in sheets):
            content = render([sheet for sheet in sheets if sheet.op == op])
            write_atomically(wanted.output_dir / f"{op}.{suffix}", content)


def sdpa_notices(wanted: Wanted, rows: Sequence[Row]) -> list[str]:
    kernels = sorted({kernel for row in rows if (kernel := _sdpa_stray(wanted, row))})
    return [
        f"sdpa ran torch's {kernel} kernel, where tritonbench pins it to flash (our sdpa_flash); "
        "tritonbench's formats file those rows under sdpa_native"
        for kernel in kernels
    ]


def _sdpa_stray(wanted: Wanted, row: Row) -> str | None:
    """Returns the kernel that `sdpa` ran, if it is not the one that their `sdpa` stands for."""
    kernel = (row.details or {}).get("kernel")
    is_stray = row.backend == "sdpa" and kernel not in (None, "flash") and not wanted.native_sdpa
    return str(kernel) if is_stray else None


def _sheets(wanted: Wanted, rows: Sequence[Row], environment: Environment) -> list[Sheet]:
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in combine(rows):
        groups[row.op, row.mode].append(row)
    sheets = []
    for (op, mode), group in groups.items():
        name = f"{op}_{mode}"
        if wanted.benchmark_name:
            name = wanted.benchmark_name + (f"_{name}" if len(groups) > 1 else "")
        keys, title, metrics = _unique_keys(group), _key(group[0])[0], wanted.metrics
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
                    cells = sheet.columns.setdefault((_their_name(wanted, row), metric), {})
                    cells[keys[row.case_id]] = THEIR_METRICS[metric].value(row, environment)
        sheets.append(sheet)
    return sheets


def _their_name(wanted: Wanted, row: Row) -> str:
    if _sdpa_stray(wanted, row):
        return "sdpa_native"
    typed = [
        alias for op in ALIASES.values() for alias in op.items() if alias[0] in wanted.names_typed
    ]
    usual = {} if row.backend in wanted.names_typed else ALIASES.get(row.op, {})
    for theirs, ours in (*typed, *usual.items()):
        if ours == row.backend:
            return theirs
    # Their consumers split keys on other characters. Names that differ must still differ.
    return re.sub(r"[^a-z0-9_]", lambda found: _spelled(found[0]), row.backend)


def _spelled(character: str) -> str:
    return f"_{character.lower()}" if "A" <= character <= "Z" else f"_{ord(character):x}_"


def _key(row: Row) -> tuple[str, str]:
    """Returns the title of the first column, and this row's entry in it."""
    c = row.case
    if not isinstance(c, Case):  # tritonbench has no such operator
        return "Case", row.case_id
    if row.op == "flex_attention":
        shape = (c.batch, c.n_heads, c.seq_len, c.n_heads_kv, c.seq_len_kv, c.d_head)
        return "(B, Hq, M, Hkv, N, D) | Mask Type", f"{shape} | {c.label or row.case_id}"
    if row.op == "decoding_attention":
        lengths = (c.batch, c.seq_len, max(c.kv_lens or [c.seq_len_kv]), c.seq_len_kv)
        title = "(Batch, SeqLenQ, SeqLenKV, MaxLenKV, HeadQ, HeadKV, HeadD)"
        return title, str((*lengths, c.n_heads, c.n_heads_kv, c.d_head))
    if row.op == "blackwell_attentions":
        shape = (c.batch, c.n_heads, c.n_heads_kv, c.seq_len, c.seq_len_kv, c.d_head)
        mask = " Causal" if c.causal else ""
        if c.window:
            mask = " Local {},{}".format(*c.window)
        title = "(Batch, Heads, Heads_KV, SeqLen, SeqLen_KV, Dhead)"
        return title, f"{shape}{mask} {row.mode.removesuffix('_no_grad')}"
    title = "(Batch, Heads, SeqLen, SeqLen_KV, Dhead)"
    return title, str((c.batch, c.n_heads, c.seq_len, c.seq_len_kv, c.d_head))


def _unique_keys(rows: Sequence[Row]) -> dict[str, str]:
    """Returns each case's key by its id. Their keys lack the dtype and mask, so some get the id
    too.
    """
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
