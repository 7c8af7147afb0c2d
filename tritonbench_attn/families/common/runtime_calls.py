"""Procedures that call a kernel many times, on a side stream, in a graph, or compiled."""

import dataclasses

import torch

from tritonbench_attn.backends.binding import BaseBinding
from tritonbench_attn.backends.inputs import BaseInputs, same_bits
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.emulator.virtual_gpu import lacks_clock
from tritonbench_attn.errors import CaptureError
from tritonbench_attn.hardware.devices import capture_graph
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, NotApplicable, Observation
from tritonbench_attn.verify.finding import Finding

# The interpreter runs a kernel's programs in turn, so repeats there test only the host's code.
_INTERPRETED_REPEATS = 25
_SPIN_CYCLES = 200_000_000  # about 0.1 s: far longer than the host needs to launch a kernel


@dataclasses.dataclass(frozen=True)
class Repeated:
    times: int

    def __call__(self, attempt: BaseAttempt) -> Evidence:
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


def behind_a_slow_producer(attempt: BaseAttempt) -> Evidence:
    binding, second = _warmed_up(attempt)
    attempt.activity = "on a side stream, whose earlier work writes the inputs late"
    with torch.cuda.stream(torch.cuda.Stream(attempt.device)):
        torch.cuda._sleep(_SPIN_CYCLES)
        binding.inputs.overwrite(second)
        answer = attempt.run(binding)
    torch.cuda.synchronize(attempt.device)
    yield Observation(answer, second)


def replayed(attempt: BaseAttempt) -> Evidence:
    binding, second = _warmed_up(attempt)
    try:
        torch.cuda.set_sync_debug_mode("error")  # a capture that fails can spoil the context
        binding.run(backward=False)
    except RuntimeError as error:
        raise NotApplicable("it synchronises, so no CUDA graph can hold it") from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
    attempt.activity = "in a CUDA graph, replayed on new values"
    try:
        replay = capture_graph(lambda: binding.run(backward=False), torch.cuda.Stream())
    except CaptureError as error:
        raise NotApplicable("it cannot be captured in a CUDA graph") from error
    binding.inputs.overwrite(second)
    yield Observation(replay(), second)


def _warmed_up(attempt: BaseAttempt) -> tuple[BaseBinding, BaseInputs]:
    if attempt.device.type != "cuda":
        raise NotApplicable("it needs a CUDA device")
    if lacks_clock(attempt.device):
        raise NotApplicable(
            "not run on the virtual GPU, where all streams finish their work at once"
        )
    binding, second = attempt.bind(), attempt.another().inputs
    attempt.run(binding)
    torch.cuda.synchronize(attempt.device)
    return binding, second


def compiled(attempt: BaseAttempt) -> Evidence:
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
