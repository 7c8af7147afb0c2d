"""Turns names and values into flags, for Python's keywords and for the keys of pyproject.toml."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tritonbench_attn.config import Config
from tritonbench_attn.errors import UsageError
from tritonbench_attn.options import Flags, Option, dashed, flags_of, options_of
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.workloads.case_options import CASE_FLAGS, NEGATED_FLAG, flag_of
from tritonbench_attn.workloads.workload import Workload


def flags_from(kind: type[Config], keywords: Mapping[str, Any]) -> Flags:
    flags: Flags = {}
    for name, value in keywords.items():
        flag, declared = flag_named(kind, name), _option_named(kind, name)
        if value is True:
            flags[flag] = []
        elif value is False and dashed(f"no_{name}") == NEGATED_FLAG:
            flags[NEGATED_FLAG] = []
        elif value is not None and value is not False and (texts := _texts(name, value)):
            is_repeatable = declared is not None and declared.adds_up
            flags.setdefault(flag, []).extend(texts if is_repeatable else [",".join(texts)])
    return flags


def flag_named(kind: type[Config], name: str) -> str:
    """Returns the flag for a name, which is spelt as that flag or as its option's field."""
    declared = _option_named(kind, name)
    return declared.flag if declared else flag_of(name.replace("-", "_"))


def spellings(kind: type[Config]) -> list[str]:
    """Lists every flag that a config is made of."""
    return [*flags_of(options_of(kind)), *flags_of(options_of(Workload)), *CASE_FLAGS]


def _option_named(kind: type[Config], name: str) -> Option | None:
    declared = options_of(kind) | options_of(Workload)
    by_flag = {flag: each for each in declared.values() for flag in (each.flag, *each.aliases)}
    return declared.get(name.replace("-", "_")) or by_flag.get(dashed(name))


def _texts(name: str, value: object) -> list[str]:
    """Spells each of a keyword's values. An empty list stands for the default."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [_text(value)]
    values = list(value)
    if not values and not isinstance(value, list | tuple):
        raise UsageError(f"{name} is empty: a generator gives its values only once")
    return [_text(each) for each in values]


def _text(value: object) -> str:
    if isinstance(value, BaseCase):
        value = value.to_dict()
    return json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)
