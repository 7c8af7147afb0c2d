"""Flags and plumbing that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tritonbench_attn.backends.backend import LOSSY
from tritonbench_attn.config import DEFAULT_TIMEOUT
from tritonbench_attn.errors import UsageError
from tritonbench_attn.launches.configs import parse_config
from tritonbench_attn.launches.targets import TARGETS, virtual_architecture

Number = TypeVar("Number", int, float)


def add_loading_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="your own attention function, also as package.module:function; repeatable",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="a file or module that registers backends or operators; repeatable",
    )
    parser.add_argument(
        "--device", "-d", help="cpu, cuda, cuda:N or xpu (default: the accelerator, else the CPU)"
    )


def add_arch_argument(parser: argparse._ActionsContainer) -> None:
    nvidia = ", ".join(name for name, target in TARGETS.items() if target.is_nvidia)
    parser.add_argument(
        "--arch", metavar="GPU", help=f"use a virtual GPU, for verdicts and no times: {nvidia}"
    )


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    """What `run` and `check` share, apart from the workload."""
    group = parser.add_argument_group("backends")
    for flag, text in (
        ("--only", "just these backends; a fwd_only one then has its backward attempted"),
        ("--skip", "leave these backends out"),
    ):
        group.add_argument(flag, type=names, action="extend", default=[], metavar="A,B", help=text)
    add_loading_arguments(group)
    add_arch_argument(group)
    group.add_argument(
        "--lossy", choices=LOSSY, help="your kernel rounds its operands to this format inside"
    )
    group.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="[KERNEL:]NAME=VALUE,...",
        help="have Triton's autotuners take this configuration; repeatable",
    )
    group.add_argument(
        "--timeout",
        type=positive(float),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one backend on one case (default: %(default)g)",
    )
    group.add_argument(
        "--seed",
        type=seed,
        default=0,
        help="of the inputs' values, and of the gate's generated cases (default: 0)",
    )
    group.add_argument(
        "--save", type=Path, metavar="FILE", help="a new results file (default: in results/runs/)"
    )


def loading_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of a Config that `add_loading_arguments` and `add_arch_argument` give."""
    devices = (args.device, *(getattr(args, "devices", None) or ()))
    return {
        "plugins": tuple(args.plugin),
        "kernels": tuple(args.kernel),
        "device": args.device,
        "arch": None if args.arch is None else virtual_architecture(args.arch, *devices),
    }


def backend_fields(args: argparse.Namespace) -> dict[str, Any]:
    """Those that `add_backend_arguments` gives, but for the file to save."""
    if args.lossy and not (args.kernel or args.plugin):
        raise UsageError("--lossy describes your own kernel, so it needs --kernel or --plugin")
    return loading_fields(args) | {
        "lossy": args.lossy,
        "configs": tuple(map(parse_config, args.config)),
        "only": tuple(args.only),
        "skip": tuple(args.skip),
        "timeout": args.timeout,
        "seed": args.seed,
        "command_line": tuple(args.command_line),
    }


def names(text: str) -> list[str]:
    if found := [name.strip() for name in text.split(",") if name.strip()]:
        return found
    raise argparse.ArgumentTypeError("expected one or more names")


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
        raise argparse.ArgumentTypeError(f"expected a {noun} {bound}, not {text!r}")

    return parse


def seed(text: str) -> int:
    if (value := positive(int, or_zero=True)(text)) >= 2**32:
        raise argparse.ArgumentTypeError("expected a seed below 2^32")
    return value
