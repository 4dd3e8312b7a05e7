"""A measured quantity with its uncertainty."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mfshrink._devices.block import downloaded
from mfshrink._devices.device import is_foreign
from mfshrink._types import Array


@dataclass(frozen=True, eq=False)
class Estimate:
    """A number or an array, with its standard error.

    Attributes
    ----------
    value
        The estimate. ``float(estimate)`` and ``numpy.asarray(estimate)`` return it too.
    stderr
        Its standard error; 0 if it is exact.
    interval
        Lower and upper ends of a 95% interval, which covers solver and quadrature error too.
    n_probes
        The number of random probes behind it.
    method
        How it was found.
    """

    value: Any
    stderr: Any
    interval: tuple[Any, Any]
    n_probes: int
    method: str

    @classmethod
    def exact(cls, value: Any) -> "Estimate":
        """An estimate with no error."""
        if np.ndim(value) == 0:
            return cls(float(value), 0.0, (float(value), float(value)), 0, "exact")
        end = np.array(value)  # so that editing the value leaves the interval alone
        return cls(value, np.zeros(np.shape(value)), (end, end), 0, "exact")

    @classmethod
    def stack(cls, parts: "list[Estimate]") -> "Estimate":
        """One estimate whose rows are the given ones."""
        low, high = (np.array([part.interval[end] for part in parts]) for end in (0, 1))
        costliest = max(parts, key=lambda part: part.n_probes)
        values, errors = np.array([p.value for p in parts]), np.array([p.stderr for p in parts])
        return cls(values, errors, (low, high), costliest.n_probes, costliest.method)

    @property
    def half_width(self) -> Any:
        """Half the length of the interval."""
        return (self.interval[1] - self.interval[0]) / 2

    def rearranged(self, arrange: Any) -> "Estimate":
        """Index, reshape or label all the arrays alike."""
        interval = (arrange(self.interval[0]), arrange(self.interval[1]))
        return replace(
            self, value=arrange(self.value), stderr=arrange(self.stderr), interval=interval
        )

    def clipped(self, low: Any, high: Any) -> "Estimate":
        """Move the value and interval inside bounds that the truth is known to obey."""
        interval = (np.clip(self.interval[0], low, high), np.clip(self.interval[1], low, high))
        return replace(self, value=np.clip(self.value, low, high), interval=interval)

    def __getitem__(self, index: Any) -> "Estimate":
        def pick(array: Any) -> Any:
            part = (array if is_foreign(array) else np.asarray(array))[index]
            return float(part) if part.ndim == 0 else part

        return self.rearranged(pick)

    def __len__(self) -> int:
        return self.shape[0] if is_foreign(self.value) else len(self.value)

    def __bool__(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape) if is_foreign(self.value) else np.shape(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(downloaded(self.value, "value"), dtype=dtype, copy=copy or None)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def summary(self) -> str:
        """The value and its uncertainty, in one line."""
        source = f"{self.method}, {self.n_probes} probes" if self.n_probes else self.method
        if self.shape:
            values = np.array2string(np.asarray(self), precision=4, threshold=6, edgeitems=2)
            worst = np.max(np.asarray(downloaded(self.stderr, "stderr")), initial=0)
            return f"{values}, " + (f"stderr up to {worst:.2g}, " if worst else "") + source
        if self.half_width == 0:
            return f"{self.value:.6g}, {source}"
        low, high = self.interval
        return f"{self.value:.6g}, 95% interval {low:.6g} to {high:.6g}, {source}"

    def __repr__(self) -> str:
        return f"Estimate({self.summary()})"
