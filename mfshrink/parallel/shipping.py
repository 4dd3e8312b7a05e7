"""Sending samplers to workers, so that the operators behind them travel and are set up once.

One call may run several samplers over the same operator. Each is pickled apart from its
operators, and refers to those already sent by their place in an earlier parcel.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Collection
from io import BytesIO
from typing import Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.pencil import Pencil
from mfshrink.operators.base import BlockOperator
from mfshrink.operators.matrix import Matrix
from mfshrink.parallel.calls import itself, sending_data
from mfshrink.parallel.partitioned import PartitionedMatrix

_SHARED = (BlockOperator, Matrix, Pencil)

Place = tuple[int, int]  # a parcel's number, and a position in it
Pending = deque[tuple[Any, list[Any]]]  # futures in order, with their blocks
_WORTH_PACKING = 2**16  # entries


class StaysHere(Exception):
    """The task multiplies by a partitioned `matrix`, whose products are tasks themselves."""

    def __init__(self, matrix: PartitionedMatrix) -> None:
        self.matrix = matrix


class Parcel:
    """A pickled list of objects, which each worker unpacks once.

    It passes between workers as the bytes it came in: the set-up that the objects gather may not
    pickle, and is in use.
    """

    def __init__(self, token: str, payload: Array) -> None:
        self.token, self.payload = token, payload
        self._contents: list[Any] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.token, self.payload)

    def contents(self, parcels: "tuple[Parcel, ...]") -> list[Any]:
        with self._lock:
            if self._contents is None:
                unpickler = _Unpickler(self.payload, parcels)
                self._contents = unpickler.load() + unpickler.load()
            return self._contents


_here: WeakValueDictionary[str, Parcel] = WeakValueDictionary()
_arrivals = threading.Lock()


def _arrived(token: str, payload: Array) -> Parcel:
    with _arrivals:
        return _here.setdefault(token, Parcel(token, payload))


def unpack(parcels: tuple[Parcel, ...]) -> Any:
    """The task that `Shipments.send` returned these parcels for."""
    return parcels[-1].contents(parcels)[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: Array, parcels: tuple[Parcel, ...]) -> None:
        super().__init__(BytesIO(payload.data))
        self._parcels = parcels

    def persistent_load(self, place: Place) -> Any:
        return self._parcels[place[0]].contents(self._parcels)[place[1]]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, place_of: Callable[[Any], Place | None]) -> None:
        self.file, self._place_of = BytesIO(), place_of
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> Place | None:
        if not isinstance(value, _SHARED):
            return None
        if isinstance(value, PartitionedMatrix):
            raise StaysHere(value)
        return self._place_of(value)

    def reducer_override(self, value: Any) -> Any:
        """A one-hot design, with its values of 1 and its small indices, packs into a fifth."""
        if type(value) is np.ndarray and value.ndim == 1 and value.size >= _WORTH_PACKING:
            if value.dtype.kind == "f" and value[0] == 1 and (value == 1).all():
                return np.ones, (value.size, value.dtype)
            if value.dtype.kind == "i" and value.min() >= 0 and value.max() < 2**16:
                return np.asarray, (value.astype(np.uint16), value.dtype)
        return super().reducer_override(value)


def _pack(objects: list[Any], place_of: Callable[[Any], Place | None], more: Any = ()) -> Parcel:
    """A parcel of `objects` and then `more`, which may grow while the first are pickled."""
    pickler = _Pickler(place_of)
    try:
        pickler.dump(objects)
        pickler.dump(list(more))
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"with client=, the operator must be picklable to reach the workers: {error}"
        ) from error
    return Parcel(uuid4().hex, np.frombuffer(pickler.file.getbuffer(), np.uint8))


class Shipments:
    """The operators that one call has on a cluster. Use in a `with`."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._futures: list[Any] = []
        self._sent: list[Any] = []  # kept alive, so that their ids stay their own
        self._places: dict[int, Place] = {}
        self._task: tuple[Parcel, Any] | None = None  # the last one, and its future
        self._keepers: dict[str, dict[str, Any]] = {}  # by key, then worker
        self.ahead: Pending = deque()  # what the last task ran beyond its reader, who may return

    def send(self, task: Any) -> list[Any]:
        """Futures of the parcels that make up the task."""
        number = len(self._futures)
        outer: dict[int, tuple[int, Any]] = {}
        inner: dict[int, Any] = {}

        def set_aside(value: Any) -> Place:
            if known := self._places.get(id(value)):
                return known[0], known[1]  # pickle would memoise one tuple, and change the bytes
            return number, outer.setdefault(id(value), (len(outer), value))[0]

        def note(value: Any) -> Place | None:
            if id(value) not in self._places and id(value) not in outer:
                inner[id(value)] = value
            return self._places.get(id(value))

        own = _pack([task], set_aside)
        if outer:
            operators = [value for _, value in outer.values()]
            self._futures.append(self._submit(_pack(operators, note, inner.values())))
            operators += inner.values()
            self._sent += operators
            self._places |= {id(value): (number, at) for at, value in enumerate(operators)}
        # A sampler that runs again keeps its own set-up too.
        if self._task is None or not np.array_equal(self._task[0].payload, own.payload):
            self.drop_ahead()
            self._task = own, self._submit(own)
        return [*self._futures, self._task[1]]

    def drop_ahead(self) -> None:
        while self.ahead:
            self.ahead.pop()[0].release()

    def _submit(self, parcel: Parcel) -> Any:
        with sending_data():
            return self._client.submit(itself, parcel, key=f"mfshrink-send-{uuid4().hex}")

    def keep(self, futures: list[Any], workers: Collection[str]) -> None:
        """Hold these parcels on every worker. Between tasks, dask drops all copies but one."""
        self._keepers = {future.key: self._keepers.get(future.key, {}) for future in futures}
        for future in futures:
            keepers = self._keepers[future.key]
            for worker in set(workers) - keepers.keys():
                keepers[worker] = self._client.submit(
                    itself,
                    future,
                    key=f"mfshrink-keep-{uuid4().hex}",
                    workers=[worker],
                    allow_other_workers=True,
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop_ahead()
        keepers = [future for by_worker in self._keepers.values() for future in by_worker.values()]
        for future in (*keepers, *self._futures, *(self._task or ())[1:]):
            future.release()
