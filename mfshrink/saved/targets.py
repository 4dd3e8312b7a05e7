"""What a predictor remembers of y: the shape and names of its targets, and nothing of its rows."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Self

from mfshrink._pickling import DropsCaches
from mfshrink.engines.data import Layout
from mfshrink.labels import Axis, Labels


@dataclass(frozen=True, eq=False)
class Targets(DropsCaches):
    """`shape` is empty for a single target, and `labels` has an entry for each of its axes.

    If y was a DataArray of several targets, `cube` has its ``name`` and ``dims``, the ``axis``
    along which it was fitted, and the other dims that have ``coords``.
    """

    shape: tuple[int, ...] = ()
    labels: tuple[Axis | None, ...] = ()
    cube: dict[str, Any] | None = None
    _caches = ("layout",)

    @classmethod
    def of(cls, layout: Layout) -> Self:
        [place], count, cube = layout.axes, len(layout.targets), None
        labels = [own for axis, own in enumerate(layout.axis_labels) if axis != place]
        if layout.labels.package == "xarray" and count:
            dims, name, coords = (layout.labels.keywords[key] for key in ("dims", "name", "coords"))
            indexed = [dim for dim in dims if dim in coords and dim != dims[place]]
            cube = {"name": name, "dims": list(dims), "axis": place, "coords": indexed}
        return cls(layout.targets, tuple(labels or [None] * count), cube)

    @cached_property
    def layout(self) -> Layout:
        place, labels = 0, Labels()
        if (cube := self.cube) is not None and find_spec("xarray") is not None:
            import xarray

            place, named = cube["axis"], {own.dim: own.index for own in self.labels if own}
            coords = xarray.Dataset(coords={dim: named[dim] for dim in cube["coords"]}).coords
            keywords = {"name": cube["name"], "dims": cube["dims"], "coords": coords}
            labels = Labels("xarray", "DataArray", keywords)
        axis_labels = (*self.labels[:place], None, *self.labels[place:])
        return Layout((0,), self.shape, (place,), labels, axis_labels)
