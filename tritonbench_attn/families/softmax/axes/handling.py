"""The axes that a case cannot hold, as they are about how the kernel is called."""

from collections.abc import Iterator
from dataclasses import dataclass

from tritonbench_attn.families.common.axes import if_it_names
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.gate.axis import (
    SWITCH,
    Axis,
    Factor,
    Sketch,
    switch_level,
)
from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Handling:
    """How a generated trial passes its case's tensors."""

    gradients: bool = False
    lse: bool = False
    memory: str = "contiguous"
    bias_axes: tuple[int, ...] = ()  # along which a full bias is broadcast


class LogSumExp(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "lse",
            SWITCH,
            lambda _, handling: switch_level(handling.lse),
            is_claimed=if_it_names("return_lse"),
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.handling["lse"] = sketch.setting["lse"] == "on"

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        if row.levels.get("lse") == "on":
            yield "the log-sum-exp"


class Strides(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "memory",
            ("contiguous", "transposed", "sliced", "shared heads", "shared batch"),
            self._level_of,
            is_claimed=lambda level, backend, _: level == "contiguous" or not backend.contiguous,
        )

    def _level_of(self, case: Case, handling: Handling) -> str:
        may_share = {  # a quantised cache has other levels wherever its scale differs
            "shared heads": case.n_heads_kv > 1 and not case.kv_dtype,
            "shared batch": case.batch > 1 and case.kv_lens is None and not case.kv_dtype,
        }
        return handling.memory if may_share.get(handling.memory, True) else "contiguous"

    def draw(self, sketch: Sketch) -> None:
        sketch.handling["memory"] = sketch.setting["memory"]

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        if row.probe == "strides" or row.levels.get("memory", "contiguous") != "contiguous":
            yield "tensors that are not contiguous"
