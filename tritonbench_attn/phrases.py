"""Small helpers for the sentences that every part of the product writes."""

import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_ESCAPED_BYTES = re.compile("[\\udc80-\\udcff]+")


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


def some(names: Iterable[str], most: int = 3) -> str:
    """Lists the first few of `names`, and says how many more there are."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + more


def printable(text: object) -> str:
    """Spells out the control characters in `text`. Tabs and line breaks stay."""
    # An ASCII locale hands over each byte of an accented path as a surrogate.
    text = _ESCAPED_BYTES.sub(_as_utf8, str(text))
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _as_utf8(found: re.Match[str]) -> str:
    return found[0].encode(errors="surrogateescape").decode(errors="surrogateescape")
