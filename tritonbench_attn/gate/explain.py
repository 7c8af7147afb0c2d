"""The text with which a failure explains itself."""

import math

import torch

from tritonbench_attn.backends.binding import NoBackwardError
from tritonbench_attn.gate.wording import entry, opening, undefined_loads
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.finding import Finding
from tritonbench_attn.verify.verifier import Outcome

_COLUMNS, _LINES = 64, 8
_LEGEND = ". within budget   o up to 4x   # beyond   N NaN or infinite"
_NO_BACKWARD = "if it has none, pass --mode fwd, or declare register_backend(fwd_only=True)"
_NOT_A_REFUSAL = (
    "torch or Triton raised this. To decline a case, raise it in your own code; if there is no "
    "backward here, pass --fwd-no-grad"
)


def explain(row: Row, outcome: Outcome, input_sizes: str | None = None) -> str:
    """Lays out all that is known of a trial that did not pass."""
    assert row.probe is not None
    lines = [opening(row.probe, row.case, outcome.summary)]
    if row.steered_to:
        lines.append(entry("aimed at", f"the condition at {row.steered_to}", wrap=False))
    if input_sizes:
        lines.append(entry("inputs", input_sizes))
    if row.autotuned:
        lines.append(entry("config", "\n".join(row.autotuned), wrap=False))
    for label, place in zip(("raised at", "called at"), outcome.places, strict=False):
        lines.append(entry(label, str(place), wrap=False))
    if row.undefined_loads:
        lines.append(entry("hint", undefined_loads(row.undefined_loads)))
    if isinstance(outcome.error, NoBackwardError):
        lines.append(entry("hint", _NO_BACKWARD))
    if isinstance(outcome.error, NotImplementedError):
        lines.append(entry("hint", _NOT_A_REFUSAL))
    if outcome.error is None:
        lines += _details(outcome)
    return "\n".join(lines)


def _details(outcome: Outcome) -> list[str]:
    worst, lines = outcome.worst, []
    wrong = dict.fromkeys(
        f.tensor for f in outcome.findings if f.verdict != "pass" and f.tensor != "lossy"
    )
    right = dict.fromkeys(f.tensor for f in outcome.findings if f.tensor not in (*wrong, "lossy"))
    if len(wrong) + len(right) > 1:
        fine = f"; within budget: {', '.join(right)}" if right else ""
        lines.append(entry("tensors", f"over budget: {', '.join(wrong)}{fine}"))
    if at := worst.worst:
        place = (
            f"sequence {at['sequence']}, head {at['head']}, {worst.position_name} {at['position']}"
        )
        values = f"{at['found']:.5g}, where the reference has {at['expected']:.5g}"
        lines.append(entry("worst", f"{worst.tensor}[{place}, column {at['column']}] is {values}"))
    if worst.row_ratios is not None:
        lines.append(entry("map", error_map(worst), wrap=False))
    return lines


def error_map(finding: Finding) -> str:
    """Draws the error: a line for each sequence and head, a character for each run of positions."""
    assert finding.row_ratios is not None and finding.coordinates is not None
    ratios, places = finding.row_ratios.double(), finding.coordinates
    pairs, line = places[:, :2].unique(dim=0, return_inverse=True)
    length = int(places[:, 2].max()) + 1
    step = 1 << (math.ceil(length / _COLUMNS) - 1).bit_length()  # so that cells end with tiles
    columns = math.ceil(length / step)
    cells = torch.full((len(pairs) * columns,), -1.0, dtype=torch.float64, device="cpu")
    cells.scatter_reduce_(0, line * columns + places[:, 2] // step, ratios, "amax")
    cells = cells.view(len(pairs), columns)

    shown = cells.amax(1).argsort(descending=True, stable=True)[:_LINES].sort().values.tolist()
    labels = ["seq {} head {}".format(*pairs[index].tolist()) for index in shown]
    lines = [f"{finding.tensor}, {finding.position_name}s 0 to {length - 1}, {step} to a character"]
    lines += [
        f"{label:{max(map(len, labels))}} |{''.join(map(_mark, cells[index].tolist()))}|"
        for label, index in zip(labels, shown, strict=True)
    ]
    if hidden := len(pairs) - len(shown):
        bad = int((cells.amax(1) > 1).sum()) - int((cells[shown].amax(1) > 1).sum())
        lines.append(f"and {hidden} more heads, {bad} of them over budget")
    if float(ratios.max()) <= 1:
        lines.append("no row is over its own budget: the error is spread over all of them")
    return "\n".join([*lines, _LEGEND])


def _mark(ratio: float) -> str:
    if ratio < 0:
        return " "
    if ratio <= 1:
        return "."
    if ratio <= 4:
        return "o"
    return "#" if math.isfinite(ratio) else "N"
