"""Reads a case as results files and captures store it, trusting nothing."""

from typing import Any

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.families.softmax.case import FEATURES, SIZES, Case
from tritonbench_attn.families.softmax.feature import Kind

_JSON_TYPES: dict[Kind, tuple[type, ...]] = {
    Kind.SWITCH: (bool,),
    Kind.SIZE: (int,),
    Kind.COUNT: (int,),
    Kind.REAL: (float, int),
    Kind.WORD: (str,),
    Kind.WINDOW: (list,),
    Kind.LENGTHS: (list,),
    Kind.BRANCHING: (list,),
    Kind.SOURCE: (dict,),
}
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(SIZES, (int,)),
    **dict.fromkeys(("dtype", "label"), (str,)),
    **{name: _JSON_TYPES[feature.kind] for name, feature in FEATURES.items()},
}


def stored_case(stored: Any) -> Case:
    """Unlike a reader of results, this refuses a field that it does not know: it will be run."""
    if not isinstance(stored, dict):
        raise UsageError("expected an object with the case's fields")
    for name, value in stored.items():
        if name not in _TYPES:
            raise unknown("field", name[:60], _TYPES)
        if value is not None and (type(value) not in _TYPES[name] or value == []):
            raise UsageError(f"{name} cannot be {str(value)[:60]!r}")
        if isinstance(value, dict) and not all(
            isinstance(value.get(key), str) for key in ("location", "digest")
        ):
            raise UsageError(f"{name} needs a location and a digest")
    for name in ("batch", "n_heads", "seq_len", "d_head"):
        if stored.get(name) is None:
            raise UsageError(f"{name} is missing")
    return Case.from_dict(stored)
