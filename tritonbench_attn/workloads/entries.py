"""A row of a shape file, or an entry of a suite: options, read from text."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, at
from tritonbench_attn.parsing import values
from tritonbench_attn.parsing.documents import Node
from tritonbench_attn.workloads.case_options import (
    OPTIONAL_FEATURES,
    OPTIONS,
    known_key,
    normalized,
)
from tritonbench_attn.workloads.expand import FUNCTIONS, check_case_count
from tritonbench_attn.workloads.lengths import Tally

_BLANKS = {"", "~", "null", "none"}
# What a file may hold beside the options.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "op": str.strip,
    "dtype": values.dtype,
    "label": lambda text: " ".join(text.split()),
    "mode": values.mode,
    "model": str.strip,
    "packed_kv": values.boolean,
}


@dataclass
class Entry:
    place: str
    given: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the values to sweep
    blanks: set[str] = field(default_factory=set)  # the keys that it names without a value

    def take(self, name: str) -> tuple[Any, ...]:
        return self.given.pop(name, ())


class EntryReader:
    """Reads the entries of one file, which may hold the options and `other_keys`."""

    def __init__(self, path: Path, other_keys: tuple[str, ...]) -> None:
        self.other_keys = other_keys
        self._folder = path.parent
        self._tally = Tally()

    def parse(self, name: str, text: str) -> tuple[Any, ...]:
        """Returns the one value in `text`, or none if it is blank."""
        word = values.word(text)
        is_plain_cache = name == "kv_dtype" and word == "none"  # which overrides a model's own
        if word in _BLANKS and not is_plain_cache:
            return ()
        return (self._value(name, text),)

    def from_nodes(self, cases: Node) -> list[Entry]:
        if not isinstance(cases.value, list):
            raise UsageError(f"{cases.place}: expected a list of cases")
        check_case_count(len(cases.value))
        return [self.from_node(node) for node in cases.value]

    def from_node(self, node: Node) -> Entry:
        if not isinstance(node.value, dict):
            raise UsageError(
                f"{node.place}: expected a case, such as {{batch: 1, n_heads: 8, ...}}"
            )
        entry, seen = Entry(f"line {node.line}"), set()
        for key, child in node.value.items():
            with at(node.key_place(key)):
                name = known_key(key, "field", self.other_keys)
                if name in seen:
                    raise UsageError(f"{name} is given twice")
            seen.add(name)
            with at(f"{child.place}: {name}"):
                if swept := self._sweep(name, child):
                    entry.given[name] = swept
                else:
                    entry.blanks.add(name)
        return entry

    def _sweep(self, name: str, node: Node) -> tuple[Any, ...]:
        if isinstance(node.value, str):
            return self.parse(name, node.value)
        if isinstance(node.value, dict) or not node.value:
            raise UsageError("expected a value, or a list of one or more values")
        return tuple(self._value(name, text) for text in _listed_values(name, node.value))

    def _value(self, name: str, text: str) -> Any:
        value = OPTIONS[name].parse(text) if name in OPTIONS else _PARSERS[name](text)
        if name.endswith("_lens") and isinstance(value, tuple):
            self._tally.add(value)
        if value and name in (*FUNCTIONS, "model"):
            return self._beside_the_file(value)
        return value

    def _beside_the_file(self, spec: str) -> str:
        """Resolves a relative path from the folder of the file that holds it."""
        path = self._folder / (spec.rpartition(":")[0] or spec)
        return str(self._folder / spec) if os.path.exists(path) else spec


def sections(node: Node) -> dict[str, Node]:
    """Returns a mapping's entries, with each key in its one spelling."""
    if not isinstance(node.value, dict):
        return {}
    found = {normalized(key): child for key, child in node.value.items()}
    if len(found) < len(node.value):
        raise UsageError(f"{node.place}: a key is given twice, in two spellings")
    return found


def _listed_values(name: str, items: list[Node]) -> list[str]:
    """Gives the text of each value to sweep. A list may also be the parts of one value."""
    texts = [_item_text(name, item) for item in items]
    if name == "window":
        is_one_value = all(re.fullmatch(r"\s*-?[\d.]+\s*", text) for text in texts)
    else:
        is_one_value = name in OPTIONS and not OPTIONS[name].is_swept and name not in FUNCTIONS
    return [",".join(texts)] if is_one_value else texts


def _item_text(name: str, item: Node) -> str:
    if name == "window" and isinstance(item.value, list):
        return ",".join(_item_text(name, side) for side in item.value)
    if not isinstance(item.value, str):
        raise UsageError("expected a value or a flat list; give each nested list its own case")
    if values.word(item.value) not in _BLANKS:
        return item.value
    if name not in OPTIONAL_FEATURES:
        raise UsageError(f"its list cannot hold {item.value!r}; give that case on its own")
    return "none"
