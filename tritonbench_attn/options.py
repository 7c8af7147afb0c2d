"""Declares an option once, as a field of a config, for every place that needs it.

From the declaration come its flag and help, its keyword in `check()` or `benchmark()`, its part of
a rerun command, and whether `--resume` holds it fixed. The command line and the Python functions
both hand over `Flags`, and `read_options` makes a config's fields of those.
"""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tritonbench_attn.errors import UsageError, at, require_known, warn

Number = TypeVar("Number", int, float)
# Each flag that was given, with a text for each time that it was given. A switch has no texts.
Flags = dict[str, list[str]]


@dataclass(frozen=True, kw_only=True)
class Option:
    help: str | None  # None hides it from --help
    parse: Callable[[str], Any] | None = None  # None for a switch; it raises UsageError
    metavar: str | None = None
    group: str  # of flags in --help
    flag: str = ""  # by default the field's name, with dashes
    aliases: tuple[str, ...] = ()
    shorthands: Mapping[str, str] = field(default_factory=dict)  # switches that stand for a text
    when_bare: str | None = None  # the text that its flag alone stands for
    adds_up: bool = False  # each text gives a tuple, and they are joined; else the last counts
    excludes: tuple[str, ...] = ()  # flags that it cannot be combined with
    needs: tuple[str, ...] = ()  # flags of which it needs one
    takes_a_path: bool = False  # which in pyproject.toml starts at that file's folder
    is_in_reruns: bool = True
    is_for_shards: bool = True  # a Slurm shard gets it too
    is_fixed_by_resume: bool = False
    default: Any = None


def option(
    default: Any, help: str | None, parse: Callable[[str], Any] | None = None, **declared: Any
) -> Any:
    """Returns a field of a config that is an option. `Option` describes the keywords."""
    declaration = Option(default=default, help=help, parse=parse, **declared)
    return dataclasses.field(default=default, metadata={Option: declaration})


def options_of(config_class: Any) -> dict[str, Option]:
    """Returns the options of a config by the names of their fields."""
    options = {}
    for each in dataclasses.fields(config_class):
        if declared := each.metadata.get(Option):
            options[each.name] = dataclasses.replace(
                declared, flag=declared.flag or dashed(each.name)
            )
    return options


def dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def flags_of(options: Mapping[str, Option]) -> list[str]:
    return [flag for each in options.values() for flag in (each.flag, *each.shorthands)]


def read_options(options: Mapping[str, Option], flags: Flags) -> dict[str, Any]:
    """Returns the value of each option that the flags give."""
    values = {}
    for name, declared in options.items():
        given = [flag for flag in (declared.flag, *declared.shorthands) if flag in flags]
        if not given:
            continue
        _check_company(declared, given[0], flags, options)
        values[name], *others = (_value(declared, flag, flags[flag]) for flag in given)
        if any(other != values[name] for other in others):
            spelt = " and ".join(" ".join([flag, *flags[flag][-1:]]) for flag in given)
            raise UsageError(f"{spelt} conflict, so they cannot be combined")
    return values


def _check_company(
    declared: Option, flag: str, flags: Flags, options: Mapping[str, Option]
) -> None:
    excluded = set(declared.excludes)
    for other in options.values():
        if other.flag in declared.excludes:
            excluded.update(other.shorthands)
    for present in flags:
        if present in excluded:
            raise UsageError(f"{flag} and {present} cannot be combined")
    if declared.needs and not any(needed in flags for needed in declared.needs):
        raise UsageError(f"{flag} needs {' or '.join(declared.needs)}")


def _value(declared: Option, flag: str, texts: list[str]) -> Any:
    if flag in declared.shorthands:
        texts = [declared.shorthands[flag]]
    if not texts and declared.when_bare is not None:
        texts = [declared.when_bare]
    if declared.parse is None:
        if texts:
            raise UsageError(f"{flag} is a switch, and takes no value such as {texts[0]!r}")
        return True
    if not declared.adds_up:
        texts = [last_text(flag, texts)]
    with at(flag):
        values = [declared.parse(text) for text in texts]
    return tuple(itertools.chain(*values)) if declared.adds_up else values[0]


def last_text(flag: str, texts: Sequence[str]) -> str:
    """Returns the last value of a flag, with a warning for each other value that it drops."""
    if not texts:
        raise UsageError(f"{flag} needs a value")
    for dropped, kept in itertools.pairwise(texts):
        if dropped != kept:
            warn(f"{flag} is given more than once: {dropped} is dropped, and {kept} is used")
    return texts[-1]


def as_words(flags: Flags) -> list[str]:
    """Spells flags as a command line."""
    words = []
    for flag, texts in flags.items():
        if not texts:
            words.append(flag)
        for text in texts:
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def as_texts(value: object) -> list[str]:
    """Spells an option's value as its flag takes it."""
    if value is True:
        return []
    values = value if isinstance(value, tuple) else (value,)
    return [
        str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in values
    ]


def unknown_flag(flag: str, known: Iterable[str]) -> UsageError:
    close = difflib.get_close_matches(flag, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "See --help."
    return UsageError(f"unrecognized argument {flag!r}. {hint}")


def unknown_key(key: str, table: str, known: Iterable[str]) -> UsageError:
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "A key is any flag that does not just print."
    return UsageError(f"unknown key {key!r} in [{table}]. {hint}")


# Parsers that several options share.


def one_item(text: str) -> tuple[str]:
    return (text,)


def names(text: str) -> tuple[str, ...]:
    if found := tuple(name.strip() for name in text.split(",") if name.strip()):
        return found
    raise UsageError("expected one or more names")


def list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    """Reads a comma list, without its repeats."""
    return lambda text: tuple(dict.fromkeys(map(parse, text.split(","))))


def one_of(kind: str, known: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        require_known(kind, [text], known)
        return text

    return parse


def positive(kind: Callable[[str], Number], *, or_zero: bool = False) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if math.isfinite(value) and (value > 0 or (or_zero and value == 0)):
                return value
        except (ValueError, OverflowError):
            pass
        noun = "whole number" if kind is int else "number"
        bound = "of 0 or more" if or_zero else "above 0"
        raise UsageError(f"expected a {noun} {bound}, not {text!r}")

    return parse
