"""Decides which backends take part in a run, and whether each runs a given case."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.errors import UsageError, require_known, summarize
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.reasons import Reason, Stop, joined

if TYPE_CHECKING:
    import torch

FWD_ONLY_REASON = Reason(
    Stop.FWD_ONLY, "fwd_only: it has no backward (name it with --only to try anyway)"
)


@dataclass(frozen=True)
class Selection:
    backends: tuple[str, ...]  # the baseline first
    named: frozenset[str]  # given to --only
    required: frozenset[str]  # asked for in any way: one that runs no case is a failure
    baselines: Mapping[str, str]  # by family
    olds: Mapping[str, str] = field(default_factory=dict)  # a backend's own baseline, NAME@REF

    @property
    def baseline(self) -> str | None:
        """The first baseline, which is the only one unless the problems are of several families."""
        return next(iter(self.baselines.values()), None)

    def against(self, olds: Mapping[str, str]) -> Selection:
        """Puts each of these backends after its old self, which becomes its baseline."""
        olds = {name: olds[name] for name in self.backends if name in olds}
        backends = []
        for name in self.backends:
            if name in olds:
                backends.append(olds[name])
            backends.append(name)
        named = self.named | {old for name, old in olds.items() if name in self.named}
        return Selection(tuple(backends), named, self.required | set(olds), {}, olds)


def select(
    known: Mapping[str, str],
    families: Collection[str],
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    kernels: Sequence[str] = (),
    rivals: Sequence[str] = (),
    baseline: str | None = None,
    default_baselines: Sequence[str] = (),
    adds_baseline: bool = True,
) -> Selection:
    """Chooses the backends of a run, from what the flags name.

    `known` gives each backend's family. One that is not named takes part only if that is among
    `families`. `kernels` are the names that --kernel loaded. `rivals` run beside them unless `only`
    is given, and are not required. Without `baseline` and `default_baselines`, no baseline runs.
    """
    explicit_baseline = [baseline] if baseline else []
    require_known("backend", (*only, *skip, *kernels, *explicit_baseline), known)
    for flag, names in (("--only", only), ("--baseline", explicit_baseline)):
        if both := [name for name in names if name in skip]:
            raise UsageError(f"{flag} and --skip both name {both[0]}")

    # A kernel that was loaded and then silently left out would look like one that passed.
    asked = list(only)
    if set(kernels).isdisjoint(only):
        asked += kernels
    able = [name for name, family in known.items() if family in families]
    beside = [name for name in rivals if name in able] if kernels and not only else []
    chosen = [*explicit_baseline, *beside, *(asked or able)]
    if adds_baseline and not only and not baseline:
        chosen = [*(name for name in default_baselines if name in able), *chosen]
    chosen = [name for name in dict.fromkeys(chosen) if name not in skip]
    if not chosen:
        raise UsageError("--skip leaves no backend to run")

    candidates = explicit_baseline
    if default_baselines and not baseline:
        candidates = [*(name for name in default_baselines if name in chosen), *chosen]
    baselines: dict[str, str] = {}
    for name in candidates:
        baselines.setdefault(known[name], name)
    chosen.sort(key=lambda name: name not in baselines.values())
    required = frozenset((*asked, *explicit_baseline)) - frozenset(skip)
    return Selection(tuple(chosen), frozenset(only), required, baselines)


@dataclass(frozen=True)
class Decision:
    skip_reason: Reason | None = None
    forced: bool = False  # a fwd_only backend's backward is attempted


def decide(
    backend: BaseBackend, case: BaseCase, mode: Mode, device: torch.device, named: bool
) -> Decision:
    """Applies the rule for `fwd_only`, then the limits. `named` means that --only gave this
    backend.
    """
    lacks_backward = mode.has_backward and backend.is_fwd_only(device)
    if lacks_backward and not named:
        return Decision(FWD_ONLY_REASON)
    if reasons := unsupported_reasons(backend, case, device):
        return Decision(joined(reasons))
    return Decision(forced=lacks_backward)


def unavailable_reason(backend: BaseBackend, device: torch.device) -> Reason | None:
    """Says why the backend runs nothing on this device. This may import its library."""
    if backend.devices is not None and device.type not in backend.devices:
        is_cuda_only = device.type == "cpu" and "cuda" in backend.devices
        stop = Stop.CUDA_ONLY if is_cuda_only else Stop.UNAVAILABLE
        return Reason(stop, f"runs on {' or '.join(backend.devices)}, not on {device.type}")
    try:
        text = backend.unavailable(device) if backend.unavailable else None
    except Exception as error:
        text = f"its library is broken: {summarize(error)}"
    return Reason(Stop.UNAVAILABLE, text) if text else None


def unsupported_reasons(backend: BaseBackend, case: BaseCase, device: torch.device) -> list[Reason]:
    """Says why the backend does not take a case, by all that it declares."""
    if backend.family != case.family:
        return [Reason(Stop.UNCLAIMED, f"it computes {backend.family} attention")]
    if reason := unavailable_reason(backend, device):
        return [reason]
    if reasons := list(backend.declared_obstacles(case)):
        return reasons
    own = backend.why_not(case, device) if backend.why_not else None
    if not own:
        return []
    texts = [own] if isinstance(own, str) else own
    return [Reason(Stop.LIMIT, text) for text in texts]
