"""The same values in other memory layouts, with NaN in the gaps. No two tensors agree in theirs."""

import dataclasses
from collections.abc import Iterator

from tritonbench_attn.families.common.memory_layouts import (
    Layout,
    one_number,
    plain,
    relaid,
    shared,
    sliced,
    spaced,
    transposed,
)
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, NotApplicable


@dataclasses.dataclass(frozen=True)
class Strided:
    q: Layout = plain
    k: Layout = plain
    v: Layout = plain
    grad_out: Layout = plain
    bias: Layout = plain

    def __call__(self, attempt: Attempt) -> Evidence:
        if attempt.backend.contiguous:
            raise NotApplicable("it takes only contiguous tensors")
        inputs = attempt.inputs
        layouts: dict[str, Layout] = vars(self)
        given = inputs.tensors | {"grad_out": inputs.grad_out}
        if attempt.case.kv_lens:  # sequences differ in where their NaN starts
            layouts = {name: sliced if how is shared else how for name, how in layouts.items()}
        strided = relaid(inputs, layouts, attempt.backend.layout)
        pristine = dataclasses.replace(strided.clone(), unquantized=inputs.unquantized)
        odd = (n for n in layouts if n in given and layouts[n] is not plain)
        attempt.activity = "with " + ", ".join(f"{name} {layouts[name].__name__}" for name in odd)
        yield from attempt.observe(attempt.bind(strided), pristine)


def trials(scope: Scope) -> Iterator[Trial]:
    case = shape(40, 72, batch=2, heads=(4, 2), causal=True)
    procedures = [
        Strided(transposed, transposed, transposed, transposed),
        Strided(q=sliced, k=transposed, v=plain, grad_out=plain),
        Strided(q=plain, k=shared, v=sliced, grad_out=one_number),
        Strided(q=shared, k=sliced, v=shared, grad_out=sliced),
        Strided(q=spaced, k=spaced, v=spaced, grad_out=spaced),
    ]
    for turn, procedure in enumerate(procedures):
        yield Trial(case, procedure=procedure, turn=turn)
    ungrouped = shape(72, 72, batch=2, heads=(2, 2))
    yield Trial(ungrouped, procedure=Strided(transposed, sliced, transposed, sliced), turn=1)
    with_bias = dataclasses.replace(case, bias="full")
    for turn, layout in enumerate((transposed, shared)):
        yield Trial(with_bias, procedure=Strided(bias=layout), about=("bias",), turn=turn)
