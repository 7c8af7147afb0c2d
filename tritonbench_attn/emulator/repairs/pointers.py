"""Memory as strict as a GPU's can be: checked for bounds, races and undefined values.

A pointer argument's type object is given the extent of its allocation. The interpreter hands
that object on through pointer arithmetic, so every access knows which argument it came from.
Pointers that a kernel makes from integers have no known extent and are not checked.
"""

import copy
import functools
import os
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritonbench_attn.emulator.repairs import learning
from tritonbench_attn.emulator.repairs.call import is_generated
from tritonbench_attn.emulator.repairs.faults import OutOfBoundsError
from tritonbench_attn.emulator.repairs.floats import HELD_AS_BITS, Array, handle_of, values_of
from tritonbench_attn.emulator.repairs.races import AccessKind, Allocation, Lanes, Races
from tritonbench_attn.emulator.repairs.reading import read
from tritonbench_attn.launches import launch_log
from tritonbench_attn.user_code.frames import kernel_line

SWITCH = "TRITONBENCH_ATTN_UNDEFINED_LOADS"

_may_poison = False
_races: Races | None = None


def begin_launch(kernel: Any, races: Races | None) -> None:
    global _may_poison, _races
    _may_poison = not is_generated(kernel) and os.environ.get(SWITCH) != "zero"
    _races = races


def end_launch() -> None:
    global _races
    _races = None
    learning.stop_following()


def bind(pointer: TensorHandle, argument: str, tensor: Any) -> None:
    """Records that `pointer` points into `tensor`."""
    storage = interpreter._unwrap_tensor(tensor).untyped_storage()
    _set_allocation(pointer, Allocation(argument, storage.data_ptr(), storage.nbytes()))


def _allocation_of(pointer: TensorHandle) -> Allocation | None:
    return getattr(pointer.dtype, "allocation", None)


def _set_allocation(pointer: TensorHandle, allocation: Allocation | None) -> TensorHandle:
    pointer.dtype = copy.copy(pointer.dtype)
    pointer.dtype.allocation = allocation
    return pointer


def check(
    kind: AccessKind, pointers: TensorHandle, mask: TensorHandle, stored: TensorHandle | None = None
) -> None:
    """Holds an access to its allocation's bounds, and shows it to the race detector."""
    allocation = _allocation_of(pointers)
    if allocation is None:
        return
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    _check_bounds(kind, allocation, pointers.data, mask.data, size)
    if _races and _races.found is None:
        changes = None if stored is None else lambda: _changes(pointers, mask.data, stored)
        lanes = Lanes(pointers.data, mask.data, size, changes)
        _races.add(kind, allocation, lanes, learning.learned_from((pointers, mask)))


def _check_bounds(
    kind: AccessKind, allocation: Allocation, addresses: Array, mask: Array, size: int
) -> None:
    first, last = allocation.start, allocation.start + allocation.nbytes - size
    if first <= int(addresses.min()) and int(addresses.max()) <= last:
        return
    outside = np.logical_and(mask, (addresses < first) | (addresses > last))
    if outside.any():
        element = (int(addresses[outside].view(np.int64)[0]) - first) // size
        raise OutOfBoundsError(
            f"out-of-bounds {kind.name.lower()} through argument `{allocation.argument}`: element "
            f"{element} of an allocation of {allocation.nbytes // size}"
        )


def _changes(pointers: TensorHandle, mask: Array, stored: TensorHandle) -> Array:
    old, new = values_of(held(pointers, mask, stored)), values_of(stored)
    changes: Array = (old != new) & ((old == old) | (new == new))  # NaN is NaN
    return changes


def held(pointers: TensorHandle, mask: Array, like: TensorHandle) -> TensorHandle:
    """Reads what memory holds, with `like` in the lanes that are off. It checks nothing."""
    other = np.broadcast_to(like.data, pointers.data.shape)
    return TensorHandle(read(pointers.data, mask, other, _allocation_of(pointers)), like.dtype)


def _synchronize(pointers: TensorHandle, mask: Array, seen: TensorHandle, order: str) -> None:
    """Tells the race detector of an atomic, and marks its result with what it could reveal."""
    if _races:
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        acquires, releases = "ACQUIRE" in order, "RELEASE" in order
        ordering = _races.ordering
        seen.learned = ordering.atomic(addresses, seen.data, acquires=acquires, releases=releases)
        learning.follow(ordering)


def _order_among_programs(order: Any, scope: Any) -> str:
    """Returns an atomic's semantics. One whose scope is its own program orders no other."""
    return "RELAXED" if scope == interpreter._ir.MEM_SYNC_SCOPE.CTA else str(order.name)


@functools.cache
def _nan(name: str) -> Array:
    data: Array = handle_of([np.nan], tl.dtype(name)).data
    return data


def _filled(pointers: TensorHandle, value: Array | int) -> TensorHandle:
    dtype = pointers.get_element_ty()
    return TensorHandle(
        np.full(pointers.data.shape, value, interpreter._get_np_dtype(dtype)), dtype
    )


def _undefined_lanes(pointers: TensorHandle, mask: Array) -> TensorHandle | None:
    """Returns NaN for masked lanes without `other`, or None for the zeros that GPUs give."""
    log, dtype = launch_log.active, pointers.get_element_ty()
    is_undefined = _may_poison and dtype.is_floating() and not mask.all()
    if not (log and is_undefined):
        return None
    line = kernel_line()
    if not log.poisons(line):
        return None
    log.poisoned[line] = None
    return _filled(pointers, _nan(dtype.name))


def _install_loads_and_stores() -> None:
    def checked_load(
        self: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any
    ) -> Any:
        is_flag = named.get("is_volatile", rest[-1] if rest else False)  # as kernels wait on one
        check(AccessKind.ATOMIC if is_flag else AccessKind.LOAD, pointers, mask)
        other = _undefined_lanes(pointers, mask.data) if other is None else other
        loaded = held(pointers, mask.data, _filled(pointers, 0) if other is None else other)
        loaded.dtype = pointers.get_element_ty()
        if is_flag:
            _synchronize(pointers, mask.data, loaded, "ACQUIRE")
        return loaded

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        check(AccessKind.STORE, pointers, mask, value)
        return interpreter._interpreter.store(pointers.data, value.data, mask.data)

    InterpreterBuilder.create_masked_load = checked_load
    InterpreterBuilder.create_masked_store = checked_store


def _install_block_pointer_padding() -> None:
    """Pads block pointers with zeros by default, as kernels such as xformers' expect."""
    load = tl.core.load

    @functools.wraps(load)
    def padded_load(pointer: Any, *rest: Any, **named: Any) -> Any:
        if named.get("boundary_check") and not named.get("padding_option"):
            named["padding_option"] = "zero"
        return load(pointer, *rest, **named)

    tl.load = tl.core.load = tl.core.builtin(padded_load)


def _install_atomics() -> None:
    update, swap = InterpreterBuilder.create_atomic_rmw, InterpreterBuilder.create_atomic_cas

    def checked_update(
        self: Any, op: Any, pointers: Any, value: Any, mask: Any, order: Any, scope: Any
    ) -> Any:
        check(AccessKind.ATOMIC, pointers, mask)
        if op == interpreter._ir.ATOMIC_OP.FADD and value.dtype.name in HELD_AS_BITS:
            before = _add_in_turn(pointers, value, mask)
        elif op == interpreter._ir.ATOMIC_OP.XCHG:  # The interpreter exchanges only integers.
            bits = TensorHandle(value.data.view(f"i{value.data.itemsize}"), value.dtype)
            before = update(self, op, pointers, bits, mask, order, scope)
            before.data = before.data.view(value.data.dtype)
        else:
            before = update(self, op, pointers, value, mask, order, scope)
        _synchronize(pointers, mask.data, before, _order_among_programs(order, scope))
        return before

    def checked_swap(self: Any, pointers: Any, old: Any, new: Any, order: Any, scope: Any) -> Any:
        every_lane = TensorHandle(np.array(True), tl.int1)
        check(AccessKind.ATOMIC, pointers, every_lane)
        before = swap(self, pointers, old, new, order, scope)
        _synchronize(pointers, every_lane.data, before, _order_among_programs(order, scope))
        return before

    InterpreterBuilder.create_atomic_rmw = checked_update
    InterpreterBuilder.create_atomic_cas = checked_swap


def _add_in_turn(pointers: Any, value: Any, mask: Any) -> TensorHandle:
    """Does an atomic add in bf16. Lanes that share an address take turns."""
    before = _filled(pointers, 0)
    waiting = np.flatnonzero(mask.data)
    while waiting.size:
        _, firsts = np.unique(pointers.data.flat[waiting], return_index=True)
        lanes = waiting[firsts]
        targets = TensorHandle(pointers.data.flat[lanes], pointers.dtype)
        added, every = TensorHandle(value.data.flat[lanes], value.dtype), np.ones(len(lanes), bool)
        old = held(targets, every, added)
        total = handle_of(values_of(old) + values_of(added), value.dtype)
        interpreter._interpreter.store(targets.data, total.data, every)
        before.data.flat[lanes] = old.data
        waiting = np.delete(waiting, firsts)
    return before


def _install_provenance() -> None:
    """Follows a pointer through casts, and forgets its argument if it may come from two."""

    def merging(combine: Any) -> Any:
        def merged(self: Any, *operands: Any) -> Any:
            result = combine(self, *operands)
            if _allocation_of(operands[-1]) is not _allocation_of(operands[-2]):
                _set_allocation(result, None)
            return result

        return merged

    for name in ("create_select", "create_join", "create_cat"):
        setattr(InterpreterBuilder, name, merging(getattr(InterpreterBuilder, name)))
    bitcast = InterpreterBuilder.create_bitcast

    def cast_pointer(self: Any, source: Any, dtype: Any) -> Any:
        result = bitcast(self, source, dtype)
        return _set_allocation(result, _allocation_of(source)) if result.dtype.is_ptr() else result

    InterpreterBuilder.create_bitcast = cast_pointer


def install() -> None:
    learning.install()
    _install_loads_and_stores()
    _install_block_pointer_padding()
    _install_atomics()
    _install_provenance()
