"""Brings what earlier releases stored up to today's records. Only the reader calls this.

It is the one place that knows older forms, and so the one place that reads meaning out of our own
sentences.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.records import FILE, Code, Header, Method, Pairing, merged_code
from tritonbench_attn.results.row import Row

_DIGEST_OF = "digest of "
_SEPARATOR = "; "
_THRESHOLD = 5.0  # of --against, in percent
# The keys of `details` that were ours, with the type that we gave each.
_OF_ANY_ROW = {
    "interpreted": bool,
    "resumed": bool,
    "answer_digest": str,
    "unchecked": str,
    "autotuned": str,
    "left_out": str,
}
_OF_A_TRIAL = {
    "trial": int,
    "declined": str,
    "levels": str,
    "undefined_loads": str,
    "raised_at": str,
    "waived": str,
}
# How each kind of skip was worded. The first that matches counts.
_SKIPS = {
    "the virtual GPU runs no machine code": Stop.MACHINE_CODE,
    "Triton's interpreter cannot run it": Stop.INTERPRETER_LIMIT,
    "it asks for CUDA": Stop.ASKS_FOR_CUDA,
    "NotImplementedError": Stop.REFUSED,
    "fwd_only: ": Stop.FWD_ONLY,
    "runs on cuda, not on cpu": Stop.CUDA_ONLY,
    "does not claim": Stop.UNCLAIMED,
    "runs only cases with": Stop.NEEDS_FEATURE,
    "not checked: ": Stop.COULD_NOT_FAIL,
}
_BY_STATUS = {
    "skipped": Stop.LIMIT,
    "oom": Stop.OUT_OF_MEMORY,
    "error": Stop.RAISED,
    "crash": Stop.CRASHED,
    "timeout": Stop.TIMED_OUT,
}


def is_older(stored_row: Mapping[str, Any]) -> bool:
    """Whether a row was stored before our own keys left `details`. Today's always have this."""
    return "interpreted" not in stored_row


def of_row(row: Row) -> Row:
    """Moves our own keys out of `details`, and works out the fields that did not exist."""
    details = dict(row.details or {})
    ours = _OF_ANY_ROW | _OF_A_TRIAL if row.probe else _OF_ANY_ROW
    fields = {
        name: _field(name, details.pop(name))
        for name, kind in ours.items()
        if type(details.get(name)) is kind
    }
    accuracy = row.accuracy
    if accuracy and "checked" in accuracy:
        accuracy = accuracy | {"is_whole": accuracy["checked"] == "all heads"}
    return dataclasses.replace(
        row, details=details or None, stop=row.stop or _stop_of(row), accuracy=accuracy, **fields
    )


def _field(name: str, value: Any) -> Any:
    """Takes apart the lists that were stored as one string."""
    match name:
        case "autotuned" | "undefined_loads":
            return value.split(_SEPARATOR)
        case "left_out":
            return _pairs(value, " ")
        case "levels":
            return _pairs(value, ": ")
    return value


def _pairs(text: str, between: str) -> dict[str, str]:
    parts = (item.partition(between) for item in text.split(_SEPARATOR))
    return {key: value for key, _, value in parts}


def _stop_of(row: Row) -> Stop | None:
    if row.status == "skipped":
        for wording, stop in _SKIPS.items():
            if wording in (row.reason or ""):
                return stop
    return _BY_STATUS.get(row.status)


def of_run(header: Header, code: Code, rows: Sequence[Row]) -> tuple[Header, Code]:
    """Returns a run's header and code, with its seed and its files' digests where they now are."""
    method = _renamed(header.get("method", {}))
    if "seed" not in method:
        method["seed"] = _seed_in(header.get("command", []))
    for key in [key for key in method if key.startswith(_DIGEST_OF)]:
        location, digest = key.removeprefix(_DIGEST_OF), str(method.pop(key))
        is_recorded = any(parts.get(FILE) == digest for parts in code.values())
        if not is_recorded:
            owners = _backends_from(location, rows) or [location]
            code = merged_code([{owner: {FILE: digest} for owner in owners}, code])
    if "against" in method and "against" not in header:
        header = header | {"against": _pairing(str(method["against"]), header, rows)}
    return header | {"method": method}, code


def _pairing(commit: str, header: Header, rows: Sequence[Row]) -> Pairing:
    """Finds what `run --against` compared, from the names NAME@REF and from its command."""
    names = [row.backend.partition("@") for row in rows if "@" in row.backend]
    command = "\0".join(header.get("command", []))
    given = re.findall(r"(?:^|\0)--max-slowdown[=\0](\d{1,9}(?:\.\d+)?)", command)
    return {
        "revision": names[0][2] if names else commit[:10],
        "commit": commit,
        "threshold": float(given[-1]) if given else _THRESHOLD,
        "olds": {name: f"{name}@{revision}" for name, _, revision in names},
    }


def _renamed(stored: Method) -> Method:
    """Gives each choice the name and the form of today's option."""
    method = dict(stored)
    for old, opposite in (("cold_cache", "warm_cache"), ("check", "no_check")):
        if old in method:
            method[opposite] = not method.pop(old)
    match method.pop("tolerance", None):
        case [rtol, atol]:
            method |= {"rtol": rtol or None, "atol": atol or None}
    if "config" in method:
        method["configs"] = list(str(method.pop("config")).split())
    if method.pop("TRITONBENCH_ATTN_MAX_AUTOTUNE", None):
        method["max_autotune"] = True
    return method


def _seed_in(command: Sequence[str]) -> int:
    """Finds the seed in a command, the only place where the first release's `check` kept it."""
    given = re.findall(r"(?:^|\0)--seed[=\0](\d{1,10})", "\0".join(command))
    return int(given[-1]) if given else 0


def _backends_from(location: str, rows: Sequence[Row]) -> list[str]:
    """Finds the backends of a file from their reruns, as the first release did not list them."""
    loads_it = re.compile(rf"[/= ']{re.escape(Path(location).name)}[:' ]")
    return list(dict.fromkeys(row.backend for row in rows if loads_it.search(row.repro or "")))
