"""Reconciles --op and --variant with the backends that the user named."""

from collections.abc import Iterable
from dataclasses import replace

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.case import LINEAR_OP, LinearCase
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.workloads.workload import Sweep, Workload


def narrowed(backend: BaseBackend, workload: Workload) -> BaseBackend:
    """Returns the backend with only the variants that were asked for.

    Raises UsageError if its signature rules those out.
    """
    if isinstance(backend, LinearBackend):
        return backend.narrowed(workload.variants) if workload.variants else backend
    if workload.family == LinearCase.family:
        raise UsageError(
            f"{backend.name} computes softmax attention: a linear kernel names log_decay or beta, "
            "or declares register_backend(variants=[...])"
        )
    return backend


def suited_to(backend: BaseBackend, workload: Workload) -> Workload:
    """Fills in the operator and the variants that a backend implies, where the flags do not."""
    backend = narrowed(backend, workload)
    if not isinstance(backend, LinearBackend) or workload.has_source:
        return workload
    if workload.variants or workload.ops not in ((), (LINEAR_OP,)):
        return workload
    return replace(workload, options={**workload.options, "variant": backend.claimed_variants})


def variants_of(cases: Iterable[BaseCase]) -> Sweep:
    """Returns the options that narrow a gate to the variants of these cases."""
    variants = dict.fromkeys(case.variant for case in cases if isinstance(case, LinearCase))
    return {"variant": tuple(variants)} if variants else {}


def variant_flags(workload: Workload) -> list[str]:
    return ["--variant", ",".join(workload.variants)] if workload.variants else []
