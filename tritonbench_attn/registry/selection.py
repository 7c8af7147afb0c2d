"""Which backends take part in a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.errors import UsageError, unknown


@dataclass(frozen=True)
class Selection:
    backends: tuple[str, ...]  # the baseline first
    named: frozenset[str]  # given to --only
    required: frozenset[str]  # asked for in any way: one that runs no case is a failure
    baseline: str | None
    olds: Mapping[str, str] = field(default_factory=dict)  # a backend's own baseline, NAME@REF

    def against(self, olds: Mapping[str, str]) -> "Selection":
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
