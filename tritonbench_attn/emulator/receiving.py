"""Rebuilds, in the compiling process, what repairs/sending.py has taken apart."""

import collections
import importlib
import operator
from typing import Any

import triton.language as tl


def find(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


def add_globals(kernel: Any, scope: dict[str, Any]) -> None:
    kernel.fn.__globals__.update(scope)


def named_tuple(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, defaults=defaults)


def aggregate(name: str, body: dict[str, Any]) -> Any:
    return tl.core._aggregate(type(name, (), body))


def add_methods(made: Any, methods: dict[str, Any]) -> None:
    for name, method in methods.items():
        setattr(made, name, method)
    made.hash_attrs = [*getattr(made, "hash_attrs", ()), *methods.values()]
