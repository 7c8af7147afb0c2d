"""Says since which commit a backend has been worse, by how much, and on which shapes."""

import shlex
from collections.abc import Callable, Iterator

from tritonbench_attn.phrases import count, some
from tritonbench_attn.report.change_table import interval_text
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.panels import key_length
from tritonbench_attn.report.text import percent_change
from tritonbench_attn.results.repeats import key_of
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.estimates import mean_effect
from tritonbench_attn.revisions.history import Point
from tritonbench_attn.revisions.onsets import Onset, onsets


def open_sentences(overview: Overview) -> Iterator[str]:
    """Yields a sentence for each regression that the newest runs have against their baselines."""
    for history in overview.histories:
        if history.since_baseline and history.since_baseline.comparison.regressions:
            still_open = (onset for onset in onsets(history) if onset.is_open)
            yield from (sentence(onset, overview.title_of) for onset in still_open)


def sentence(onset: Onset, title_of: Callable[[Point], str]) -> str:
    step = onset.step
    if onset.is_gradual:
        when = f"a little at a time, from {title_of(step.before)} to {title_of(step.after)}"
    else:
        when = f"{'since' if onset.is_open else 'at'} {title_of(step.after)}"
    verb = "is" if onset.is_open else "was"
    return f"{onset.backend} {verb} {onset.kind} {when}: {_size(onset)}"


def _size(onset: Onset) -> str:
    hit = [change.row for change in onset.changes]
    keys = set(map(key_of, hit))
    own = [c.row for c in onset.step.comparison.changes if c.row.backend == onset.backend]
    spared = [row for row in own if key_of(row) not in keys]
    text = f"{len(hit)} of its {count(len(own), 'row')}"
    effects = [change.effect for change in onset.changes if change.effect]
    if effects and onset.kind is Kind.SLOWER:
        mean = mean_effect(effects)
        text = f"time {percent_change(mean.ratio)} ({interval_text(mean)}) in {text}"

    modes = {row.mode for row in hit}
    if any(row.mode not in modes for row in spared):
        text += f", only in {' and '.join(sorted(modes))}"
    lengths = [key_length(row.case) for row in hit]
    others = [key_length(row.case) for row in spared if row.mode in modes]
    if others and min(lengths) > max(others):
        text += f", those with {min(lengths)} keys or more"
    elif others and max(lengths) < min(others):
        text += f", those with at most {max(lengths)} keys"
    elif spared:
        text += f" ({some(row.case_id for row in hit)})"
    return text


def remarks(onset: Onset) -> Iterator[str]:
    """Yields what else may explain it."""
    step = onset.step
    if step.before.has_same_code(step.after):
        yield f"The code is the same as at {step.before.label}, so look at the machine."
    elif not onset.is_gradual:
        yield f"The run before it was of {step.before.label}."
    if step.comparison.environment_changes:
        yield f"The environment changed: {'; '.join(step.comparison.environment_changes)}."


def bisect_command(onset: Onset) -> str | None:
    """Returns the command that searches the commits between the two runs, on the worst row."""
    good, bad = onset.step.before.commit, onset.step.after.commit
    program, _, test = (onset.changes[0].row.repro or "").partition(" ")
    if not (good and bad and good != bad and test) or onset.kind is Kind.MISSING:
        return None
    ends = shlex.join(["--good", good[:12], "--bad", bad[:12]])
    return f"{program} bisect {ends} {test}"
