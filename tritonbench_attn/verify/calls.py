"""The calls that judge a backend on a user's case. `run` times between them; `check` does not."""

import functools
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import collect_details
from tritonbench_attn.backends.inputs import BaseInputs, same_bits
from tritonbench_attn.problem import Mode, digest
from tritonbench_attn.results.records import Details
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, Observation, changed_inputs
from tritonbench_attn.verify.case_inputs import CaseInputs
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.verify.new_values import NewValues

_DETERMINISM_RUNS = 3


class Calls:
    """Makes one backend's calls on a user's case.

    The order is `first`; then for each sample `write_new_values`, `set_up`, `timed_call` and
    `timed_answer`; and at last `later`.
    """

    def __init__(self, attempt: BaseAttempt, inputs: CaseInputs, *, judges: bool = True) -> None:
        self._attempt, self._inputs, self._judges = attempt, inputs, judges
        attempt.inputs = inputs.first
        self.buffers = inputs.buffers(attempt.backend.layout)
        self.new_values = NewValues(inputs.timed, self.buffers, backward=attempt.backward)
        self._returned: Any = None  # by the forward of a backward that is timed alone
        self._seed = attempt.seed  # of the latest new values
        self.details: Details = {}
        self._first_ms = self._untimed_ms = 0.0
        self.is_repeatable: bool | None = None

    def first(self, *, repeats: bool = False, digests: bool = False) -> Evidence:
        """Makes the first call, and the further ones that a random or deterministic case needs.

        With `repeats`, it finds out whether answers repeat even if the case does not ask. With
        `digests`, it records the answer's digest, so that another process can match its bits.
        """
        attempt, case = self._attempt, self._attempt.case
        self._inputs.load(self._inputs.first)  # another backend may have left others there
        started = perf_counter()
        with collect_details() as details:
            self._binding = attempt.bind(self.buffers)
            answer = attempt.run(self._binding)
        self.details, self._first_ms = details, self._ms_since(started)
        if digests and not case.is_random:
            attempt.remarks["answer_digest"] = _digest(answer)
        yield from self._observe(answer, self._inputs.first)
        del answer
        if self._judges and case.is_random:
            observe = functools.partial(self._observe, values=self._inputs.first, is_exact=True)
            yield from attempt.check_randomness(self.buffers, observe)
            attempt.activity = ""
        must_repeat = self._judges and case.deterministic
        if must_repeat or repeats:
            varied = self._varied()
            self.is_repeatable = not varied
            summary = f"not deterministic: {', '.join(varied)} changed between runs"
            if must_repeat:
                yield Finding("determinism", "fail" if varied else "pass", summary)

    def write_new_values(self, seed: int) -> None:
        """Gives the inputs new values. The seed also picks the part that will be judged."""
        self._seed = seed
        self.new_values.write(seed)

    def set_up(self) -> Any:
        """Does what comes before each timed call: a backward needs a forward on the same values."""
        self._binding.reset()
        if self._attempt.mode is Mode.BWD:
            self._returned = None  # so that two are never held at once
            self._returned = self._binding.forward()
        return self._returned

    def measure_set_up(self) -> None:
        """Times `set_up`, which `compile_ms` has to subtract."""
        started = perf_counter()
        self.set_up()
        self._untimed_ms = self._ms_since(started)

    def timed_call(self) -> tuple[Any, Any]:
        """Makes the passes that this mode times. Returns the arguments of `Binding.answer`."""
        binding = self._binding
        if self._attempt.mode is Mode.BWD:
            # Retained, so that freeing the saved tensors is not timed.
            return self._returned, binding.backward(self._returned, retain=True)
        returned = binding.forward()
        return returned, binding.backward(returned) if self._attempt.mode is Mode.FWD_BWD else ()

    def timed_answer(self, result: Any, *, judges: bool) -> Evidence:
        """Checks a timed call against the contract, and with `judges` against the reference."""
        self._attempt.activity = "in a timed call, on new values"
        answer = self._binding.answer(*result)
        # At once, or a thread that outlives the call would have time to finish the answer.
        as_returned = {n: t.clone() for n, t in answer.items()} if judges and self._judges else {}
        values = self.new_values.latest()
        yield from changed_inputs(self._binding, values)
        if as_returned:
            yield Observation(as_returned, values, spot=self._seed)
            self._erase(answer)

    def clean_up(self) -> None:
        """Restores the buffers after a timed call, for the next backend."""
        self._returned = None
        self.buffers.overwrite(self._inputs.loaded)

    def later(self, set_up: Callable[[], Any], timed_call: Callable[[], Any]) -> Evidence:
        """Makes two more judged calls, which fail a backend that caches or only pretends to work.

        The two functions are this object's own, or replays of them.
        """
        self._inputs.load(self._inputs.timed)  # another backend may have left others there
        self.write_new_values(self._attempt.seed)  # so that `run` and `check` agree on this call
        set_up()
        if self._attempt.mode is Mode.BWD:  # a second backward must keep nothing of the first
            self.buffers.grad_out.data.neg_()
            timed_call()
            self.buffers.grad_out.data.neg_()
        yield from self.timed_answer(timed_call(), judges=True)
        self.clean_up()
        self._attempt.activity = "in a later call, with new values"
        self._inputs.load(self._inputs.second)
        set_up()
        answer = self._binding.answer(*timed_call())
        self._returned = None
        yield from self._observe(answer, self._inputs.second)

    def once_more(self) -> Evidence:
        """Calls it again on the latest values, as after another configuration was chosen."""
        self._attempt.activity = ""
        yield from self._observe(self._attempt.run(self._binding), self._inputs.loaded)

    def in_place_of_timing(self) -> Evidence:
        yield from self.later(self.set_up, self.timed_call)

    def compile_ms(self, timed_ms: float) -> float:
        """Returns what the first call cost beyond a later one: compiling, autotuning and set-up."""
        return max(0.0, self._first_ms - self._untimed_ms - timed_ms)

    def changed_inputs(self) -> Evidence:
        return changed_inputs(self._binding, self._inputs.loaded)

    def _observe(
        self, answer: Mapping[str, Tensor], values: BaseInputs, *, is_exact: bool = False
    ) -> Evidence:
        yield from self.changed_inputs()
        if self._judges:
            yield Observation(answer, values, is_exact)
            self._erase(answer)

    def _ms_since(self, started: float) -> float:
        if (device := self._attempt.device).type != "cpu":
            torch.get_device_module(device).synchronize(device)
        return (perf_counter() - started) * 1e3

    def _erase(self, answer: Mapping[str, Tensor]) -> None:
        """Fills an answer with NaN, or a backend that writes nothing could inherit it with the
        memory.
        """
        for tensor in answer.values():
            if not self.buffers.holds(tensor):
                tensor.data.fill_(math.nan)

    def _varied(self) -> list[str]:
        def seeded_run() -> dict[str, Tensor]:
            torch.manual_seed(self._attempt.seed)  # for a case that is random
            return {name: each.clone() for name, each in self._attempt.run(self._binding).items()}

        first, varied = seeded_run(), set()
        for _ in range(_DETERMINISM_RUNS - 1):
            varied |= {n for n, again in seeded_run().items() if not same_bits(first[n], again)}
        return sorted(varied)


def _digest(answer: Mapping[str, Tensor]) -> str:
    flat = (each.detach().flatten().contiguous().view(torch.uint8) for each in answer.values())
    return digest(" ".join(digest(each.cpu().numpy().tobytes()) for each in flat).encode())


def as_run_does(attempt: BaseAttempt) -> Evidence:
    """Makes the calls that `run` makes, without its timer."""
    calls = Calls(attempt, CaseInputs(attempt.case, attempt.mode, attempt.device, attempt.seed))
    yield from calls.first()
    yield from calls.in_place_of_timing()
