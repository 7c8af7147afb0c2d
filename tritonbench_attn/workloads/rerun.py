"""The flags that rebuild one problem, for the commands that rows offer."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, cast

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common.cases import DEFAULT_SIZES
from tritonbench_attn.families.softmax.case import FEATURES, Case
from tritonbench_attn.problem import BaseCase, Problem, Source, edited
from tritonbench_attn.user_code.loading import absolute, portable_location, split_spec
from tritonbench_attn.workloads import lengths
from tritonbench_attn.workloads.case_options import OPTIONS
from tritonbench_attn.workloads.expand import expand
from tritonbench_attn.workloads.operator import OPERATORS, Operator

_LINEAR_SWITCHES = ("initial_state", "padding")  # which are off when they are False or 0


def problem_flags(problem: Problem) -> list[str]:
    """Returns flags that give exactly this problem, on any device and from any folder."""
    return [*case_flags(problem.op, problem.case), "--mode", problem.mode.value]


def case_flags(op: str, case: BaseCase) -> list[str]:
    return ["--op", op, *_case_flags(OPERATORS.get(op), case), "--dtype", case.dtype]


def with_whole_paths(problem: Problem) -> Problem:
    """Makes a problem's paths absolute, so that both revisions find the same files."""
    case = problem.case
    sources: dict[str, Any] = {}
    for name, source in vars(case).items():
        if isinstance(source, Source):
            location, function = split_spec(source.location)
            whole = f"{location if name == 'capture' else portable_location(location)}:{function}"
            sources[name] = Source(absolute(whole), source.digest)
    return dataclasses.replace(problem, case=dataclasses.replace(cast(Any, case), **sources))


def _case_flags(operator: Operator | None, case: BaseCase) -> list[str]:
    if isinstance(case, Case) and case.capture:
        return _pair("--inputs", absolute(case.capture.location))
    if operator and _rebuilds(operator, options := _options(operator, case), case):
        return [part for name, value in options.items() for part in _spelt(name, value)]
    return whole_case_flags(case)


def whole_case_flags(case: BaseCase) -> list[str]:
    stored = {name: value for name, value in case.to_dict().items() if value is not None}
    for source in (value for value in stored.values() if isinstance(value, dict)):
        source["location"] = absolute(source["location"])
    return ["--case", json.dumps(stored, separators=(",", ":"))]


def _options(operator: Operator, case: BaseCase) -> dict[str, Any]:
    """Returns the case's fields, but for those that go without saying."""
    has_default = {*operator.defaults, *operator.cpu_defaults}
    options = {}
    for name in OPTIONS:
        value = getattr(case, name, None)
        if name in DEFAULT_SIZES:
            is_implied = value == getattr(case, DEFAULT_SIZES[name]) and name not in has_default
            is_implied &= name != "seq_len_kv" or getattr(case, "kv_lens", None) is None
        elif name in _LINEAR_SWITCHES or (name in FEATURES and FEATURES[name].off is not None):
            is_implied = not value and name not in has_default
        else:
            is_implied = value is None
        if not is_implied:
            options[name] = value
    if isinstance(case, Case) and case.packed_kv and case.q_lens == case.kv_lens:
        del options["kv_lens"], options["seq_len_kv"]
    return options


def _rebuilds(operator: Operator, options: dict[str, Any], case: BaseCase) -> bool:
    if any(isinstance(v, tuple) and name != "window" and not any(v) for name, v in options.items()):
        return False  # a flag refuses lengths that are all 0
    sweep = {name: (value,) for name, value in options.items()}
    try:
        return all(
            [edited(c, dtype=case.dtype) for c in expand(operator, sweep, on_cpu=on_cpu)] == [case]
            for on_cpu in (True, False)
        )
    except UsageError:
        return False


def _spelt(name: str, value: Any) -> Iterator[str]:
    flag = OPTIONS[name].flag
    if isinstance(value, bool):
        yield flag if value else f"--no-{flag[2:]}"
    elif name == "window":
        yield f"{flag}={value[0]},{value[1]}"
    elif isinstance(value, tuple):
        yield from (flag, lengths.show(value))
    else:
        yield from _pair(
            flag, absolute(value.location) if isinstance(value, Source) else str(value)
        )


def _pair(flag: str, text: str) -> list[str]:
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]
