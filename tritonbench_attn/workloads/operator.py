"""An operator is a named source of cases, with default shapes."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from tritonbench_attn.errors import UsageError, at, require_known, unknown
from tritonbench_attn.problem import DTYPE_BYTES, BaseCase

Cases = TypeVar("Cases", bound=Callable[..., Iterable[BaseCase]])
HEADLINES = ("tflops", "gbps")


@dataclass(frozen=True, kw_only=True)
class Operator:
    """A registered operator. `register_operator` describes the fields."""

    function: Callable[..., Iterable[BaseCase]]
    name: str
    description: str
    headline: str
    options: tuple[str, ...]  # every keyword that the function takes
    required: tuple[str, ...]  # those that have no default in its signature
    dtypes: tuple[str, ...]
    defaults: Mapping[str, Any]
    cpu_defaults: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+", self.name):
            raise UsageError(f"an operator's name is letters, digits and _, not {self.name!r}")
        with at(self.name):
            require_known("headline", [self.headline], HEADLINES)
            require_known("dtype", self.dtypes, DTYPE_BYTES)
            require_known("keyword", [*self.defaults, *self.cpu_defaults], self.options)


OPERATORS: dict[str, Operator] = {}


@overload
def register_operator(function: Cases, /) -> Cases: ...
@overload
def register_operator(
    *,
    name: str | None = None,
    headline: str = "tflops",
    fields: Collection[str] = (),
    dtypes: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    cpu_defaults: Mapping[str, Any] | None = None,
) -> Callable[[Cases], Cases]: ...
def register_operator(
    function: Cases | None = None,
    /,
    *,
    name: str | None = None,
    headline: str = "tflops",
    fields: Collection[str] = (),
    dtypes: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    cpu_defaults: Mapping[str, Any] | None = None,
) -> Cases | Callable[[Cases], Cases]:
    """Register a function that yields Cases or LinearCases. Its keywords are its flags.

    It is called once for each combination of the flags' values. Its docstring describes it.

    name: by default the function's.
    headline: "tflops" or "gbps", the rate that tables lead with.
    fields: further flags that it takes, through `**fields`.
    dtypes: the only ones that --dtype may ask for. Without --dtype, cases keep their own.
    defaults: values for flags that were not given. A list is swept, like a comma list.
    cpu_defaults: smaller values, which replace those on a CPU.
    """

    def register(function: Cases) -> Cases:
        named = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        operator = Operator(
            function=function,
            name=name or function.__name__,
            description=(inspect.getdoc(function) or "").partition("\n")[0],
            headline=headline,
            options=(*(parameter.name for parameter in named), *fields),
            required=tuple(p.name for p in named if p.default is p.empty),
            dtypes=tuple(dtypes or DTYPE_BYTES),
            defaults=dict(defaults or {}),
            cpu_defaults=dict(cpu_defaults or {}),
        )
        if operator.name in OPERATORS:
            raise UsageError(f"there is already an operator named {operator.name!r}")
        OPERATORS[operator.name] = operator
        return function

    return register if function is None else register(function)


def find_operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise unknown("operator", name, OPERATORS)
    return OPERATORS[name]
