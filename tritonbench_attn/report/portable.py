"""Makes results' paths start at the top of the checkout, for reports that leave the machine."""

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import Row

T = TypeVar("T")
_FIELDS_WITH_PATHS = (
    *("repro", "reason", "accuracy", "warnings", "exception"),
    *("raised_at", "raced_at", "steered_to", "undefined_loads", "unchecked"),
)


def portable_run(run: Run) -> Run:
    if not run.environment.get("roots"):  # it is from a release that did not record them
        return run
    shorten = shortener(run.environment)
    header = shorten(run.header)
    header["environment"].pop("roots")
    rows = [_portable_row(row, shorten) for row in run.rows]
    return dataclasses.replace(
        run, header=header, rows=rows, coverage=shorten(run.coverage), end=shorten(run.end)
    )


def _portable_row(row: Row, shorten: Callable[[Any], Any]) -> Row:
    fields = {name: shorten(getattr(row, name)) for name in _FIELDS_WITH_PATHS}
    return dataclasses.replace(row, **fields)


def shortener(environment: Environment) -> Callable[[T], T]:
    """Returns a function that drops the checkout's own path from each text inside a value."""
    spellings = set()
    for root in environment.get("roots", ()):
        for text in (root, json.dumps(root)[1:-1]):  # the latter is how --case holds it
            spellings |= {text, text.replace("'", "'\"'\"'")}  # and this, a quoted word
    prefixes = sorted((text for text in spellings if text.strip("/")), key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w./~-])(?:{'|'.join(map(re.escape, prefixes))})/(-?)")

    def shorten(value: Any) -> Any:
        if isinstance(value, str) and prefixes:
            return pattern.sub(lambda found: "./-" if found[1] else "", value)
        if isinstance(value, dict):
            return {key: shorten(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shorten(item) for item in value]
        return value

    return shorten
