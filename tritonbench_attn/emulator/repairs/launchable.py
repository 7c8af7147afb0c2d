"""Holds an interpreted launch to what Triton's compiler says of it.

The front end sees each variant of a kernel (see variants.py). With a target, the whole compiler
also sees each of its tiles, to find what does not assemble or does not fit.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources, PTXASError

from tritonbench_attn.emulator.compile_server import Answer, Request
from tritonbench_attn.emulator.repairs import compile_client, passes, sending, variants
from tritonbench_attn.emulator.repairs.call import CONSTANT, MULTIPLE_OF_16, Argument, Call
from tritonbench_attn.emulator.repairs.passes import Pass
from tritonbench_attn.emulator.repairs.sending import CannotSendError
from tritonbench_attn.errors import DoesNotCompileError
from tritonbench_attn.launches.autotuning import StaticAssertionError
from tritonbench_attn.launches.launch_log import LaunchLog
from tritonbench_attn.launches.targets import TARGETS, Target

_AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
# The front end accepts nothing for the other GPUs that it does not for one of these.
_NVIDIA, _AMD = (TARGETS["sm_90"], TARGETS["sm_100"]), (TARGETS["gfx942"],)
_NOT_ASSEMBLED = "whether it fits the GPU in every trial (the quick level asks only of the widest)"

_rejections: dict[str, Answer] = {}
_full_compiles: dict[Hashable, Answer] = {}


class Checks:
    """The compiler's checks of one call. What cannot be checked is noted in the log."""

    def __init__(self, call: Call, log: LaunchLog) -> None:
        self._call, self._log, self._target = call, log, log.target
        self._targets = (log.target,) if log.target else _NVIDIA + _AMD
        if foreign := sorted(_AMD_OPTIONS & call.options.keys()):
            # --arch has no AMD GPU, so this is the only way to run a kernel written for one.
            if log.target:
                self._note(f"only AMD GPUs take {foreign[0]}", f"compiles for {log.target.name}")
            self._target, self._targets = None, _AMD
        self.warp_size = self._targets[0].warp_size
        self._variant = self._exact = ""
        try:
            names = " ".join(target.name for target in self._targets)
            self._variant = f"{variants.variant_key(call)} {names}"
            self._exact = f"{variants.exact_key(call)} {names}"
        except CannotSendError as error:
            self._note(str(error))

    def require_variant_compiles(self, branches: frozenset[str] = frozenset()) -> None:
        """Raises if the front end rejects the call, unless it accepted one with these branches."""
        if not self._variant or passes.find(self._variant, branches):
            return
        found = self._exact_pass()
        if found and not found.caveat:  # One with a caveat may not vouch for others.
            passes.add(self._variant, Pass(branches, None))

    def require_compiles(self) -> bool:
        """Raises if the front end rejects this very call. Returns whether it could be asked."""
        return bool(self._exact and self._exact_pass())

    def require_assembles(self) -> None:
        """Raises if the rest of the compiler rejects the call for the log's target."""
        answer = self._full_compile()
        if answer.error:
            self.require_compiles()  # If it is the front end's error, this names its line.
        self._raise_if_rejected(answer)

    def require_fits(self) -> None:
        if too_large := self._full_compile().too_large:
            raise OutOfResources(*too_large)

    def require_allocator(self) -> None:
        """Raises as Triton's launcher does if the kernel needs memory that nobody gives it."""
        allocator = _allocation._allocator.get()
        is_missing = isinstance(allocator, _allocation.NullAllocator)
        if is_missing and self._full_compile().needs_allocator:
            allocator(0, 0, None)

    def _exact_pass(self) -> Pass | None:
        found = passes.find(self._exact, frozenset()) or self._ask_front_end()
        if found and found.caveat:
            self._note(found.caveat, "compiles for NVIDIA GPUs")
        return found

    def _ask_front_end(self) -> Pass | None:
        """Tries each target until one accepts the call. Returns None if none could read it."""
        if self._exact in _rejections:
            self._raise_if_rejected(_rejections[self._exact])
        first = answer = _ask(self._call, self._targets[0], is_full=False)
        caveat = None
        for target in self._targets[1:]:
            if answer.error:
                answer = _ask(self._call, target, is_full=False)
                caveat = None if target.is_nvidia else f"only AMD's compiler takes {first.error}"
        if answer.unreadable:
            self._note(answer.unreadable)
            return None
        if answer.error:
            _rejections[self._exact] = first
            self._raise_if_rejected(first)
        found = Pass(frozenset(), caveat)
        passes.add(self._exact, found)
        return found

    def _full_compile(self) -> Answer:
        """Compiles for the log's target, if there is one.

        Calls with one tile share a compile in which all is aligned, whichever comes first. That
        one pipelines its loads, so it needs the most memory. If it fails, each has its own.
        """
        call, target = self._call, self._target
        if target is None or not self._exact:
            return Answer()
        if not self._log.assembles:
            self._log.not_compiled = self._log.not_compiled or _NOT_ASSEMBLED
            return Answer()
        shared = (target, variants.tile_key(call), self._log.size)
        if shared not in _full_compiles:
            _full_compiles[shared] = _ask(_aligned(call), target, is_full=True)
        answer = _full_compiles[shared]
        if answer.error or answer.too_large:
            hints = tuple(each.hint for each in call.arguments if each.type != CONSTANT)
            own = (shared, self._exact, hints)
            if own not in _full_compiles:
                _full_compiles[own] = _ask(call, target, is_full=True)
            answer = _full_compiles[own]
        if answer.unreadable:
            self._note(answer.unreadable)
        return answer

    def _raise_if_rejected(self, answer: Answer) -> None:
        if answer.error is None:
            return
        if answer.does_not_assemble:
            raise PTXASError(answer.error)
        kernel = f"{self._call.name}, for {self._target.name}" if self._target else self._call.name
        if answer.fails_assertion:
            raise StaticAssertionError(f"{kernel}: {answer.error}")
        raise DoesNotCompileError(f"{kernel}: {answer.error}", answer.place)

    def _note(self, why: str, what: str = "compiles") -> None:
        self._log.not_compiled = f"whether {self._call.name} {what} ({why})"


def _ask(call: Call, target: Target, *, is_full: bool) -> Answer:
    constants = call.map(lambda each: each.value if each.type == CONSTANT else None)
    try:
        kernel = sending.pack_function(call.kernel)
        launch = sending.pack((constants, call.specialization, call.options))
    except CannotSendError as error:
        return Answer(unreadable=str(error))
    return compile_client.ask(Request(kernel.pickled, launch.pickled, target, is_full))


def _aligned(call: Call) -> Call:
    """Returns the call as if each pointer and integer that Triton looks at were aligned."""

    def hint(argument: Argument) -> Any:
        is_unaligned = argument.type != CONSTANT and argument.hint == ""
        return MULTIPLE_OF_16 if is_unaligned else argument.hint

    types = (kind for kind, _ in call.specialization)
    specialization = list(zip(types, call.map(hint).values(), strict=True))
    return dataclasses.replace(call, specialization=specialization)
