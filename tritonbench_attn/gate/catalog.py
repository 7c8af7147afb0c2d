"""The probes, in the order in which they run. Each has a module of its name under `probes`."""

from dataclasses import dataclass

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.gate.covering import Space

LEVELS = ("default", "full")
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

PROBES = {
    "features": "a feature that is ignored or misapplied on its own, in either pass",
    "training": "code that works without gradients and breaks with them, or the reverse",
    "checkpoint": "an in-place edit of a mask or an input, which breaks gradient checkpointing",
    "device": "a tensor made on, or a launch sent to, another device than q's",
    "causal": "a causal mask that is off by one, or anchored top-left or to the cache's capacity",
    "window": "a window that is off by one, read as off at 0, or ignored on one side",
    "lengths": "padded keys that are counted, or a dropped tail of rows or keys",
    "head_dims": "a head dim that is cut short, or scaled as if padded",
    "heads": "a wrong mapping or gradient sum over grouped heads, many heads or a large batch",
    "gradients": "a wrong gradient through a softcap, or for sinks or a bias",
    COMBINATIONS: "a fault that needs two or three ingredients at once, on generated cases",
    "negative_logits": "NaN from very negative logits beside a partial tile",
    "running_max": "a running maximum that starts finite, or a finite stand-in for a masked logit",
    "large_logits": "overflow or clamping on large logits and values",
    "empty": "NaN or garbage from rows, sequences or splits that see no key",
    "accumulation": "a weak accumulator, biased rounding or a skipped rescale",
    "long": "lengths, positions or offsets that overflow 16 bits, and faults past some length",
    "strides": "code that assumes contiguous inputs or a contiguous grad_output",
    "cache": "garbage in unused cache slots or pages that leaks, or a misread page table",
    "unwritten": "an output or gradient that is left uninitialised",
    "state": "a cached result or mask, a shared buffer, or a damaged saved tensor",
    "race": "an answer that is wrong only now and then, or that varies when deterministic",
    "packed": "packed sequences that leak into each other, or take each other's positions",
    "masks": "a mask or score function that is ignored, or given the wrong indices",
    "lse": "a log-sum-exp in the wrong base, unscaled, without its sink, or with a wrong gradient",
    "dropout": "dropout at the wrong rate or scale, or with wrong gradients",
    "fp32": "fp32 that silently runs as tf32 or less",
    "fp8": "a descale that is ignored, or taken from another sequence or head",
    "serving": "a misread scale of a quantised cache, latent v, list of keys or tree of drafts",
    INVARIANCE: "bits that depend on the batch, or on decoding against prefill, if none should",
    "stream": "a launch on another stream than the current one",
    "offsets": "offsets that overflow 32 bits",
    "compile": "an answer that changes under torch.compile",
    CASES: "a wrong answer on the cases that were asked for",
}
FULL_ONLY = ("compile",)
# Those of the default level that ask nothing of a kernel beyond its claims, even when named.
USUAL = tuple(name for name in PROBES if name not in (CASES, INVARIANCE, *FULL_ONLY))


@dataclass(frozen=True)
class Outline:
    """What the gate set out to check of one kernel."""

    probes: tuple[str, ...]  # of each step, in order
    unclaimed: tuple[str, ...]  # keywords, dtypes and the backward
    convention: str | None = None  # if its signature is another library's
    space: Space | None = None  # which the generated trials are to cover


def choose_probes(config: CheckConfig) -> list[str]:
    """The probes that were named, else those of the level; given cases stand in for the latter."""
    named, has_cases = config.probes, not config.workload.is_default
    if config.level not in LEVELS:
        raise unknown("level", config.level, LEVELS)
    for name in (*named, *config.skipped_probes):
        if name not in PROBES:
            raise unknown("probe", name, PROBES)
    if config.trial is not None and len(set(named)) != 1:
        raise UsageError("--trial needs exactly one --probe")
    if CASES in named and not has_cases:
        raise UsageError(f"--probe {CASES} needs cases: give shape flags, --op, --model or a file")
    if config.minutes and config.trial is not None:
        raise UsageError("--minutes searches for new trials, so it does not go with --trial")
    if config.minutes and COMBINATIONS in config.skipped_probes:
        raise UsageError(f"--minutes searches with the probe {COMBINATIONS}, which is skipped")
    if config.batch_invariant and INVARIANCE in config.skipped_probes:
        raise UsageError(
            f"--batch-invariant is checked by the probe {INVARIANCE}, which is skipped"
        )
    if both := [name for name in named if name in config.skipped_probes]:
        raise UsageError(f"--probe and --skip-probe both name {both[0]}")
    if has_cases and config.trial is None:
        named = (*named, CASES, *[INVARIANCE] * (not named))
    if named and config.batch_invariant and config.trial is None:
        named = (*named, INVARIANCE)
    if named and config.minutes:
        named = (*named, COMBINATIONS)
    left_out = (CASES, *(() if config.level == "full" else FULL_ONLY))
    named = named or tuple(name for name in PROBES if name not in left_out)
    chosen = [name for name in PROBES if name in named and name not in config.skipped_probes]
    is_asked = config.batch_invariant or INVARIANCE in config.probes
    if any(name != INVARIANCE or is_asked for name in chosen):
        return chosen
    raise UsageError("--skip-probe leaves no probe to run")
