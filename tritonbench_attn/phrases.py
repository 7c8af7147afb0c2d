"""Small helpers for the sentences that every part of the product writes."""

from collections.abc import Iterable


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


def some(names: Iterable[str], most: int = 3) -> str:
    """Lists the first few of `names`, and says how many more there are."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + more
