"""One case, many times over. Only an answer that differs from the first needs judging again."""

import dataclasses
from collections.abc import Iterator

from tritonbench_attn.backends.inputs import same_bits
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, Observation
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.verify.poison import Poison

# The interpreter runs a kernel's programs in turn, so repeats there test only the host's code.
_INTERPRETED_REPEATS = 25


@dataclasses.dataclass(frozen=True)
class Repeated:
    times: int

    def __call__(self, attempt: Attempt) -> Evidence:
        binding, launches = attempt.bind(), interpreter.launch_count()
        first = {n: t.clone() for n, t in attempt.run(binding).items()}
        yield Observation(first, attempt.inputs)
        is_interpreted = interpreter.launch_count() > launches
        times = min(self.times, _INTERPRETED_REPEATS) if is_interpreted else self.times
        for call in range(2, times + 1):
            attempt.activity = f"in call {call} of {times}"
            answer = attempt.run(binding)
            varied = [name for name in first if not same_bits(answer[name], first[name])]
            if varied and attempt.case.deterministic and "deterministic" in binding.keywords:
                yield Finding(varied[0], "fail", f"{varied[0]} varies despite deterministic=True")
            elif varied:
                yield Observation({name: answer[name] for name in varied}, attempt.inputs)


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(case: Case, times: int, turn: int) -> Trial:
        if scope.is_full:
            times *= 10
        return Trial(case, procedure=Repeated(times), turn=turn, poison=Poison.OFF, shrinks=False)

    yield trial(shape(40, 136, causal=True), 250, turn=0)
    yield trial(shape(136, 72, heads=(2, 2)), 25, turn=1)
    if scope.claims("deterministic"):
        yield trial(shape(136, 136, causal=True, deterministic=True), 25, turn=0)
    if scope.has_real_gpu:  # enough blocks to fill a large GPU several times
        busy = shape(1024, 1024, batch=4, heads=(16, 4), causal=True)
        yield trial(dataclasses.replace(busy, deterministic=scope.claims("deterministic")), 50, 0)
