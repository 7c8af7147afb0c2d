"""Which problems a command is asked to run."""

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tritonbench_attn.errors import at
from tritonbench_attn.families.linear.case import LINEAR_OP, LinearCase
from tritonbench_attn.family import DEFAULT_FAMILY
from tritonbench_attn.options import (
    Flags,
    flags_of,
    last_text,
    list_of,
    one_item,
    option,
    options_of,
    read_options,
)
from tritonbench_attn.parsing import values
from tritonbench_attn.problem import DEFAULT_OP, Mode
from tritonbench_attn.workloads.case_options import OPTIONS

# For each option of an operator that was given, the values to sweep.
Sweep = Mapping[str, tuple[Any, ...]]
# A rerun spells out its one case, in place of these.
_option = functools.partial(option, group="workload", is_in_reruns=False)
_MODE_SWITCHES = {"--bwd": "bwd", "--fwd-bwd": "fwd_bwd", "--fwd-no-grad": "fwd_no_grad"}


def _dtypes(text: str) -> tuple[str, ...]:
    is_left_alone = values.word(text) == "bypass"  # tritonbench's word
    return () if is_left_alone else list_of(values.dtype)(text)


def _models(text: str) -> tuple[str, ...]:
    return (text,) if os.path.exists(text) else tuple(name.strip() for name in text.split(","))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The flags that choose cases. An empty field was not given."""

    ops: tuple[str, ...] = _option(
        (),
        "operators (default: flash_attention); see `list`",
        list_of(str.strip),
        flag="--op",
        metavar="NAME,...",
    )
    dtypes: tuple[str, ...] = _option(
        (),
        "bf16 (default), fp16, fp32 or fp8",
        _dtypes,
        flag="--dtype",
        aliases=("--precision",),
        metavar="TYPE,...",
    )
    modes: tuple[Mode, ...] = _option(
        (),
        "fwd (default), bwd, fwd_bwd or fwd_no_grad",
        list_of(values.mode),
        flag="--mode",
        shorthands=_MODE_SWITCHES,
        metavar="MODE,...",
    )
    models: tuple[str, ...] = _option(
        (),
        "a model's layers: a preset, a config.json, or a Hugging Face id",
        _models,
        flag="--model",
        takes_a_path=True,
        metavar="NAME",
        adds_up=True,
    )
    shapes: tuple[str, ...] = _option(
        (),
        "cases from a CSV, YAML or JSON file",
        one_item,
        metavar="FILE",
        adds_up=True,
        takes_a_path=True,
    )
    inputs: tuple[str, ...] = _option(
        (),
        "real tensors, recorded by `capture`; FILE:N is one call",
        one_item,
        metavar="FILE",
        takes_a_path=True,
        adds_up=True,
    )
    suites: tuple[str, ...] = _option(
        (),
        "smoke, nightly, fa3_paper, llm_decode, or a YAML file",
        one_item,
        flag="--suite",
        takes_a_path=True,
        metavar="NAME",
        adds_up=True,
    )
    cases: tuple[str, ...] = _option(
        (),
        "one case, as a results file stores it",
        one_item,
        flag="--case",
        metavar="JSON",
        adds_up=True,
    )
    input_ids: tuple[int, ...] = _option(
        (),
        "the case to start from (0 is the first), or a list",
        list_of(values.whole),
        flag="--input-id",
        metavar="I,...",
    )
    num_inputs: int | None = _option(
        None, "run at most N cases of each operator", values.size, metavar="N"
    )
    options: Sweep = field(default_factory=dict, hash=False)  # of the operator

    @classmethod
    def from_flags(cls, flags: Flags, others: Collection[str] = ()) -> Self:
        """Reads a workload. A flag that is not its own, nor among `others`, is the operator's."""
        declared = options_of(cls)
        taken = {*others, *flags_of(declared)}
        options = dict(_sweep(flag, texts) for flag, texts in flags.items() if flag not in taken)
        return cls(**read_options(declared, flags), options=options)

    @property
    def is_default(self) -> bool:
        """Whether no case was asked for. A dtype, a mode, a family and a variant are no case."""
        ops = () if self.ops == (LINEAR_OP,) else self.ops
        options = {name: swept for name, swept in self.options.items() if name != "variant"}
        return replace(self, ops=ops, dtypes=(), modes=(), options=options) == Workload()

    @property
    def variants(self) -> tuple[str, ...]:
        return self.options.get("variant", ())

    @property
    def has_source(self) -> bool:
        """Whether its cases come from elsewhere than an operator's own defaults and the flags."""
        return bool(self.models or self.shapes or self.inputs or self.suites or self.cases)

    @property
    def operators(self) -> tuple[str, ...]:
        """Those of --op, or else the default one."""
        return self.ops or (LINEAR_OP if self.variants else DEFAULT_OP,)

    @property
    def sweeps_default_lengths(self) -> bool:
        """Whether it takes a family's plain operator, whose default cases differ only in length."""
        is_plain = self.operators in ((DEFAULT_OP,), (LINEAR_OP,))
        return is_plain and not (self.has_source or self.input_ids)

    @property
    def family(self) -> str:
        """The family of the backends that `check` gates, if neither they nor cases are named."""
        return LinearCase.family if self.operators == (LINEAR_OP,) else DEFAULT_FAMILY

    @property
    def is_backward_only(self) -> bool:
        return bool(self.modes) and all(mode.has_backward for mode in self.modes)


def _sweep(flag: str, texts: list[str]) -> tuple[str, tuple[Any, ...]]:
    """Returns the keyword that a flag gives an operator, and its values."""
    known = next((each for each in OPTIONS.values() if each.flag == flag), None)
    name = known.name if known else flag.removeprefix("--").replace("-", "_")
    if not texts and not (known and known.metavar):
        return name.removeprefix("no_"), (not name.startswith("no_"),)
    text = last_text(flag, texts)
    with at(flag):
        if known:
            return name, known.sweep(text)
        values.check_thousands(text)
        return name, tuple(map(values.literal, text.split(",")))
