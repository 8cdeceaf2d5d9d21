"""Validation of the user's parameters. Each validator returns the value as a plain Python type."""

from numbers import Integral, Real

from mafqi.envs.errors import InputError


def validate_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int if it is a whole number from `low` to `high`. A float such as 1e2 counts."""
    is_whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if is_whole and not isinstance(value, bool):
        number: int = int(value)  # type: ignore[call-overload]
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    expected = str(low) if low == high else f"an integer {bounds}"
    raise InputError(f"{name} must be {expected}, not {format_briefly(value)}.")


def validate_real(name: str, value: object, low: float, high: float, *, below: bool = False) -> float:
    """Return `value` as a float if it is a number from `low` to `high`. `below` excludes `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low <= number < high or (number == high and not below):
            return number
    bounds = f"[{low:g}, {high:g}{')' if below else ']'}"
    raise InputError(f"{name} must be a number in {bounds}, not {format_briefly(value)}.")


def format_briefly(value: object) -> str:
    """Return `repr(value)`, truncated to fit in a one-line message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."
