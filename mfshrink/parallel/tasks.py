"""What a round does with a run of parts, and the graph that runs it as dask's tasks.

A task goes through its parts in turn, and keeps one sum. A worker adds up its own tasks first.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from operator import add, attrgetter, iadd
from typing import Any, TypeVar
from uuid import uuid4

from dask.sizeof import sizeof

from mfshrink._types import Array
from mfshrink.parallel.calls import itself, on_one_thread
from mfshrink.parallel.chunks import Graph, Part
from mfshrink.parallel.columns import ColumnBlock

Sums = tuple[Any, ...]
Item = TypeVar("Item")

FAN = 4  # the most sums that one process takes in


def constant(value: Any) -> tuple[Any]:
    """A task that dask does not search for keys."""
    return (partial(itself, value),)


def groups_of(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """Up to `count` groups of neighbours, which hold neighbouring rows."""
    ends = [len(items) * group // count for group in range(count + 1)]
    return [items[group] for group in map(slice, ends, ends[1:]) if items[group]]


def _narrowed(values: Iterable[Any], mask: Array | None) -> Sums:
    return tuple(v.narrowed(mask) if isinstance(v, ColumnBlock) else v for v in values)


def _plus(first: Any, *others: Any, in_place: bool) -> Any:
    if isinstance(first, ColumnBlock):
        return first.plus(others, in_place=in_place)
    return reduce(iadd if in_place else add, others, first)


def summed(*terms: Sums, mask: Array | None = None, in_place: bool = False) -> Sums:
    """The sum at each place in some tuples."""
    return _narrowed((_plus(*own, in_place=in_place) for own in zip(*terms, strict=True)), mask)


def _pairwise(terms: range, value: Callable[[int], Sums]) -> Sums:
    """A running sum of sparse matrices would copy all the earlier ones for each."""
    if (half := len(terms) // 2) == 0:
        return value(terms[0])
    return summed(_pairwise(terms[:half], value), _pairwise(terms[half:], value), in_place=True)


@dataclass(frozen=True)
class Common:
    """The arguments that every part gets."""

    values: tuple[Any, ...]

    def __sizeof__(self) -> int:
        return sizeof(self.values)

    def narrowed(self, mask: Array | None) -> "Common":
        return Common(_narrowed(self.values, mask))

    def whole(self) -> "Common":
        """With each `ColumnBlock` as an array."""
        return Common(tuple(v.whole() if isinstance(v, ColumnBlock) else v for v in self.values))


@dataclass(frozen=True)
class Step:
    """What a round does with each part.

    The results of `function` are listed, unless it `sums`. If it is `running`, it adds them up
    itself, and its last argument is the sums so far, or None.
    """

    function: Callable[..., Any]
    sums: bool = False
    running: bool = False

    def __call__(self, common: Common, parts: list[Any], inputs: list[Any], *by_row: Any) -> Any:
        """A part is loaded, or has `inputs`. Each of `by_row` lists the parts' rows of an array."""
        values, places = common.whole().values, range(len(parts))

        def result(at: int, *so_far: Any) -> Any:
            loaded = parts[at].load(*inputs[at]) if isinstance(parts[at], Part) else parts[at]
            return self.function(loaded, *values, *(rows and rows[at] for rows in by_row), *so_far)

        if not self.sums:
            return list(map(result, places))
        if self.running:
            return reduce(lambda sums, at: result(at, sums), places, None)
        return _pairwise(places, result)


@dataclass(frozen=True)
class Run:
    """One task's arguments for a `Step`. The `kept` arrays by row are futures, or None."""

    worker: str | None
    parts: list[Any]
    inputs: list[Any]
    by_row: list[Any]
    kept: list[Any]


def as_graph(
    step: Step, common: Common, runs: list[Run], most: int
) -> tuple[Graph, list[Any], Graph]:
    """The tasks, the keys of the results, and each task's worker.

    Of a step that sums, at `most` so many results leave a worker.
    """
    graph: Graph = {}
    homes: Graph = {}
    token, name = uuid4().hex, step.function.__name__.strip("_")

    def put(label: str, task: Any, worker: str | None) -> Any:
        key = f"mfshrink-{label}-{token}", len(graph)
        graph[key], homes[key] = task, worker
        return key

    def added_up(keys: list[Any], most: int) -> list[Any]:
        while step.sums and len(keys) > most:
            groups = groups_of(keys, -(-len(keys) // FAN))
            keys = [put("sum", (on_one_thread, summed, *g), homes[g[0]]) for g in groups]
        return keys

    source, keys = put("block", constant(common), runs[0].worker), []
    for worker, own in groupby(runs, attrgetter("worker")):
        arguments = ((r.parts, r.inputs, *map(constant, r.by_row), *r.kept) for r in own)
        tasks = [put(name, (on_one_thread, step, source, *each), worker) for each in arguments]
        keys += added_up(tasks, most)
    return graph, added_up(keys, max(most, FAN)), homes
