"""tritonbench's YAML run config: a map of benchmark names to commands."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from tritonbench_attn.errors import UsageError, at, unknown
from tritonbench_attn.parsing import values
from tritonbench_attn.parsing.documents import Node, parse_tree, read_text

_KEYS = ("op", "args", "envs", "disabled")


@dataclass(frozen=True)
class Benchmark:
    name: str
    arguments: list[str]  # of `run`
    environ: dict[str, str]


def read_run_config(path: Path) -> list[Benchmark]:
    with at(str(path)):
        entries = _mapping(parse_tree(read_text(path)), "benchmark names to their settings")
        common = _words(entries.pop("common_args", None))
        found = [_benchmark(name, node, common) for name, node in entries.items()]
        if not any(found):
            raise UsageError("it has no enabled benchmark")
    return [benchmark for benchmark in found if benchmark]


def _benchmark(name: str, node: Node, common: list[str]) -> Benchmark | None:
    fields = _mapping(node, ", ".join(_KEYS))
    for key, value in fields.items():
        if key not in _KEYS:
            raise UsageError(f"{value.place}: {unknown('key', key, _KEYS)}")
    if "disabled" in fields:
        text = _text(fields["disabled"])
        with at(fields["disabled"].place):
            if values.boolean(text):
                return None
    op = ["--op", _text(fields["op"])] if "op" in fields else []
    own = _words(fields.get("args"))
    if not op and not own:
        raise UsageError(f"{node.place}: {name!r} has neither op nor args")
    environ = _variables(fields["envs"]) if "envs" in fields else {}
    if any(not variable or "=" in variable for variable in environ):
        raise UsageError(f"{fields['envs'].place}: that is no variable's name")
    return Benchmark(name, [*op, f"--benchmark-name={name}", *own, *common], environ)


def _variables(node: Node) -> dict[str, str]:
    """Reads `NAME=value` words, as tritonbench does, or a list of them, or a map."""
    if isinstance(node.value, dict):
        return {variable: _text(value) for variable, value in node.value.items()}
    variables = {}
    for item in node.value if isinstance(node.value, list) else [node]:
        for word in _words(item):
            variable, equals, value = word.partition("=")
            if not equals:
                raise UsageError(f"{item.place}: expected NAME=value, not {values.quoted(word)}")
            variables[variable] = value
    return variables


def _mapping(node: Node, of: str) -> dict[str, Node]:
    if node.value == "":
        return {}
    if not isinstance(node.value, dict):
        raise UsageError(f"{node.place}: expected a map of {of}")
    return dict(node.value)


def _text(node: Node) -> str:
    if not isinstance(node.value, str):
        raise UsageError(f"{node.place}: expected one value")
    return node.value


def _words(node: Node | None) -> list[str]:
    text = _text(node) if node else ""
    try:
        return shlex.split(text.replace("\xa0", " "))  # as pasted from a web page
    except ValueError as error:
        raise UsageError(f"{node and node.place}: {error}") from error
