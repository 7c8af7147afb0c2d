"""Follows the result of an atomic to where it decides a branch, a loop, a mask or an address.

Only there does a program learn from it that another has finished. A result that is dropped or
merely stored orders nothing, since the program would do the same whatever it was.

A handle's `learned` holds the releases that its value could reveal, or None if no atomic went
into it. Operations pass it on only after a launch's first atomic, so other launches lose no time.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorDescHandle, TensorHandle

from tritonbench_attn.emulator.repairs.ordering import Ordering, Releases

_ordering: Ordering | None = None


def follow(ordering: Ordering) -> None:
    """Has every operation of the builder pass on what its operands could reveal."""
    global _ordering
    if _ordering is None:
        _ordering = ordering
        vars(interpreter.interpreter_builder).update(_following_operations())


def stop_following() -> None:
    global _ordering
    if _ordering is not None:
        _ordering = None
        for name in _following_operations():
            delattr(interpreter.interpreter_builder, name)


def decide(value: tl.tensor, branch: str | None = None) -> None:
    """Records that `value` decides what the program does from now on, or inside `branch`."""
    if _ordering and value.handle.learned is not None:
        _ordering.learn(value.handle.learned, branch)


def leave(branch: str) -> None:
    if _ordering:
        _ordering.leave(branch)


def learned_from(operands: Any) -> Releases:
    """Returns all that some handles, tensors or descriptors could reveal."""
    if _ordering is None:
        return frozenset()
    return frozenset().union(*(each.learned or () for each in _handles(operands)))


def passing_on(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an operation, so that its results could reveal whatever its operands could."""

    @functools.wraps(operation)
    def passing(*operands: Any, **options: Any) -> Any:
        result = operation(*operands, **options)
        if _ordering and any(each.learned is not None for each in _handles(operands)):
            for handle in _handles(result):
                handle.learned = learned_from((operands, handle))
        return result

    return passing


def _handles(value: Any) -> list[TensorHandle]:
    if isinstance(value, TensorHandle):
        return [value]
    if isinstance(value, tl.tensor):
        return [value.handle]
    if isinstance(value, TensorDescHandle):
        return [value.base]
    if isinstance(value, tuple | list):
        return [handle for item in value for handle in _handles(item)]
    return []


@functools.cache
def _following_operations() -> dict[str, Callable[..., Any]]:
    builder = interpreter.interpreter_builder
    names = [name for name in vars(InterpreterBuilder) if name.startswith("create_")]
    return {name: passing_on(getattr(builder, name)) for name in names}


def install() -> None:
    TensorHandle.learned = None
    # These compute without the builder.
    TensorDescHandle.materialize_pointers = passing_on(TensorDescHandle.materialize_pointers)
    reduction = interpreter.ReduceScanOpInterface
    reduction.apply = passing_on(reduction.apply)
