"""The probes of linear attention, in the order of reports.

Each is a function of its name in one of the modules here, which yields its trials of one variant.
The trials of `combinations` are generated, and `cases` has those on the user's own cases.
"""

from tritonbench_attn.gate.catalog import CASES, COMBINATIONS, Probe

PROBES_BY_MODULE = {
    "generated": (
        Probe(
            COMBINATIONS, "a fault that needs two or three ingredients at once, on generated cases"
        ),
    ),
    "extremes": (
        Probe("decay", "overflow, a clamp or a lost term at the ends of the range of log_decay"),
        Probe("correction", "a triangular solve that is unstable or cut short", needs_claim=True),
        Probe("scale", "a scale that breaks when it is 0, negative, tiny or large"),
        Probe("accumulation", "a state, a decay or a sum of decays that is held too coarsely"),
        Probe("handover", "a state that loses something on its way from one call to the next"),
    ),
    "sizes": (
        Probe(
            "sweep", "a fault at one head dim, one size of group or one short length", is_slow=True
        ),
        Probe("models", "a fault in a path that a real model's heads and dims take", is_slow=True),
        Probe("long", "a fault past some number of tokens, sequences or slots", is_slow=True),
        Probe("offsets", "offsets that overflow 32 bits", is_slow=True),
    ),
    "calling": (
        Probe("training", "code that works without gradients and breaks with them, or the reverse"),
        Probe(
            "checkpoint", "an in-place edit of an input, which breaks checkpointing", is_slow=True
        ),
        Probe("device", "a tensor made on, or a launch sent to, another device than q's"),
        Probe("strides", "code that assumes contiguous inputs, states or gradients"),
        Probe(
            "state",
            "a cached result or table of chunks, a shared buffer, or a damaged saved tensor",
        ),
        Probe("race", "an answer that is wrong only now and then", is_slow=True),
        Probe("stream", "a launch on another stream than the current one", is_slow=True),
        Probe("compile", "an answer that changes under torch.compile", is_full_only=True),
        Probe(CASES, "a wrong answer on the cases that were asked for", needs_claim=True),
    ),
}
PROBES = tuple(probe for probes in PROBES_BY_MODULE.values() for probe in probes)
