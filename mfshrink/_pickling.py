"""Pickles move work between the processes of one version. They leave caches out."""

from pickle import UnpicklingError
from typing import Any, ClassVar, NoReturn, Self, SupportsIndex

from mfshrink import __version__

UPGRADE = "run scripts/convert_pickle.py, from mfshrink's source, on it under that release"


def refuse_pickle(version: str) -> NoReturn:
    remedy = UPGRADE if version == "0.1.0" else f"load it under {version} and use fit.save"
    raise UnpicklingError(
        f"this pickle is from mfshrink {version}, and this is {__version__}: {remedy}, or fit again"
    )


def _blank(kind: type, version: str) -> Any:
    return object.__new__(kind) if version == __version__ else refuse_pickle(version)


class Versioned:
    """Its pickle is refused by any other version, before anything inside it is looked up."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (type(self), __version__), self.__getstate__()


class Result(Versioned):
    """Only a model makes one, so a bare instance is being read from a pickle with no version."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return super().__new__(cls) if arguments or options else refuse_pickle("0.1.0")


class DropsCaches:
    """Pickles and copies lack the attributes named in `_caches`.

    Each is a `cached_property`, or has a default on the class.
    """

    _caches: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {name: value for name, value in state.items() if name not in self._caches}
