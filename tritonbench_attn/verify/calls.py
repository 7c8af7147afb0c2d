"""The calls that judge a backend on a user's case. `run` times between them; `check` does not."""

import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.accuracy.oracle import Finding
from tritonbench_attn.problem.case import digest
from tritonbench_attn.problem.inputs import Inputs
from tritonbench_attn.problem.modes import Mode
from tritonbench_attn.registry.backend import collect_details
from tritonbench_attn.results.records import Details
from tritonbench_attn.verify.attempt import (
    Attempt,
    Evidence,
    Observation,
    changed_inputs,
    same_bits,
)
from tritonbench_attn.verify.case_inputs import CaseInputs
from tritonbench_attn.verify.dropout_mask import with_its_mask
from tritonbench_attn.verify.signs import Signs

_DETERMINISM_RUNS = 3


class Calls:
    """In order: `first`; `timed_call`, between `signs.change` and `timed_answer`; `later`."""

    def __init__(self, attempt: Attempt, inputs: CaseInputs, *, judges: bool = True) -> None:
        self._attempt, self._inputs, self._judges = attempt, inputs, judges
        attempt.inputs = inputs.first
        self.buffers = inputs.buffers(attempt.backend.layout)
        self.signs = Signs(self.buffers, attempt.mode, attempt.seed)
        self.details: Details = {}
        self._first_ms = self._untimed_ms = 0.0
        self.is_repeatable: bool | None = None

    def first(self, *, repeats: bool = False, digests: bool = False) -> Evidence:
        """With `repeats`, find out whether it is deterministic even if the case does not ask.

        With `digests`, its answer's digest is a detail, so that another process can match its bits.
        """
        attempt, case = self._attempt, self._attempt.case
        self._inputs.load(self._inputs.first)  # another backend may have left others there
        started = perf_counter()
        with collect_details() as details:
            self._binding = attempt.bind(self.buffers)
            answer = attempt.run(self._binding)
        self.details, self._first_ms = details, self._ms_since(started)
        if digests and not case.dropout:
            self.details["answer_digest"] = _digest(answer)
        yield from self._observe(answer, self._inputs.first)
        del answer
        if self._judges and case.dropout:
            exact = attempt.run(attempt.bind(self.buffers, dropout_p=0.0))
            yield from self._observe(exact, self._inputs.first, is_without_dropout=True)
            del exact
            yield from with_its_mask(attempt, attempt.inputs)
            attempt.step = ""
            self.details |= attempt.details
        must_repeat = self._judges and case.deterministic
        if must_repeat or repeats:
            varied = self._varied()
            self.is_repeatable = not varied
            summary = f"not deterministic: {', '.join(varied)} changed between runs"
            if must_repeat:
                yield Finding("determinism", "fail" if varied else "pass", summary)

    def timed_call(self) -> Callable[[], tuple[Any, Any]]:
        """What this mode times. It returns the arguments of `Binding.answer`."""
        binding = self._binding
        if self._attempt.mode is Mode.BWD:
            started = perf_counter()
            returned = binding.forward()
            self._untimed_ms = self._ms_since(started)
            return lambda: (returned, binding.backward(returned, retain=True))
        if self._attempt.mode is Mode.FWD_BWD:
            return lambda: (returned := binding.forward(), binding.backward(returned))
        return lambda: (binding.forward(), ())

    def timed_answer(self, result: Any, *, judges: bool) -> Evidence:
        """Any answer must be plain tensors. Comparing it with the reference takes longer."""
        attempt, inputs = self._attempt, self._inputs
        attempt.step = "in a timed call, with new signs on its inputs"
        answer = self._binding.answer(*result)
        # The reference for a very long backward is for another grad_out than the timed one.
        knows_gradients = inputs.loaded.grad_out is inputs.first.grad_out
        if attempt.mode is Mode.BWD:
            del answer["out"]
            judges = judges and knows_gradients and not attempt.case.dropout
        if judges and self._judges:
            yield from self.changed_inputs()
            known = answer if knows_gradients else {"out": answer["out"]}
            yield Observation(self.signs.undone(known), inputs.first)
            self._erase(answer)

    def later(self, timed_call: Callable[[], Any]) -> Evidence:
        """A backend that caches its answer, or only pretends to work when timed, fails here."""
        attempt, inputs, binding = self._attempt, self._inputs, self._binding
        inputs.load(inputs.first)
        self.signs.change()
        try:
            result = timed_call()
        finally:
            self.signs.restore()
        yield from self.timed_answer(result, judges=True)
        del result
        if attempt.mode is Mode.BWD and not attempt.case.dropout:
            # The timed backward reuses one forward, so only grad_out can be new: negate it.
            attempt.step = "in a later call, with a new grad_out"
            self.buffers.grad_out.data.neg_()
            try:
                answer = binding.answer(*timed_call())
            finally:
                self.buffers.grad_out.data.neg_()
            del answer["out"]
            yield from self._observe({name: -each for name, each in answer.items()}, inputs.first)
        attempt.step = "in a later call, with new values"
        inputs.load(inputs.second)
        answer = attempt.run(binding) if attempt.mode is Mode.BWD else binding.answer(*timed_call())
        yield from self._observe(answer, inputs.second)

    def in_place_of_timing(self) -> Evidence:
        yield from self.later(self.timed_call())

    def compile_ms(self, timed_ms: float) -> float:
        """What the first call cost beyond a later one: compiling, autotuning and set-up."""
        return max(0.0, self._first_ms - self._untimed_ms - timed_ms)

    def changed_inputs(self) -> Evidence:
        return changed_inputs(self._binding, self._inputs.loaded)

    def _observe(
        self, answer: Mapping[str, Tensor], values: Inputs, *, is_without_dropout: bool = False
    ) -> Evidence:
        yield from self.changed_inputs()
        if self._judges:
            yield Observation(answer, values, is_without_dropout)
            self._erase(answer)

    def _ms_since(self, started: float) -> float:
        if (device := self._attempt.device).type != "cpu":
            torch.get_device_module(device).synchronize(device)
        return (perf_counter() - started) * 1e3

    def _erase(self, answer: Mapping[str, Tensor]) -> None:
        """Or a backend that never writes its output could inherit a right one with the memory."""
        for tensor in answer.values():
            if not self.buffers.holds(tensor):
                tensor.data.fill_(math.nan)

    def _varied(self) -> list[str]:
        def seeded_run() -> dict[str, Tensor]:
            torch.manual_seed(self._attempt.seed)  # dropout's mask
            return {name: each.clone() for name, each in self._attempt.run(self._binding).items()}

        first, varied = seeded_run(), set()
        for _ in range(_DETERMINISM_RUNS - 1):
            varied |= {n for n, again in seeded_run().items() if not same_bits(first[n], again)}
        return sorted(varied)


def _digest(answer: Mapping[str, Tensor]) -> str:
    flat = (each.detach().flatten().contiguous().view(torch.uint8) for each in answer.values())
    return digest(" ".join(digest(each.cpu().numpy().tobytes()) for each in flat).encode())


def as_run_does(attempt: Attempt) -> Evidence:
    """The procedure of `run`, without its timer."""
    calls = Calls(attempt, CaseInputs(attempt.case, attempt.mode, attempt.device, attempt.seed))
    yield from calls.first()
    yield from calls.in_place_of_timing()
