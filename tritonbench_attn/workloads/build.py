"""From a workload to its problems.

Modules that need torch are imported where they are used, so that any process can import this one.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tritonbench_attn.errors import UsageError, at
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.parsing.documents import parse_json
from tritonbench_attn.problem import BaseCase, Mode, Problem, edited
from tritonbench_attn.workloads.case_options import flag_of
from tritonbench_attn.workloads.expand import (
    check_case_count,
    expand,
    labelled,
    operator_for,
    stored_case,
)
from tritonbench_attn.workloads.from_models import model_cases
from tritonbench_attn.workloads.lengths import Tally
from tritonbench_attn.workloads.operator import find_operator
from tritonbench_attn.workloads.shapes import shape_cases
from tritonbench_attn.workloads.suites import suite_workloads
from tritonbench_attn.workloads.workload import Workload

_log = logging.getLogger(__name__)


def build_problems(workload: Workload, *, on_cpu: bool) -> list[Problem]:
    """Returns each problem once, in a fixed order. Plugins must have been loaded."""
    for op in workload.ops:
        find_operator(op)
    problems = _distinct(_problems(workload, on_cpu))
    if not problems:
        raise UsageError("these flags give no cases")
    problems = _without_undefined_backward(_chosen(problems, workload))
    for case in dict.fromkeys(problem.case for problem in problems):
        if isinstance(case, Case) and (case.mask_mod or case.score_mod):
            from tritonbench_attn.workloads.user_functions import check_functions

            check_functions(case, on_cpu=on_cpu)
    return problems


def _problems(workload: Workload, on_cpu: bool) -> Iterator[Problem]:
    for op, case in _cases(workload, on_cpu):
        allowed = find_operator(op).dtypes
        for dtype in workload.dtypes or (case.dtype,):
            if dtype not in allowed:
                raise UsageError(f"{op} runs in {' or '.join(allowed)}, not in {dtype}")
            typed = edited(case, dtype=dtype)
            yield from (Problem(op, typed, mode) for mode in workload.modes or (Mode.FWD,))
    for suite in workload.suites:
        for place, label, entry in suite_workloads(suite, workload):
            with at(place):
                for problem in _problems(entry, on_cpu):
                    yield replace(problem, case=labelled(problem.case, label))


def _cases(workload: Workload, on_cpu: bool) -> Iterator[tuple[str, BaseCase]]:
    for op in workload.operators:
        operator = find_operator(op)
        for model in workload.models:
            yield from model_cases(model, operator, workload, on_cpu=on_cpu)
        if not workload.has_source:
            yield from ((op, case) for case in expand(operator, workload.options, on_cpu=on_cpu))
    for file in workload.shapes:
        yield from shape_cases(file, workload, on_cpu=on_cpu)
    for case in _whole_cases(workload):
        for op in workload.ops or (operator_for(case.to_dict()),):
            yield op, case


def _whole_cases(workload: Workload) -> Iterator[BaseCase]:
    """Yields the cases of --inputs and --case, which leave nothing for other flags to set."""
    if not (workload.inputs or workload.cases):
        return
    from tritonbench_attn.workloads.capture_file import captured_cases

    # A rerun keeps --variant beside --case, as it decides which trials a kernel gets.
    if others := [name for name in workload.options if name != "variant" or workload.inputs]:
        source = "--inputs" if workload.inputs else "--case"
        flag = flag_of(others[0])
        raise UsageError(f"{flag} conflicts with {source}, which fixes the whole case")
    for spec in workload.inputs:
        yield from captured_cases(spec, workload.dtypes)
    for text in workload.cases:
        with at("--case"):
            case = stored_case(parse_json(text))
            if workload.variants and case.to_dict().get("variant") not in workload.variants:
                raise UsageError("it is not of the variant that --variant gives")
            if isinstance(case, Case) and case.capture:
                recorded = captured_cases(case.capture.location, workload.dtypes or (case.dtype,))
                if [replace(call, dtype=case.dtype) for call in recorded] != [case]:
                    raise UsageError(f"{case.capture.location} does not hold this case")
        yield case


def _distinct(problems: Iterable[Problem]) -> list[Problem]:
    found: dict[Problem, None] = {}
    tally = Tally()
    for count, problem in enumerate(problems, 1):
        check_case_count(count)
        if isinstance(problem.case, Case):
            tally.add(problem.case.q_lens, problem.case.kv_lens, problem.case.doc_lens)
        elif isinstance(problem.case, LinearCase):
            tally.add(problem.case.q_lens)
        found.setdefault(problem)
    return list(found)


def _chosen(problems: list[Problem], workload: Workload) -> list[Problem]:
    """Applies --input-id and --num-inputs, which count each operator's cases from 0."""
    ids = workload.input_ids or (0,)
    kept = set()
    for op in dict.fromkeys(problem.op for problem in problems):
        cases = list(dict.fromkeys(problem.case for problem in problems if problem.op == op))
        if max(ids) >= len(cases):
            raise UsageError(f"--input-id {max(ids)}: {op} has inputs 0 to {len(cases) - 1} here")
        cases = cases[ids[0] :] if len(ids) == 1 else [cases[index] for index in ids]
        kept |= {(op, case) for case in cases[: workload.num_inputs]}
    return [problem for problem in problems if (problem.op, problem.case) in kept]


def _without_undefined_backward(problems: list[Problem]) -> list[Problem]:
    kept = [p for p in problems if p.case.has_backward or not p.mode.has_backward]
    lacking = [p.case for p in problems if not p.case.has_backward]
    if any(isinstance(case, LinearCase) for case in lacking):
        what, instead = "a pool of states", "--initial-state without a pool"
    elif any(case.dtype != "fp8" for case in lacking):
        what, instead = "a quantised cache", "--kv-dtype none"
    else:
        what, instead = "fp8", "another dtype"
    if not kept:
        raise UsageError(f"{what} has no backward: use --mode fwd, or {instead}")
    if left_out := len(problems) - len(kept):
        _log.warning("%s has no backward: %d of its problems are left out", what, left_out)
    return kept
