"""Records the choices of a launch that the compiler, too, would make from its constants.

The compiler never looks at the side of such a branch that is not taken. So a launch that takes
other branches than those before it has to be compiled again.
"""

taken: set[str] = set()  # by the launch that is running


def note(place: str, outcome: object) -> None:
    taken.add(f"{place} {outcome}")
