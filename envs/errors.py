"""The exception for invalid input, which the command line prints without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause and the remedy."""


def make_unknown_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` not in `known`. It suggests the closest match, or lists the choices."""
    choices = list(known)
    matches = difflib.get_close_matches(str(name).lower(), choices, n=1)
    remedy = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {remedy}")
