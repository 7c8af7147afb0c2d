"""Says what a probe is, and chooses the probes that a config asks for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritonbench_attn.errors import UsageError, require_known
from tritonbench_attn.family import DEFAULT_FAMILY, all_families, family_named

if TYPE_CHECKING:
    from tritonbench_attn.config import CheckConfig

CASES = "cases"  # runs only on cases that the user gives
COMBINATIONS = "combinations"  # its trials are generated
INVARIANCE = "invariance"  # runs only if it is claimed or named
# The ways in which it batches a sequence otherwise, by the name of their finding.
BATCHINGS = {
    "invariance alone": "run alone",
    "invariance in any batch": "run in a larger batch",
    "invariance at any position": "moved to another position",
    "invariance in decode": "decoded a token at a time",
    "invariance in chunks": "prefilled in chunks",
}


@dataclass(frozen=True)
class Probe:
    """A kind of fault that the gate looks for."""

    name: str
    looks_for: str
    is_full_only: bool = False  # it is too slow for the default level
    is_slow: bool = False  # even its smallest trial is, so the quick level leaves it out
    needs_claim: bool = False  # most kernels get no trial of it, so no report remarks on that

    def is_in_level(self, level: str) -> bool:
        if level == "quick":
            return not (self.is_slow or self.is_full_only)
        return level == "full" or not self.is_full_only


def probes_of(family: str) -> dict[str, Probe]:
    return {probe.name: probe for probe in family_named(family).probes}


def probe_names() -> list[str]:
    """Lists the probes of every family. Two families may each have a probe of one name."""
    return list(dict.fromkeys(probe.name for each in all_families() for probe in each.probes))


def usual_probes(family: str = DEFAULT_FAMILY) -> list[str]:
    """Returns those of the default level that ask nothing of a kernel beyond its claims."""
    default = [probe.name for probe in probes_of(family).values() if not probe.is_full_only]
    return [name for name in default if name not in (CASES, INVARIANCE)]


def choose_probes(config: "CheckConfig", family: str = DEFAULT_FAMILY) -> list[str]:
    """Returns the probes that are to run, in order. Raises UsageError if the config conflicts."""
    require_usable_probes(config)
    known, asked = probes_of(family), _asked_for(config, family)
    named = [*config.probes, INVARIANCE] if config.batch_invariant else config.probes
    if absent := [name for name in named if name not in known]:
        raise UsageError(
            f"{family} attention has no probe {absent[0]!r}: it has {', '.join(known)}"
        )
    chosen = [name for name in known if name in asked and name not in config.skipped_probes]
    chosen.sort(key=lambda name: name != COMBINATIONS)  # they meet most faults within a few trials
    is_invariance_asked = config.batch_invariant or INVARIANCE in config.probes
    if not chosen or (chosen == [INVARIANCE] and not is_invariance_asked):
        raise UsageError("--skip-probe leaves no probe to run")
    return chosen


def is_traced(config: "CheckConfig", family: str) -> bool:
    """Whether the gate watches the kernel's own code, and steers further trials by it."""
    is_brief = config.level == "quick" or config.trial is not None or config.debug
    return not is_brief and COMBINATIONS in choose_probes(config, family)


def _asked_for(config: "CheckConfig", family: str) -> set[str]:
    """Returns the probes that were named, else those of the level or those for the given cases."""
    asked = set(config.probes)
    if config.trial is not None:
        return asked
    if not config.workload.is_default:
        asked |= {CASES} if asked else {CASES, INVARIANCE}
    if not asked:
        probes = probes_of(family).values()
        return {probe.name for probe in probes if probe.is_in_level(config.level)} - {CASES}
    if config.batch_invariant:
        asked.add(INVARIANCE)
    if config.minutes:
        asked.add(COMBINATIONS)
    return asked


def require_usable_probes(config: "CheckConfig") -> None:
    """Refuses the flags about probes that no kernel could be gated with."""
    named, skipped = config.probes, config.skipped_probes
    require_known("probe", (*named, *skipped), probe_names())
    if config.trial is not None and len(set(named)) != 1:
        raise UsageError("--trial needs exactly one --probe")
    if CASES in named and config.workload.is_default:
        raise UsageError(f"--probe {CASES} needs cases: give shape flags, --op, --model or a file")
    if config.minutes and config.trial is not None:
        raise UsageError("--minutes searches for new trials, so it does not go with --trial")
    if config.minutes and COMBINATIONS in skipped:
        raise UsageError(f"--minutes searches with the probe {COMBINATIONS}, which is skipped")
    if config.batch_invariant and INVARIANCE in skipped:
        raise UsageError(
            f"--batch-invariant is checked by the probe {INVARIANCE}, which is skipped"
        )
    if both := [name for name in named if name in skipped]:
        raise UsageError(f"--probe and --skip-probe both name {both[0]}")
