"""Keeping caches out of pickles and copies."""

from typing import Any, ClassVar


class DropsCaches:
    """Pickles and copies lack the attributes named in `_caches`.

    Each is a `cached_property`, or has a default on the class.
    """

    _caches: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {name: value for name, value in state.items() if name not in self._caches}
