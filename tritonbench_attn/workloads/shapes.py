"""--shapes: cases from a CSV, YAML or JSON file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, at
from tritonbench_attn.families.linear.case import LINEAR_OP
from tritonbench_attn.parsing.documents import parse_tree, read_text, user_path
from tritonbench_attn.problem import BaseCase, edited
from tritonbench_attn.workloads.case_options import OPTIONS
from tritonbench_attn.workloads.csv_files import read_table
from tritonbench_attn.workloads.entries import Entry, EntryReader, sections
from tritonbench_attn.workloads.expand import expand, is_off, labelled, merged, operator_for
from tritonbench_attn.workloads.operator import Operator, find_operator
from tritonbench_attn.workloads.workload import Sweep, Workload

_OTHER_KEYS = ("op", "dtype", "label", "packed_kv")


def shape_cases(file: str, workload: Workload, *, on_cpu: bool) -> Iterator[tuple[str, BaseCase]]:
    with at(file):
        entries = _read(user_path(file))
        if not entries:
            raise UsageError("it holds no cases")
        for entry in entries:
            with at(entry.place):
                yield from _cases(entry, workload, on_cpu)


def _read(path: Path) -> list[Entry]:
    text, reader = read_text(path), EntryReader(path, _OTHER_KEYS)
    suffix = path.suffix.lower()
    looks_nested = re.match(r"(\s*#.*\n)*\s*([\[{-]|\w+: *\n)", text[:4096])
    if suffix in (".csv", ".tsv") or not (suffix in (".json", ".yaml", ".yml") or looks_nested):
        return read_table(text, reader)
    root = parse_tree(text)
    top = sections(root)
    if len(top) == 1 and (cases := top.get("cases") or top.get("shapes")):
        return reader.from_nodes(cases)
    return [reader.from_node(root)] if top else reader.from_nodes(root)


def _cases(entry: Entry, workload: Workload, on_cpu: bool) -> Iterator[tuple[str, BaseCase]]:
    ops, dtypes, label = entry.take("op"), entry.take("dtype"), " ".join(entry.take("label"))
    packed_kv = entry.take("packed_kv")
    if ops and workload.ops and not set(ops) <= set(workload.ops):
        raise UsageError(f"its op is {', '.join(ops)}, which --op leaves out")
    given = merged(entry.given, workload.options, "the file")
    first = {name: _first_in_use(name, swept) for name, swept in {**given, "dtype": dtypes}.items()}
    named = ops or workload.ops
    for op in named or (operator_for(first | {"packed_kv": any(packed_kv)}),):
        operator = find_operator(op)
        options = {
            name: swept
            for name, swept in given.items()
            if name in operator.options or not all(is_off(name, value) for value in swept)
        }
        operator = _with_plain_defaults(operator, options, is_named=bool(named))
        for case in expand(operator, options, on_cpu=on_cpu):
            is_packed = case.to_dict().get("packed_kv", False)
            if packed_kv not in ((), (is_packed,)):
                raise UsageError(f"packed_kv is {is_packed} in {op}")
            for dtype in dtypes or (case.dtype,):
                yield op, labelled(edited(case, dtype=dtype), label)


def _first_in_use(name: str, swept: tuple[Any, ...]) -> Any:
    return next((value for value in swept if not is_off(name, value)), None)


def _with_plain_defaults(operator: Operator, options: Sweep, *, is_named: bool) -> Operator:
    """Drops the operator's default shapes, so that a file means the same on every machine."""
    defaults: dict[str, Any] = {"batch": 1}
    needed = {"n_heads": ["n_heads"], "d_head": ["d_head"]}
    if operator.name == LINEAR_OP:
        needed["variant"] = ["variant"]
    if operator.name == "decoding_attention":
        defaults |= {"seq_len": 1, "seq_len_kv": 1, "causal": is_named}
        needed["seq_len_kv"] = ["seq_len_kv", "kv_lens"]
    else:
        needed["seq_len"] = ["seq_len", "q_lens", "kv_lens", "doc_lens", "tree"]
    for name, spellings in needed.items():
        if name in operator.options and not any(spelling in options for spelling in spellings):
            raise UsageError(f"{name} is missing: give it in the file, or as {OPTIONS[name].flag}")
    own = {name: value for name, value in operator.defaults.items() if name not in OPTIONS}
    defaults = {name: value for name, value in defaults.items() if name in operator.options}
    return replace(operator, defaults=own | defaults, cpu_defaults={})
