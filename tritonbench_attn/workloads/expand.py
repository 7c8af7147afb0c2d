"""From an operator and its options to cases."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tritonbench_attn.errors import UsageError, at, summarize, unknown
from tritonbench_attn.families.linear.case import FIXED_FIELDS, LINEAR_OP, LinearCase
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.rules import tree_nodes
from tritonbench_attn.family import read_case
from tritonbench_attn.parsing.limits import MAX_CASES
from tritonbench_attn.problem import BaseCase, CaseT, edited
from tritonbench_attn.user_code.loading import function_source
from tritonbench_attn.workloads.case_options import GROUPS, LINEAR_ONLY, flag_of
from tritonbench_attn.workloads.lengths import Distribution, check_count
from tritonbench_attn.workloads.operator import OPERATORS, Operator
from tritonbench_attn.workloads.workload import Sweep

FUNCTIONS = ("mask_mod", "score_mod")
_FLEX_ONLY = {option.name for option in GROUPS["flex_attention"]}


def expand(operator: Operator, given: Sweep, *, on_cpu: bool) -> Iterator[BaseCase]:
    """Yields the operator's cases for every combination of the given values and its defaults."""
    _require_taken(operator, given)
    sweep = {**_defaults(operator, given, on_cpu), **given}
    if missing := [name for name in operator.required if name not in sweep]:
        raise UsageError(f"{operator.name} needs {flag_of(missing[0])}")
    check_case_count(math.prod(map(len, sweep.values())))
    for name in FUNCTIONS:
        if name in sweep:
            with at(flag_of(name)):
                sweep[name] = tuple(
                    function_source(spec) if isinstance(spec, str) else spec for spec in sweep[name]
                )
    # The order of cases must not depend on the order in which flags were typed.
    names = sorted(sweep, key=operator.options.index)
    for combination in itertools.product(*(sweep[name] for name in names)):
        keywords = dict(zip(names, combination, strict=True))
        yield from _call(operator, _with_lengths_drawn(keywords))


def check_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise UsageError(f"this asks for {count:,} or more cases; the limit is {MAX_CASES:,}")


def operator_for(fields: Mapping[str, Any]) -> str:
    """Returns the built-in operator that a case's fields, or a row's options, belong to."""
    used = {name for name, value in fields.items() if not is_off(name, value)}
    if used & LINEAR_ONLY:
        return LINEAR_OP
    is_step = bool(used & {"q_lens", "tree"}) or fields.get("seq_len") in range(1, 17)
    has_cache = "kv_lens" in used and is_step
    if "packed_kv" in used or ("q_lens" in used and "kv_lens" not in used):
        return "varlen_attention"
    if used & _FLEX_ONLY:
        return "flex_attention"
    if used & {"page_size", "max_len_kv"} or (has_cache and "dropout" not in used):
        return "decoding_attention"
    options = used - {"dtype", "label", "capture"}
    if fields.get("dtype") == "fp8" and options.issubset(OPERATORS["fp8_attention"].options):
        return "fp8_attention"
    return "flash_attention"


def is_off(name: str, value: object) -> bool:
    """Whether this is how a feature is switched off, as in a column that serves other rows."""
    return (
        value is False
        or value is None
        or (value == 0 and name in ("dropout", "page_size", "padding"))
    )


def labelled(case: CaseT, label: str | None) -> CaseT:
    parts = [part for part in (label, case.label) if part]
    return edited(case, label=", ".join(parts)) if label else case


def merged(fixed: Sweep, flags: Sweep, source: str) -> Sweep:
    """Joins what a model or a file fixes with the flags, which may not contradict it."""
    for name, swept in fixed.items():
        if flags.get(name, swept) != swept:
            value = ", ".join(map(str, swept))[:60]
            raise UsageError(f"{flag_of(name)} conflicts with {source}, whose {name} is {value}")
    return {**flags, **fixed}


def _require_taken(operator: Operator, given: Sweep) -> None:
    for name in given:
        if name not in operator.options:
            takers = [other.name for other in OPERATORS.values() if name in other.options]
            hint = f": use --op {' or '.join(takers)}" if takers else ""
            if not takers and (close := difflib.get_close_matches(name, operator.options, n=1)):
                hint = f". Did you mean {flag_of(close[0])}?"
            raise UsageError(f"{operator.name} does not take {flag_of(name)}{hint}")


def _defaults(operator: Operator, given: Sweep, on_cpu: bool) -> dict[str, tuple[Any, ...]]:
    """Returns the operator's defaults, with the sizes that given lengths or a tree decide."""
    declared = {**operator.defaults, **(operator.cpu_defaults if on_cpu else {})}
    sweep = {n: tuple(v) if isinstance(v, list) else (v,) for n, v in declared.items()}
    listed = {
        name: lens
        for name in ("kv_lens", "q_lens", "doc_lens")
        if isinstance(lens := given.get(name, (None,))[0], tuple)
    }
    for name, lens in listed.items():
        if name == "doc_lens":
            sweep["seq_len"] = (sum(lens),)
        else:
            bound = "seq_len_kv" if name == "kv_lens" and "seq_len_kv" in sweep else "seq_len"
            sweep |= {"batch": (len(lens),), bound: (max(lens),)}
    if "tree" in given:
        sweep["seq_len"] = (tree_nodes(given["tree"][0]),)
    if "max_len_kv" in sweep and (
        "kv_lens" in given or max(given.get("seq_len_kv", (0,))) > min(sweep["max_len_kv"])
    ):
        del sweep["max_len_kv"]
    return {name: values for name, values in sweep.items() if name in operator.options}


def _with_lengths_drawn(keywords: dict[str, Any]) -> dict[str, Any]:
    for name, bound in (("q_lens", "seq_len"), ("kv_lens", "seq_len_kv")):
        if isinstance(distribution := keywords.get(name), Distribution):
            batch, longest = keywords.get("batch"), keywords.get(bound) or keywords.get("seq_len")
            with at(flag_of(name)):
                if not batch or not longest:
                    raise UsageError(f"a distribution needs --batch and {flag_of(bound)}")
                keywords[name] = distribution.draw(batch, longest)
    return keywords


def _call(operator: Operator, keywords: dict[str, Any]) -> list[BaseCase]:
    if "q_lens" in operator.options:  # it lists a length for each sequence
        check_count(keywords.get("batch", 0))
    try:
        cases = list(itertools.islice(operator.function(**keywords), MAX_CASES + 1))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the operator {operator.name} failed: {summarize(error)}") from error
    if not all(isinstance(case, BaseCase) for case in cases):
        raise UsageError(f"the operator {operator.name} must yield Cases")
    return cases


def stored_case(stored: Any) -> BaseCase:
    """Reads a case that will be run, and so refuses any field that this release would ignore."""
    if not isinstance(stored, dict):
        raise UsageError("expected an object with the case's fields")
    known = [field.name for field in dataclasses.fields(Case)]
    if "variant" in stored:
        known = [*(field.name for field in dataclasses.fields(LinearCase)), *FIXED_FIELDS]
    for name, value in stored.items():
        if name not in known:
            raise unknown("field", name[:60], known)
        if value == []:
            raise UsageError(f"{name} cannot be empty")
    return read_case(stored)
