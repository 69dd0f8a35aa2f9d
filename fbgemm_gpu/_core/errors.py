"""How the table modules refuse what they cannot do."""

import math
import operator
import warnings
from typing import Any


class UsageError(AssertionError, ValueError, RuntimeError):
    """A bad argument. FBGEMM raises one or another of the bases, so any of them catches this."""


def ensure(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def whole_number(value: Any, name: str, least: int) -> int:
    ensure(
        hasattr(value, "__index__") and value >= least,
        f"{name} must be a whole number from {least} up, not {value!r}",
    )
    return operator.index(value)


def finite_number(value: Any, name: str, least: float = -math.inf) -> float:
    ensure(
        hasattr(value, "__float__") and math.isfinite(value) and value >= least,
        f"{name} must be a finite number{f' from {least} up' * (least > -math.inf)}, not {value!r}",
    )
    return float(value)


def member_of(kind: Any, value: Any, name: str) -> Any:
    """`value` as a member of the enum `kind`."""
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(member.name for member in kind)
        raise UsageError(f"{name} must be a {kind.__name__} ({names}), not {value!r}") from None


def warn_of_no_effect(option: str, reason: str) -> None:
    """For an option that FBGEMM accepts and ignores: refusing it would break working programs."""
    warnings.warn(f"{option} has no effect {reason}", stacklevel=2)
