"""Records the choices of a launch that the compiler, too, would make from its constants.

The compiler never looks at the side of such a branch that is not taken. So a launch that takes
other branches than those before it has to be compiled again.
"""

_taken: set[tuple[str, object]] = set()


def begin_launch() -> None:
    _taken.clear()


def note(place: str, outcome: object) -> None:
    _taken.add((place, outcome))


def taken() -> frozenset[str]:
    """Returns the choices of the latest launch."""
    return frozenset(f"{place} {outcome}" for place, outcome in _taken)
