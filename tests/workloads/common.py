"""Builds problems from a command line, in this process."""

import shlex

import pytest

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.errors import UsageError
from tritonbench_attn.workloads.build import build_problems
from tritonbench_attn.workloads.workload import Workload

_PARSER = Parser("run")
_PARSER.add_workload()


def workload(flags):
    words = shlex.split(flags) if isinstance(flags, str) else flags
    return Workload.from_flags(_PARSER.parse(words).flags)


def problems(flags, on_cpu=True):
    return build_problems(workload(flags), on_cpu=on_cpu)


def cases(flags, on_cpu=True):
    return [problem.case for problem in problems(flags, on_cpu)]


def ids(flags, on_cpu=True):
    return [case.id for case in cases(flags, on_cpu)]


def refusal(flags):
    with pytest.raises(UsageError) as raised:
        problems(flags)
    message = str(raised.value)
    assert "\n" not in message
    return message
