"""The package's own exceptions."""

from typing import Any


class ConvergenceError(RuntimeError):
    """A tolerance was missed. The message says what to change.

    Attributes
    ----------
    result
        The best answer reached, or None if there is none.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Separated(ValueError):
    """No finite fit is the best for the `targets` that a mask marks."""

    def __init__(self, message: str, targets: Any = True) -> None:
        super().__init__(message)
        self.targets = targets


class RouteLimit(ValueError):
    """The iterative route cannot answer a question that the direct one could."""


class NoSuchRoute(ValueError):
    """The model has no route of the kind named, or none at this size."""
