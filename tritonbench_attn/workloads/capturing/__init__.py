"""The `capture` command and function, which record a real model's attention calls."""

from dataclasses import dataclass

from tritonbench_attn.problem import BaseCase


@dataclass(frozen=True)
class Captured:
    """What the command recorded. The parent process reads it, so it needs no torch."""

    cases: list[BaseCase]
    errors: list[float | None]  # of the model's own output
    refused: list[str]  # why each other call was left out
