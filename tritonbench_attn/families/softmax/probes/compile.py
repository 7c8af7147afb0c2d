"""The kernel as part of a compiled model. Graph breaks are allowed; wrong answers are not."""

from collections.abc import Iterator

import torch

from tritonbench_attn.emulator import interpreter
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, NotApplicable
from tritonbench_attn.verify.poison import Poison


def compiled(attempt: Attempt) -> Evidence:
    launches = interpreter.launch_count()
    yield from attempt.observe(attempt.bind())
    if interpreter.launch_count() > launches:
        raise NotApplicable("torch.compile cannot trace Triton's interpreter")
    attempt.activity = "under torch.compile"
    torch.compiler.reset()
    binding = attempt.bind()
    # aot_eager captures and functionalises both passes, and needs no C++ compiler.
    backend = "aot_eager" if attempt.device.type == "cpu" else "inductor"
    binding.call = torch.compile(binding.call, backend=backend)
    yield from attempt.observe(binding)


def trials(scope: Scope) -> Iterator[Trial]:
    for case in (
        shape(24, 40, causal=True),
        shape(24, 40, **MANY_FEATURES | {"kv_lens": (40, 17)}),
    ):
        yield Trial(
            case,
            procedure=compiled,
            dtypes=("bf16",),
            poison=Poison.OFF,
            shrinks=False,
            is_traced=False,
        )
