"""The probes, in the order of reports. Each has a module of its name here.

That module's `trials(scope)` yields its trials. One that also runs on the user's own cases has
`trials_of(case, scope)`, which is all that `cases` has. The trials of `combinations` are generated:
the axes draw each case, and its `generated_trial` makes a trial of that.
"""

from tritonbench_attn.gate.catalog import CASES, COMBINATIONS, INVARIANCE, Probe

PROBES = (
    Probe("features", "a feature that is ignored or misapplied on its own, in either pass"),
    Probe("training", "code that works without gradients and breaks with them, or the reverse"),
    Probe(
        "checkpoint",
        "an in-place edit of a mask or an input, which breaks gradient checkpointing",
        is_slow=True,
    ),
    Probe("device", "a tensor made on, or a launch sent to, another device than q's"),
    Probe(
        "causal",
        "a causal mask that is off by one, or anchored top-left or to the cache's capacity",
    ),
    Probe("window", "a window that is off by one, read as off at 0, or ignored on one side"),
    Probe("lengths", "padded keys that are counted, or a dropped tail of rows or keys"),
    Probe("head_dims", "a head dim that is cut short, or scaled as if padded"),
    Probe(
        "heads", "a wrong mapping or gradient sum over grouped heads, many heads or a large batch"
    ),
    Probe("gradients", "a wrong gradient through a softcap, or for sinks or a bias"),
    Probe(COMBINATIONS, "a fault that needs two or three ingredients at once, on generated cases"),
    Probe("models", "a fault in a path that a real model's heads and dims take", is_slow=True),
    Probe("extremes", "a feature that breaks at an end of its range, such as a scale of 0"),
    Probe("negative_logits", "NaN from very negative logits beside a partial tile"),
    Probe(
        "running_max",
        "a running maximum that starts finite, or a finite stand-in for a masked logit",
    ),
    Probe("large_logits", "overflow or clamping on large logits and values"),
    Probe("empty", "NaN or garbage from rows, sequences or splits that see no key"),
    Probe("accumulation", "a weak accumulator, biased rounding or a skipped rescale", is_slow=True),
    Probe(
        "long",
        "lengths, positions or offsets that overflow 16 bits, and faults past some length",
        is_slow=True,
    ),
    Probe("strides", "code that assumes contiguous inputs or a contiguous grad_output"),
    Probe("cache", "garbage in unused cache slots or pages that leaks, or a misread page table"),
    Probe("unwritten", "an output or gradient that is left uninitialised"),
    Probe("state", "a cached result or mask, a shared buffer, or a damaged saved tensor"),
    Probe(
        "race",
        "an answer that is wrong only now and then, or that varies when deterministic",
        is_slow=True,
    ),
    Probe("packed", "packed sequences that leak into each other, or take each other's positions"),
    Probe("masks", "a mask or score function that is ignored, or given the wrong indices"),
    Probe("blocks", "a block mask whose table is misread, in either pass", needs_claim=True),
    Probe(
        "lse",
        "a log-sum-exp in the wrong base, unscaled, without its sink, or with a wrong gradient",
    ),
    Probe("dropout", "dropout at the wrong rate or scale, or with wrong gradients"),
    Probe("fp32", "fp32 that silently runs as tf32 or less", needs_claim=True),
    Probe(
        "fp8", "a descale that is ignored, or taken from another sequence or head", needs_claim=True
    ),
    Probe(
        "serving", "a misread scale of a quantised cache, latent v, list of keys or tree of drafts"
    ),
    Probe(
        INVARIANCE,
        "bits that depend on the batch, or on decoding against prefill, if none should",
        needs_claim=True,
    ),
    Probe("stream", "a launch on another stream than the current one", is_slow=True),
    Probe("offsets", "offsets that overflow 32 bits", is_slow=True),
    Probe("compile", "an answer that changes under torch.compile", is_full_only=True),
    Probe(CASES, "a wrong answer on the cases that were asked for", needs_claim=True),
)
