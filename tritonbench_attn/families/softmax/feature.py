"""What is declared about a feature of attention. The declarations are the fields of `Case`."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    """The kind of a feature's value, which decides how it is parsed, checked, stored and shown."""

    SWITCH = auto()
    SIZE = auto()  # a whole number from 1
    COUNT = auto()  # a whole number from 0
    REAL = auto()
    WORD = auto()
    WINDOW = auto()
    LENGTHS = auto()
    BRANCHING = auto()  # of a tree, level by level
    SOURCE = auto()  # a user's function or file


@dataclass(frozen=True)
class Feature:
    kind: Kind
    token: str  # its part of a case's id, with {} for the value
    help: str = ""  # of its flag; without any, it has no flag and no shape-file column
    keyword: str | None = None  # which a backend names to claim it
    flag: str | None = None  # where that is not the field's name
    group: str = "features"  # of flags in --help
    example: Any = None  # a value that the gate tries, alone and with the other features
    usual_range: tuple[float, float] | None = None  # of a real number, for the generated trials
    extremes: tuple[Any, ...] = ()  # values at the ends of what it may be, which the gate tries too
    noun: str | None = None  # what the gate calls it, if not by its name: "with a softcap"
    is_layout: bool = False  # it changes how the tensors are stored, not only the answer
    # Kernels use this keyword for other things too, so it is a claim only if it defaults to None.
    is_common_word: bool = False
    off: Any = None  # the value of a case that does not use it


def feature(kind: Kind, token: str, help: str = "", **declared: Any) -> Any:
    """Declares a field of `Case` as a feature."""
    declared.setdefault("off", False if kind is Kind.SWITCH else None)
    declaration = Feature(kind, token, help, **declared)
    return dataclasses.field(default=declaration.off, metadata={Feature: declaration})
