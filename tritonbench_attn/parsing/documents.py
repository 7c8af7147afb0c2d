"""Reads users' text, YAML and JSON within limits, keeping each value's place for messages."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tritonbench_attn.errors import UsageError
from tritonbench_attn.parsing.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES
from tritonbench_attn.parsing.values import quoted

_NOT_TEXT = "it is not a text file; save a workbook as CSV"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Node:
    """A value and its place. Scalars stay text, as YAML would read 010 as 8, and 1:30 as 90."""

    value: "str | list[Node] | dict[str, Node]"
    line: int
    column: int
    size: int = 1  # the values within, with aliases written out
    keys: "dict[str, Node] | None" = None  # of a mapping, as they were written

    def key_place(self, key: str) -> str:
        return (self.keys or {}).get(key, self).place

    @property
    def place(self) -> str:
        return f"line {self.line}, column {self.column}"


def user_path(text: str) -> Path:
    """Returns a path that can be looked at without an error, though it may not exist."""
    path = Path(os.path.expanduser(text))
    try:
        path.exists()
    except OSError as error:
        raise UsageError(f"cannot read {quoted(text)}: {error.strerror}") from error
    return path


def read_text(path: Path) -> str:
    """Reads a user's file: UTF-8, UTF-16, or cp1252, which is how Excel saves on Windows."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = _decode(data)
    if "\0" in text:
        raise UsageError(_NOT_TEXT)
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _decode(data: bytes) -> str:
    try:
        import ftfy  # only here, so that all else runs on a GPU image that lacks it
    except ImportError as error:
        raise UsageError("reading it needs ftfy: run `pip install ftfy`") from error
    try:
        text, _ = ftfy.guess_bytes(data)
    except UnicodeDecodeError as error:
        raise UsageError(_NOT_TEXT) from error
    return text.removeprefix("\ufeff")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno}, column {error.colno}: {error.msg}") from error
    except RecursionError:
        raise UsageError(f"it nests more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise UsageError(str(error)) from error


def parse_tree(text: str) -> Node:
    """Parses YAML, which includes JSON."""
    if text.lstrip().startswith(("[", "{")):
        # The two things that JSON allows and YAML parsers do not: tabs, and surrogate pairs.
        text = re.sub(
            r"(?i)(?<!\\)\\ud[89ab]..\\ud[c-f]..",
            lambda pair: str(parse_json(f'"{pair[0]}"')),
            text.replace("\t", " "),
        )
    try:
        events = yaml.parse(text, _LOADER)
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = [_Builder(events).node(event, 0) for event in starts]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.YAMLError as error:
        raise UsageError(" ".join(str(error).split())) from None
    documents = [document for document in documents if document.value != ""]
    if len(documents) > 1:
        raise UsageError(f"{documents[1].place}: a second document; put all cases in one list")
    if not documents:
        raise UsageError("it is empty")
    return documents[0]


def _syntax_error(error: Any, text: str) -> UsageError:
    mark = error.problem_mark
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    place = f"line {mark.line + 1}, column {mark.column + 1}"
    hint = "; quote text that starts with *" if "alias" in str(error.context) else ""
    return UsageError(f"{place}: {error.problem}, in {quoted(line)}{hint}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise UsageError(f"{key[:60]!r} is given twice")
        found[key] = value
    return found


class _Builder:
    """Builds nodes from YAML's events, so that it can stop at a limit before the file's end."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}

    def node(self, event: Any, depth: int) -> Node:
        node = Node("", event.start_mark.line + 1, event.start_mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                hint = "quote text that starts with *"
                raise UsageError(f"{node.place}: *{event.anchor} names no earlier anchor; {hint}")
            return self._anchors[event.anchor]
        if depth > MAX_DEPTH:
            raise UsageError(f"{node.place}: it nests more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.ScalarEvent):
            node.value, node.size = event.value, 1 + len(event.value) // 64
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self._children(node, depth))
        else:
            node.value, node.keys = self._mapping(self._children(node, depth))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, parent: Node, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self.node(event, depth + 1)
            parent.size += child.size
            if parent.size > MAX_VALUES:
                raise UsageError(
                    f"{parent.place}: with its aliases written out, this holds more than the "
                    f"limit of {MAX_VALUES:,} values"
                )
            yield child

    def _mapping(self, children: Iterator[Node]) -> tuple[dict[str, Node], dict[str, Node]]:
        own: dict[str, Node] = {}
        keys: dict[str, Node] = {}
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise UsageError(f"{key.place}: a key must be a name")
            if key.value in own:
                raise UsageError(f"{key.place}: {key.value[:60]!r} is given twice")
            own[key.value], keys[key.value] = value, key
        if merge := own.pop("<<", None):
            for base in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(base.value, dict):
                    raise UsageError(f"{base.place}: << merges mappings only")
                own = base.value | own
        return own, keys
