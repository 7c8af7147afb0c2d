"""From a workload to its problems.

Modules that need torch are imported where they are used, so that any process can import this one.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.errors import UsageError, at, summarize
from tritonbench_attn.families.softmax.case import Case, is_quantised
from tritonbench_attn.families.softmax.masks import over_grid
from tritonbench_attn.parsing.documents import parse_json
from tritonbench_attn.problem import Mode
from tritonbench_attn.user_code.loading import function_source, load_function
from tritonbench_attn.workloads.case_options import flag_of
from tritonbench_attn.workloads.expand import check_case_count, expand, labelled, operator_for
from tritonbench_attn.workloads.from_models import model_cases
from tritonbench_attn.workloads.lengths import Tally
from tritonbench_attn.workloads.operator import find_operator
from tritonbench_attn.workloads.shapes import shape_cases
from tritonbench_attn.workloads.stored_case import stored_case
from tritonbench_attn.workloads.suites import suite_workloads
from tritonbench_attn.workloads.workload import DEFAULT_OP, Problem, Workload

_log = logging.getLogger(__name__)


def build_problems(workload: Workload, *, on_cpu: bool) -> list[Problem]:
    """Each problem once, in a fixed order. Plugins must have been loaded."""
    for op in workload.ops:
        find_operator(op)
    problems = _distinct(_problems(workload, on_cpu))
    if not problems:
        raise UsageError("these flags give no cases")
    problems = _without_quantised_backward(_chosen(problems, workload))
    for case in dict.fromkeys(problem.case for problem in problems):
        if case.mask_mod or case.score_mod:
            check_functions(case, on_cpu=on_cpu)
    return problems


def _problems(workload: Workload, on_cpu: bool) -> Iterator[Problem]:
    for op, case in _cases(workload, on_cpu):
        allowed = find_operator(op).dtypes
        for dtype in workload.dtypes or (case.dtype,):
            if dtype not in allowed:
                raise UsageError(f"{op} runs in {' or '.join(allowed)}, not in {dtype}")
            typed = case if dtype == case.dtype else replace(case, dtype=dtype)
            yield from (Problem(op, typed, mode) for mode in workload.modes or (Mode.FWD,))
    for suite in workload.suites:
        for place, label, entry in suite_workloads(suite, workload):
            with at(place):
                for problem in _problems(entry, on_cpu):
                    yield replace(problem, case=labelled(problem.case, label))


def _cases(workload: Workload, on_cpu: bool) -> Iterator[tuple[str, Case]]:
    has_source = workload.shapes or workload.inputs or workload.cases or workload.suites
    for op in workload.ops or (DEFAULT_OP,):
        operator, flags = find_operator(op), workload.options
        for model in workload.models:
            for case in model_cases(model, operator, workload, on_cpu=on_cpu):
                yield op, case
        if not (workload.models or has_source):
            yield from ((op, case) for case in expand(operator, flags, on_cpu=on_cpu))
    for file in workload.shapes:
        yield from shape_cases(file, workload, on_cpu=on_cpu)
    for case in _whole_cases(workload):
        for op in workload.ops or (operator_for(case.to_dict()),):
            yield op, case


def _whole_cases(workload: Workload) -> Iterator[Case]:
    """Those of --inputs and --case, which leave nothing for other flags to set."""
    if not (workload.inputs or workload.cases):
        return
    from tritonbench_attn.workloads.capture_file import captured_cases

    if workload.options:
        source = "--inputs" if workload.inputs else "--case"
        flag = flag_of(next(iter(workload.options)))
        raise UsageError(f"{flag} conflicts with {source}, which fixes the whole case")
    for spec in workload.inputs:
        yield from captured_cases(spec, workload.dtypes)
    for text in workload.cases:
        with at("--case"):
            case = stored_case(parse_json(text))
            if case.capture:
                recorded = captured_cases(case.capture.location, workload.dtypes or (case.dtype,))
                if [replace(call, dtype=case.dtype) for call in recorded] != [case]:
                    raise UsageError(f"{case.capture.location} does not hold this case")
        yield case


def _distinct(problems: Iterable[Problem]) -> list[Problem]:
    found: dict[Problem, None] = {}
    tally = Tally()
    for count, problem in enumerate(problems, 1):
        check_case_count(count)
        tally.add(problem.case.q_lens, problem.case.kv_lens, problem.case.doc_lens)
        found.setdefault(problem)
    return list(found)


def _chosen(problems: list[Problem], workload: Workload) -> list[Problem]:
    """Apply --input-id and --num-inputs, which count each operator's cases from 0."""
    ids, kept = workload.input_ids or (0,), set()
    for op in dict.fromkeys(problem.op for problem in problems):
        cases = list(dict.fromkeys(problem.case for problem in problems if problem.op == op))
        if max(ids) >= len(cases):
            raise UsageError(f"--input-id {max(ids)}: {op} has inputs 0 to {len(cases) - 1} here")
        cases = cases[ids[0] :] if len(ids) == 1 else [cases[index] for index in ids]
        kept |= {(op, case) for case in cases[: workload.num_inputs]}
    return [problem for problem in problems if (problem.op, problem.case) in kept]


def _without_quantised_backward(problems: list[Problem]) -> list[Problem]:
    kept = [p for p in problems if not (is_quantised(p.case) and p.mode.has_backward)]
    if any(problem.case.kv_dtype for problem in problems):
        what, instead = "a quantised cache", "--kv-dtype none"
    else:
        what, instead = "fp8", "another dtype"
    if not kept:
        raise UsageError(f"{what} has no backward: use --mode fwd, or {instead}")
    if left_out := len(problems) - len(kept):
        _log.warning("%s has no backward: %d of its problems are left out", what, left_out)
    return kept


def check_functions(case: Case, *, on_cpu: bool) -> None:
    """Call each at the case's first and last indices, as flex_attention would."""
    on_cpu = on_cpu and not virtual_gpu.architecture()  # it has a CPU's sizes, but CUDA tensors
    device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator(True)
    sizes = (case.batch, case.n_heads, case.seq_len, case.seq_len_kv)
    batches, *grid = (torch.tensor([0, size - 1], device=device) for size in sizes)
    for source, is_score in ((case.mask_mod, False), (case.score_mod, True)):
        if source is None:
            continue
        if function_source(source.location) != source:
            raise UsageError(f"{source.location} has changed since this case was stored")
        kind = (
            "score_mod(score, b, h, q_idx, kv_idx)" if is_score else "mask_mod(b, h, q_idx, kv_idx)"
        )
        function = over_grid(load_function(source.location), takes_score=is_score)
        for b in batches:
            scores = [torch.ones(2, 2, 2, device=device)] if is_score else []
            try:
                result = function(*scores, b, *grid)
            except Exception as error:
                raise UsageError(
                    f"{source.location} fails as a {kind}: {summarize(error)}"
                ) from error
            if not isinstance(result, torch.Tensor):
                raise UsageError(f"{source.location}: a {kind} returns one tensor")
            is_right = result.is_floating_point() if is_score else result.dtype == torch.bool
            if not is_right or result.shape != (2, 2, 2):
                wanted = "one floating-point score" if is_score else "one boolean"
                got = f"{result.dtype} of shape {list(result.shape[3:])}"
                raise UsageError(f"{source.location}: a {kind} returns {wanted}, not {got}")
