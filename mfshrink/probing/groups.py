"""Groups of rows, for partial traces."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import resident_products
from mfshrink._devices.block import DeviceBlock, as_users, downloaded, to_host
from mfshrink._devices.device import Device
from mfshrink._frames import in_memory, is_a, lacks_labels
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.labels import Axis, check_aligned, label_rows

_SMALL = 0.1  # of the mean magnitude


@dataclass(frozen=True, eq=False, repr=False)
class GroupedEstimate(Estimate):
    """An entry for each of the sorted `labels`. ``estimate[label]`` is that entry's `Estimate`."""

    labels: tuple[Any, ...] = field(default=(), kw_only=True)

    def keys(self) -> tuple[Any, ...]:
        return self.labels

    def items(self) -> list[tuple[Any, Estimate]]:
        return list(zip(self.labels, self, strict=True))

    def _at(self, position: Any) -> Estimate:
        return Estimate(self.value, self.stderr, self.interval, self.n_probes, self.method)[
            position
        ]

    def __iter__(self) -> Any:
        return map(self._at, range(len(self.labels)))

    def __contains__(self, label: Any) -> bool:
        return label in self.labels

    def __getitem__(self, label: Any) -> Estimate:
        if label not in self.labels:
            raise KeyError(f"there is no group labelled {label!r}")
        return self._at(self.labels.index(label))


class Groups:
    """A label for each row. `codes` are their positions among the distinct `labels`."""

    def __init__(self, given: Any, size: int, rows: Axis | None) -> None:
        check_aligned(rows, given, "groups")
        self._is_labelled = is_a(given, "pandas", "Series", "Index")
        values = np.asarray(downloaded(given, "groups"))
        if values.shape != (size,):
            raise ValueError(
                f"groups must have a label for each of {size} rows, not {values.shape}"
            )
        if values.dtype.kind == "U" and isinstance(given, list | tuple):
            values = np.array(given, object) if set(map(type, given)) - {str, np.str_} else values
        try:
            labels, self.codes = np.unique(values, return_inverse=True)
        except TypeError:
            raise TypeError("groups must hold labels of one type, with none missing") from None
        if (labels != labels).any() or lacks_labels(in_memory(given)):
            raise ValueError("groups must have no missing label")
        self.labels = tuple(labels.tolist())

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def indicator(self) -> sp.csr_array:
        size = len(self.codes)
        return sp.csr_array((np.ones(size), (self.codes, np.arange(size))), (len(self), size))

    @cached_property
    def _order(self) -> Array | None:
        return None if (np.diff(self.codes) >= 0).all() else self.indicator.indices.astype(np.int64)

    def resident_sums(self, left: Array, right: Array) -> Array:
        """The sum of ``left * right`` over each group's rows, left where the blocks are."""
        if type(left) is not DeviceBlock:
            return self.indicator @ (left * right)
        if self._order is not None:
            left, right = left[self._order], right[self._order]
        ranges = pairwise(self.indicator.indptr.tolist())
        return np.stack([resident_products(left[a:b], right[a:b]) for a, b in ranges])

    def sums(self, left: Array, right: Array) -> Array:
        """The same, on the host."""
        return to_host(self.resident_sums(left, right))

    def sizes(self, values: Array) -> Array:
        """What rtol is a share of. A trace that is all but 0 would otherwise never be done."""
        table = np.abs(values).reshape(-1, len(self))
        return np.maximum(table, _SMALL * table.mean(axis=1, keepdims=True)).ravel()

    def labelled(self, estimate: Estimate, device: Device | None) -> GroupedEstimate:
        """An estimate with an entry for each group, as the user gets it."""
        axis = Axis.named(self.labels) if self._is_labelled else None
        own = estimate.rearranged(lambda a: label_rows(a, axis) if axis else as_users(a, device))
        return GroupedEstimate(**vars(own), labels=self.labels)
