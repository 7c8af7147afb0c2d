"""How a command ended. Its exit code, and the first line of every report, come from this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tritonbench_attn.errors import ExitCode
from tritonbench_attn.progress import log

_MOST_IN_A_HEADLINE = 3


class Complaint(NamedTuple):
    """Something that keeps a command from exiting 0."""

    code: ExitCode
    text: str
    advice: str = ""  # a sentence on what to do about it


def failure(text: str, advice: str = "") -> Complaint:
    return Complaint(ExitCode.VERDICT_FAILED, text, advice)


def doubt(text: str, advice: str = "") -> Complaint:
    return Complaint(ExitCode.COULD_NOT_RUN, text, advice)


def exit_code(complaints: Iterable[Complaint]) -> ExitCode:
    """Returns the code to exit with. A failure wins over a doubt."""
    return min((complaint.code for complaint in complaints), default=ExitCode.OK)


@dataclass(frozen=True)
class Outcome:
    complaints: Sequence[Complaint]
    claim: str = ""  # what a pass has shown

    @property
    def exit_code(self) -> ExitCode:
        return exit_code(self.complaints)

    @property
    def word(self) -> Literal["pass", "fail", "undecided"]:
        if not self.complaints:
            return "pass"
        return "fail" if self.exit_code is ExitCode.VERDICT_FAILED else "undecided"

    @property
    def reason(self) -> str:
        """Why it ended so, in a few words."""
        if not self.complaints:
            return self.claim
        texts = [complaint.text for complaint in self._decisive]
        shown = texts[:_MOST_IN_A_HEADLINE]
        if len(texts) > len(shown):
            shown.append(f"and {len(texts) - len(shown)} more")
        return "; ".join(shown)

    @property
    def headline(self) -> str:
        return f"{self.word.upper()}: {self.reason}"

    @property
    def next_step(self) -> str:
        """What to do next. It is empty after a pass."""
        return next((each.advice for each in self._decisive if each.advice), "")

    @property
    def others(self) -> list[Complaint]:
        """The complaints that the headline leaves out."""
        shown = self._decisive[:_MOST_IN_A_HEADLINE]
        return [each for each in dict.fromkeys(self.complaints) if each not in shown]

    @property
    def _decisive(self) -> list[Complaint]:
        code = self.exit_code
        return [each for each in dict.fromkeys(self.complaints) if each.code is code]


def log_complaints(outcome: Outcome) -> None:
    """Repeats the complaints on stderr, where they are seen after a long or a redirected report."""
    for complaint in outcome.complaints:
        log(complaint.text)


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the outcome of several commands together."""
    complaints = [complaint for outcome in outcomes for complaint in outcome.complaints]
    claims = dict.fromkeys(outcome.claim for outcome in outcomes if outcome.claim)
    return Outcome(complaints, "; ".join(claims))
