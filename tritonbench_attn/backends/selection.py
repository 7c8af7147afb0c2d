"""Which backends take part in a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tritonbench_attn.backends.backend import DESCALES, KV_DESCALES, Backend
from tritonbench_attn.errors import UsageError, summarize, unknown
from tritonbench_attn.families.softmax.case import FEATURES, Case, features_of
from tritonbench_attn.problem import Mode

if TYPE_CHECKING:
    import torch

FWD_ONLY_REASON = "fwd_only: it has no backward (name it with --only to try anyway)"


@dataclass(frozen=True)
class Selection:
    backends: tuple[str, ...]  # the baseline first
    named: frozenset[str]  # given to --only
    required: frozenset[str]  # asked for in any way: one that runs no case is a failure
    baseline: str | None
    olds: Mapping[str, str] = field(default_factory=dict)  # a backend's own baseline, NAME@REF

    def against(self, olds: Mapping[str, str]) -> Selection:
        """Each of these backends follows its old self, which is its baseline."""
        olds = {name: olds[name] for name in self.backends if name in olds}
        backends = (each for name in self.backends for each in (olds.get(name), name) if each)
        named = self.named | {old for name, old in olds.items() if name in self.named}
        return Selection(tuple(backends), named, self.required | set(olds), None, olds)


def select(
    known: Sequence[str],
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    kernels: Sequence[str] = (),
    rivals: Sequence[str] = (),
    baseline: str | None = None,
    default_baseline: str | None = None,
    adds_baseline: bool = True,
) -> Selection:
    """`kernels` are the names that --kernel loaded. With no baseline of either kind, none runs.

    `rivals` run beside the kernels unless `only` is given, and are not required.
    """
    explicit_baseline = [baseline] if baseline else []
    for name in (*only, *skip, *kernels, *explicit_baseline):
        if name not in known:
            raise unknown("backend", name, known)
    for flag, names in (("--only", only), ("--baseline", explicit_baseline)):
        if both := [name for name in names if name in skip]:
            raise UsageError(f"{flag} and --skip both name {both[0]}")

    # A kernel that was loaded and then silently left out would look like one that passed.
    asked = [*only, *(() if set(kernels) & set(only) else kernels)]
    beside = rivals if kernels and not only else ()
    chosen = [*explicit_baseline, *beside, *(asked or known)]
    if default_baseline and adds_baseline and not only and not baseline:
        chosen.insert(0, default_baseline)
    chosen = [name for name in dict.fromkeys(chosen) if name not in skip]
    if not chosen:
        raise UsageError("--skip leaves no backend to run")

    if default_baseline and not baseline:
        baseline = default_baseline if default_baseline in chosen else chosen[0]
    chosen.sort(key=lambda name: name != baseline)
    required = frozenset((*asked, *explicit_baseline)) - frozenset(skip)
    return Selection(tuple(chosen), frozenset(only), required, baseline)


@dataclass(frozen=True)
class Decision:
    skip_reason: str | None = None
    forced: bool = False  # a fwd_only backend's backward is attempted


def decide(backend: Backend, case: Case, mode: Mode, device: torch.device, named: bool) -> Decision:
    """The selection rule. `named` means that the user gave this backend to --only."""
    lacks_backward = mode.has_backward and backend.is_fwd_only(device)
    if lacks_backward and not named:
        return Decision(FWD_ONLY_REASON)
    if reasons := unsupported_reasons(backend, case, device):
        return Decision("; ".join(reasons))
    return Decision(forced=lacks_backward)


def unavailable_reason(backend: Backend, device: torch.device) -> str | None:
    """Why the backend runs nothing on this device. This may import its library."""
    if backend.devices is not None and device.type not in backend.devices:
        return f"runs on {' or '.join(backend.devices)}, not on {device.type}"
    try:
        return backend.unavailable(device) if backend.unavailable else None
    except Exception as error:
        return f"its library is broken: {summarize(error)}"


def unsupported_reasons(backend: Backend, case: Case, device: torch.device) -> list[str]:
    if reason := unavailable_reason(backend, device):
        return [reason]
    if reasons := list(_declared_reasons(backend, case)):
        return reasons
    own = backend.why_not(case, device) if backend.why_not else None
    return [own] if isinstance(own, str) and own else list(own or ())


def keywords_used(backend: Backend, case: Case) -> list[str]:
    """The keywords that a backend has to name in order to express a case."""
    takes_dense_mask = "mask" in backend.features and "mask_mod" not in backend.features
    instead: dict[str | None, str | None] = {
        "mask_mod": "mask" if takes_dense_mask else "mask_mod",
        "bias": "relative_bias" if case.bias == "relative" else "bias",
        "kv_lens": None if case.packed_kv else "kv_lens",
    }
    declared = [FEATURES[name].keyword for name in features_of(case)]
    used = [instead.get(keyword, keyword) for keyword in declared]
    used += DESCALES * (case.dtype == "fp8") + KV_DESCALES * bool(case.kv_dtype)
    return [keyword for keyword in dict.fromkeys(used) if keyword]


def _declared_reasons(backend: Backend, case: Case) -> Iterator[str]:
    tried_dtypes = backend.dtypes or (*backend.claimed_dtypes, "fp32")
    if case.dtype not in tried_dtypes:
        yield f"no {case.dtype} support"
        return
    used = keywords_used(backend, case)
    if unclaimed := [name for name in used if name not in backend.features]:
        yield f"does not claim {', '.join(unclaimed)}"
    elif case.kv_dtype and case.kv_dtype not in backend.claimed_kv_dtypes:
        yield f"does not claim an {case.kv_dtype} cache (see kv_dtypes in register_backend)"
    present = [*used, *["v_from_k"] * case.v_from_k]
    if absent := [name for name in backend.needs if name not in present]:
        yield f"runs only cases with {', '.join(absent)}"
    if backend.contiguous and case.v_from_k and case.d_head_v < case.d_head:
        yield "it takes only contiguous tensors, and v is a slice of k"
    if backend.head_dims is not None:
        for dim in sorted({case.d_head, case.d_head_v}):
            if dim not in backend.head_dims:
                yield f"no head dim {dim}"
    if backend.unequal_head_dims is False and case.d_head != case.d_head_v:
        yield "v's head dim must equal q's"
    if not backend.gqa and case.group_size > 1:
        yield "no grouped heads"
    if not backend.unequal_lengths and any(queries != keys for queries, keys in case.lengths):
        yield "query and key lengths must be equal"
    lengths = {case.seq_len, case.seq_len_kv, *(case.q_lens or ()), *(case.kv_lens or ())}
    if any(length % backend.seq_multiple for length in lengths):
        yield f"lengths must be multiples of {backend.seq_multiple}"
