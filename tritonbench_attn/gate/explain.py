"""The text with which a failure explains itself."""

from tritonbench_attn.backends.binding import NoBackwardError
from tritonbench_attn.gate.wording import entry, map_text, opening, undefined_loads
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.verifier import Examination

_NO_BACKWARD = "if it has none, pass --mode fwd, or declare register_backend(fwd_only=True)"
_NOT_A_REFUSAL = (
    "torch or Triton raised this. To decline a case, raise it in your own code; if there is no "
    "backward here, pass --fwd-no-grad"
)


def explain(row: Row, examination: Examination, input_sizes: str | None = None) -> str:
    """Lays out all that is known of a trial that did not pass."""
    assert row.probe is not None
    lines = [opening(row.probe, row.case, examination.summary)]
    if row.steered_to:
        lines.append(entry("aimed at", f"the condition at {row.steered_to}", wrap=False))
    if input_sizes:
        lines.append(entry("inputs", input_sizes))
    if row.autotuned:
        lines.append(entry("config", "\n".join(row.autotuned), wrap=False))
    for label, place in zip(("raised at", "called at"), examination.places, strict=False):
        lines.append(entry(label, str(place), wrap=False))
    if row.undefined_loads:
        lines.append(entry("hint", undefined_loads(row.undefined_loads)))
    if isinstance(examination.error, NoBackwardError):
        lines.append(entry("hint", _NO_BACKWARD))
    if isinstance(examination.error, NotImplementedError):
        lines.append(entry("hint", _NOT_A_REFUSAL))
    if examination.error is None:
        lines += _details(row, examination)
    return "\n".join(lines)


def _details(row: Row, examination: Examination) -> list[str]:
    worst, lines = examination.worst, []
    wrong = dict.fromkeys(
        f.tensor for f in examination.findings if f.verdict != "pass" and f.tensor != "lossy"
    )
    right = dict.fromkeys(
        f.tensor for f in examination.findings if f.tensor not in (*wrong, "lossy")
    )
    if len(wrong) + len(right) > 1:
        fine = f"; within budget: {', '.join(right)}" if right else ""
        lines.append(entry("tensors", f"over budget: {', '.join(wrong)}{fine}"))
    if at := worst.worst:
        place = (
            f"sequence {at['sequence']}, head {at['head']}, {worst.position_name} {at['position']}"
        )
        values = f"{at['found']:.5g}, where the reference has {at['expected']:.5g}"
        lines.append(entry("worst", f"{worst.tensor}[{place}, column {at['column']}] is {values}"))
    if row.error_map:
        lines.append(entry("map", map_text(row.error_map), wrap=False))
    return lines
