"""Every model and function, on inputs that no other benchmark uses, beside its fastest peer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One job. `peers` maps a name to a call of equal accuracy.

    A row is `bound` if both sides spend their time in the same BLAS call, FFT or user's product.
    """

    job: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    bound: bool = False
