"""The package's own exception."""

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
