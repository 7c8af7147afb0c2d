"""Reads one value from text, as people type it in flags and files."""

import contextlib
import math
import re

from tritonbench_attn.errors import UsageError, unknown, warn
from tritonbench_attn.problem import DTYPE_BYTES, MAX_SIZE, Mode

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}
_GROUPED = re.compile(r"(?<![\d\xa0\u2009\u202f])[1-9]\d{0,2}([\xa0\u2009\u202f]\d{3})+(?!\d)")
_COMMON_SIZES = ("128", "256", "512")
_DTYPES = {
    "bfloat16": "bf16",
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **dict.fromkeys(("float32", "float", "f32"), "fp32"),
    **dict.fromkeys(("float8", "float8_e4m3fn", "fp8_e4m3", "e4m3"), "fp8"),
}


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def whole(text: str, least: int = 0) -> int:
    text = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        digits = re.sub(r"\D", "", text)
        raise UsageError(f"{quoted(text)} is ambiguous: if it means {digits}, write that")
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(['\u2019\s]\d{3})+", text)
    try:
        number = float(re.sub(r"\D", "", text) if is_grouped else text)
    except ValueError:
        number = math.nan
    if not (number.is_integer() and least <= number <= MAX_SIZE):
        raise UsageError(f"expected a whole number from {least} to 2^31 - 1, not {quoted(text)}")
    if re.fullmatch(r"\d\.\d{1,2}[eE]\+\d+", text):
        raise UsageError(f"{quoted(text)} looks rounded by a spreadsheet: write all its digits")
    return int(number)


def check_thousands(text: str, separator: str = ",") -> None:
    """Refuses 4,096 in a list, and warns of 16,384, which may or may not be two numbers."""
    if re.search(rf"\d{separator}0\d\d\b", text):
        raise UsageError(f"{quoted(text)} is ambiguous: drop the thousands separator")
    for pair in re.finditer(rf"(?<![\dx.])(?=([1-9]\d{{0,2}}){separator}(\d{{3}})\b)", text):
        joined = int(pair[1] + pair[2])
        is_all = len(pair[1]) + 4 == len(text.strip("()[] "))
        # Sweeps such as 64,128 are common, and lengths are often multiples of 1024.
        if joined % 1024 == 0 or (is_all and joined < 10**5 and pair[2] not in _COMMON_SIZES):
            warn(f"{quoted(text)} holds {pair[1]} and {pair[2]}: if it means {joined}, write that")


def numbers(text: str) -> list[str]:
    """Splits a list of whole numbers. A no-break space only groups digits, as in spreadsheets."""
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    check_thousands(text, separator=r"[,\s]")
    return items(text)


def size(text: str) -> int:
    return whole(text, least=1)


def real(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise UsageError(f"expected a finite number such as 0.125, not {quoted(text)}")


def boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise UsageError(f"expected true or false, not {quoted(text)}")
    return value


def items(text: str) -> list[str]:
    """Splits `1,2`, `1 2`, `1;2`, `(1, 2)` or `[1, 2]`."""
    return re.split(r"\s*[,;]\s*|\s+", text.strip().strip("()[]").strip())


def dtype(text: str) -> str:
    if (name := dtype_name(text)) not in DTYPE_BYTES:
        raise unknown("dtype", text[:60], DTYPE_BYTES)
    return name


def dtype_name(text: str) -> str:
    name = word(text).removeprefix("torch.")
    return _DTYPES.get(name, name)


def mode(text: str) -> Mode:
    try:
        return Mode(text.strip().lower().replace("-", "_"))
    except ValueError:
        raise unknown("mode", text[:60], map(str, Mode)) from None


def literal(text: str) -> bool | int | float | str:
    """Guesses the type of a value, for an option that declares none."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(word(text), text.strip())


def word(text: str) -> str:
    return text.strip().lower()
