"""Work that is not queued on the current stream runs too early, and escapes a CUDA graph."""

from collections.abc import Iterator

import torch

from tritonbench_attn.emulator.virtual_gpu import lacks_clock
from tritonbench_attn.errors import CaptureError
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.hardware.devices import capture_graph
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, Observation
from tritonbench_attn.verify.poison import Poison

_SPIN_CYCLES = 200_000_000  # about 0.1 s: far longer than the host needs to launch a kernel


def behind_a_slow_producer(attempt: Attempt) -> Evidence:
    binding, second = _warmed_up(attempt)
    attempt.activity = "on a side stream, whose earlier work writes the inputs late"
    with torch.cuda.stream(torch.cuda.Stream(attempt.device)):
        torch.cuda._sleep(_SPIN_CYCLES)
        binding.inputs.overwrite(second)
        answer = attempt.run(binding)
    torch.cuda.synchronize(attempt.device)
    yield Observation(answer, second)


def replayed(attempt: Attempt) -> Evidence:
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


def _warmed_up(attempt: Attempt) -> tuple[Binding, Inputs]:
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


def trials(scope: Scope) -> Iterator[Trial]:
    case = shape(batch=2, causal=True)
    yield Trial(case, procedure=behind_a_slow_producer, turn=0, poison=Poison.OFF, shrinks=False)
    yield Trial(case, procedure=replayed, backward=False, turn=0, poison=Poison.OFF, shrinks=False)
