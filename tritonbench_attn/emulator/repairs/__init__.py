"""Repairs to Triton's interpreter. They patch its private names, so each has a canary test."""

import functools

import triton

from tritonbench_attn.emulator.repairs import (
    aggregates,
    descriptors,
    fast_paths,
    faults,
    floats,
    language,
    launch,
    launch_api,
    libdevice,
    pointers,
    syntax,
)

TESTED_VERSIONS = ("3.6.0", "3.8.0", "3.9.0")
_REPAIRS = (
    *(launch_api, launch, language, floats, pointers, descriptors),
    *(faults, syntax, aggregates, libdevice, fast_paths),
)


@functools.cache
def apply() -> None:
    """Patches the interpreter, once. A failure is kept for the first launch to report."""
    try:
        for repair in _REPAIRS:
            repair.install()
    except (AttributeError, KeyError, TypeError) as error:
        # Importing triton must still work: torch imports it for backends that launch no kernel.
        launch.refuse(f"its internals have changed ({error})")
        return
    if triton.__version__ not in TESTED_VERSIONS:
        launch.before_first_launch.append(_self_test)


def _self_test() -> None:
    from tritonbench_attn.emulator.repairs.self_test import failed_checks

    if failed := failed_checks():
        launch.refuse(f"it failed the self-test ({'; '.join(failed)})")
