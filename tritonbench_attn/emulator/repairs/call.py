"""One call of a kernel, with its arguments bound and specialised by Triton's own launcher."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import BaseBackend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable, JITFunction, create_function_from_signature

from tritonbench_attn.errors import InterpreterLimitError

CONSTANT = "constexpr"
MULTIPLE_OF_16 = "D"


class Argument(NamedTuple):
    """An argument that is not a tuple of others, as the compiler sees it."""

    name: str
    value: Any
    type: str  # such as "*bf16" or "i32". None and the integer 1 are CONSTANT too.
    hint: Any  # MULTIPLE_OF_16 if the compiler may assume that


@dataclass(frozen=True)
class Call:
    kernel: Any  # an InterpretedFunction
    values: dict[str, Any]  # for each parameter
    specialization: list[tuple[Any, Any]]  # each one's type and hint, or a tuple of each
    options: dict[str, Any]  # the other keywords, such as num_warps

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def map(self, function: Callable[[Argument], Any]) -> dict[str, Any]:
        """Returns `values` with `function` applied to each argument, inside tuples too."""
        pairs = zip(self.values.items(), self.specialization, strict=True)
        return {name: _map(function, name, value, *typed) for (name, value), typed in pairs}

    @functools.cached_property
    def arguments(self) -> list[Argument]:
        found: list[Argument] = []
        self.map(found.append)
        return found

    def with_values(self, args: tuple[Any, ...]) -> "Call":
        """Returns a call of the same compiled kernel, which keeps its types and constants."""
        if len(args) != len(self.values):
            raise TypeError(
                f"the compiled kernel {self.name} takes all of its {len(self.values)} arguments, "
                f"constants included, but got {len(args)}"
            )
        given = dataclasses.replace(self, values=dict(zip(self.values, args, strict=True)))
        kept = iter(self.arguments)
        values = given.map(lambda new: _value_for(next(kept), new.value, self.name))
        return dataclasses.replace(self, values=values)


def bind(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Binds a launch's arguments, and raises for those that Triton's launcher does not take."""
    values, specialization, options = _binder(kernel)(
        *map(_with_functions_as_constants, args),
        **{name: _with_functions_as_constants(value) for name, value in kwargs.items()},
    )
    debug = options.get("debug", kernel.kwargs.get("debug")) or triton.knobs.runtime.debug
    return Call(kernel, values, specialization, options | {"debug": bool(debug)})


def is_generated(function: Any) -> bool:
    """Whether inductor wrote a kernel, so that its user could not change it."""
    return str(function.__globals__.get("__name__")).startswith("torch._inductor.")


def tuple_like(original: tuple[Any, ...], items: Iterator[Any]) -> tuple[Any, ...]:
    """Makes a tuple of `items`, with the field names of `original` if it has any."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


@functools.cache
def _binder(kernel: Any) -> Callable[..., Any]:
    # Inductor compiles its kernels with types of its own choice, and not through the launcher.
    options = {"do_not_specialize": kernel.arg_names} if is_generated(kernel.fn) else kernel.kwargs
    compiled = JITFunction(kernel.fn, **options)
    binder: Callable[..., Any] = create_function_from_signature(
        compiled.signature, compiled.params, BaseBackend
    )
    return binder


def _with_functions_as_constants(value: Any) -> Any:
    """Marks a function as the constant that it is. The launcher knows no interpreted ones."""
    if isinstance(value, tuple):
        return tuple_like(value, map(_with_functions_as_constants, value))
    return tl.constexpr(value) if isinstance(value, InterpretedFunction | JITCallable) else value


def _map(function: Callable[[Argument], Any], name: str, value: Any, kind: Any, hint: Any) -> Any:
    if not isinstance(kind, tuple):
        return function(Argument(name, value, kind, hint))
    items = zip(value, kind, hint, strict=True)
    return tuple_like(kind, (_map(function, name, *item) for item in items))


def _value_for(compiled: Argument, value: Any, kernel: str) -> Any:
    if compiled.type == CONSTANT:
        return compiled.value
    number = value.data_ptr() if hasattr(value, "data_ptr") else value
    if compiled.hint == MULTIPLE_OF_16 and number % 16:
        # What the machine code then does depends on what the compiler made of the promise.
        raise InterpreterLimitError(
            f"{kernel}, which was compiled for a `{compiled.name}` that is a multiple of 16, "
            "and is launched with one that is not,"
        )
    return value
