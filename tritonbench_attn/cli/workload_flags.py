"""The flags that say which problems to run. `run` and `check` share them."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tritonbench_attn.cli.parser import warn_of_repeat
from tritonbench_attn.errors import UsageError, at
from tritonbench_attn.parsing import values
from tritonbench_attn.problem import Mode
from tritonbench_attn.workloads.case_options import GROUPS, OPTIONS, Option
from tritonbench_attn.workloads.workload import Workload

T = TypeVar("T")
_MODE_SWITCHES = {"--bwd": Mode.BWD, "--fwd-bwd": Mode.FWD_BWD, "--fwd-no-grad": Mode.FWD_NO_GRAD}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--op", metavar="NAME,...", help="operators (default: flash_attention); see `list`")
    add("--dtype", "--precision", metavar="TYPE,...", help="bf16 (default), fp16, fp32 or fp8")
    add("--mode", metavar="MODE,...", help="fwd (default), bwd, fwd_bwd or fwd_no_grad")
    for flag, mode in _MODE_SWITCHES.items():
        add(flag, action="store_true", help=f"the same as --mode {mode}")
    for flag, metavar, help in (
        ("--model", "NAME", "a model's layers: a preset, a config.json, or a Hugging Face id"),
        ("--shapes", "FILE", "cases from a CSV, YAML or JSON file"),
        ("--inputs", "FILE", "real tensors, recorded by `capture`; FILE:N is one call"),
        ("--suite", "NAME", "smoke, nightly, fa3_paper, llm_decode, or a YAML file"),
        ("--case", "JSON", "one case, as a results file stores it"),
    ):
        add(flag, metavar=metavar, action="append", default=[], help=help)
    add("--input-id", metavar="I,...", help="the case to start from (0 is the first), or a list")
    add("--num-inputs", metavar="N", help="run at most N cases of each operator")
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            _add_option(group.add_argument, option)


def workload_from(args: argparse.Namespace) -> Workload:
    options = _operator_options(getattr(args, "operator_flags", ()))
    for name, option in OPTIONS.items():
        if (given := getattr(args, name)) is not None:
            with at(option.flag):
                options[name] = (given,) if isinstance(given, bool) else option.sweep(given)
    keeps_dtype = args.dtype is None or values.word(args.dtype) == "bypass"
    with at("--num-inputs"):
        num_inputs = None if args.num_inputs is None else values.size(args.num_inputs)
    return Workload(
        ops=_listed("--op", args.op, str.strip),
        dtypes=() if keeps_dtype else _listed("--dtype", args.dtype, values.dtype),
        modes=_modes(args),
        options=options,
        models=tuple(name for text in args.model for name in _model_names(text)),
        shapes=tuple(args.shapes),
        inputs=tuple(args.inputs),
        suites=tuple(args.suite),
        cases=tuple(args.case),
        input_ids=_listed("--input-id", args.input_id, values.whole),
        num_inputs=num_inputs,
    )


def _operator_options(words: Sequence[str]) -> dict[str, tuple[Any, ...]]:
    """A plugin operator's own flags: `--frames 2,4`, `--frames=2`, `--tiled` or `--no-tiled`."""
    options: dict[str, tuple[Any, ...]] = {}
    words = list(words)
    while words:
        flag, has_value, text = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UsageError(f"unrecognized argument {flag!r}")
        name = flag[2:].replace("-", "_")
        if not has_value and (not words or words[0].startswith("--")):
            options[name.removeprefix("no_")] = (not name.startswith("no_"),)
            continue
        text = text if has_value else words.pop(0)
        with at(flag):
            values.check_thousands(text)
        swept = tuple(map(values.literal, text.split(",")))
        if options.get(name, swept) != swept:
            warn_of_repeat(flag, options[name], swept)
        options[name] = swept
    return options


def _add_option(add: Callable[..., object], option: Option) -> None:
    if option.metavar:
        add(option.flag, dest=option.name, metavar=option.metavar, help=option.help)
    else:  # only causal is ever on by default
        action = argparse.BooleanOptionalAction if option.name == "causal" else "store_true"
        add(option.flag, action=action, default=None, help=option.help)


def _listed(flag: str, text: str | None, parse: Callable[[str], T]) -> tuple[T, ...]:
    with at(flag):
        return () if text is None else tuple(dict.fromkeys(map(parse, text.split(","))))


def _modes(args: argparse.Namespace) -> tuple[Mode, ...]:
    asked: dict[str, tuple[Mode, ...]] = {
        flag: (mode,) for flag, mode in _MODE_SWITCHES.items() if getattr(args, mode.value)
    }
    if args.mode is not None:
        asked[f"--mode {args.mode}"] = _listed("--mode", args.mode, values.mode)
    if len(set(asked.values())) > 1:
        raise UsageError(f"{' and '.join(asked)} conflict: for several modes, use --mode fwd,bwd")
    return next(iter(asked.values()), ())


def _model_names(text: str) -> list[str]:
    return [text] if os.path.exists(text) else [name.strip() for name in text.split(",")]
