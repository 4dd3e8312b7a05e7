"""The tasks of one round, and the tree of workers along which its arguments and its sums travel.

A task runs through its parts in turn, and keeps one sum. A worker adds up its own tasks and then
the workers below it, so that one sum leaves it. No process talks to more than a few others.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add, iadd
from typing import Any
from uuid import uuid4

from dask.sizeof import sizeof

from mfshrink._types import Array
from mfshrink.parallel.calls import itself, on_one_thread
from mfshrink.parallel.chunks import Graph, Part
from mfshrink.parallel.columns import ColumnBlock

Sums = tuple[Any, ...]
Worker = str | None  # an address, or None for any thread

FAN = 4  # the branches at each worker of the tree
RELAY = "mfshrink-relay"


def constant(value: Any) -> tuple[Any]:
    """A task that dask does not search for keys."""
    return (partial(itself, value),)


def branches(workers: Sequence[Worker], count: int) -> list[Sequence[Worker]]:
    """Up to `count` groups of neighbours, which hold neighbouring rows."""
    ends = [len(workers) * group // count for group in range(count + 1)]
    return [workers[group] for group in map(slice, ends, ends[1:]) if workers[group]]


def _narrowed(values: Iterable[Any], mask: Array | None) -> Sums:
    return tuple(v.narrowed(mask) if isinstance(v, ColumnBlock) else v for v in values)


def _plus(first: Any, *others: Any, in_place: bool) -> Any:
    if isinstance(first, ColumnBlock):
        return first.plus(others, in_place=in_place)
    return reduce(iadd if in_place else add, others, first)


def summed(*terms: Sums, mask: Array | None = None, in_place: bool = False) -> Sums:
    """The sum at each place in some tuples."""
    return _narrowed((_plus(*own, in_place=in_place) for own in zip(*terms, strict=True)), mask)


def _pairwise(terms: list[Any], value: Callable[[Any], Sums]) -> Sums:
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


@dataclass(frozen=True)
class Step:
    """What a round does with each part.

    The results of `function` are listed, unless it `sums`. If it is `running`, it adds them up
    itself, and its last argument is the sums so far, or None.
    """

    function: Callable[..., Any]
    sums: bool = False
    running: bool = False

    def __call__(self, mask: Array | None, common: Common, jobs: list[Any]) -> Any:
        """A job is a loaded part, or a part and its inputs; and its share of the arrays by row."""
        values = [v.whole() if isinstance(v, ColumnBlock) else v for v in common.values]

        def result(job: list[Any], *so_far: Any) -> Any:
            part, inputs, rows = job
            loaded = part.load(*inputs) if isinstance(part, Part) else part
            return self.function(loaded, *values, *rows, *so_far)

        if not self.sums:
            return [result(job) for job in jobs]
        if self.running:
            sums: Any = None
            for job in jobs:
                sums = result(job, sums)
            return _narrowed(sums, mask)
        return _narrowed(_pairwise(jobs, result), mask)


class Tasks:
    """The graph of a step. `jobs` holds those of each task of each worker.

    ``mask(workers)`` gives the columns that those workers meet, if they are worth picking out.
    """

    def __init__(
        self,
        step: Step,
        jobs: dict[Worker, list[list[Any]]],
        mask: Callable[[Sequence[Worker]], Array | None],
    ) -> None:
        self.graph: Graph = {}
        self.homes: Graph = defaultdict(list)
        self._step, self._jobs, self._mask, self._token = step, jobs, mask, uuid4().hex

    def put(self, name: str, task: Any, worker: Worker) -> Any:
        """Add a task, and return its key."""
        key = f"{name}-{self._token}", len(self.graph)
        self.graph[key], self.homes[key] = task, [] if worker is None else [worker]
        return key

    def under(self, workers: Sequence[Worker], common: Any, most: int = 1) -> list[Any]:
        """The keys of a branch's results, in order; of a step that sums, at `most` so many.

        The first worker leads the branch. `common` is the arguments, or where it finds them.
        """
        (head, *rest), step, mask = workers, self._step, self._mask(workers)
        name = f"mfshrink-{step.function.__name__.strip('_')}"
        is_alone = not rest and len(self._jobs[head]) == 1
        task = partial(on_one_thread, step, mask if is_alone else None)
        keys = [self.put(name, (task, common, jobs), head) for jobs in self._jobs[head]]
        for branch in branches(rest, FAN):
            passed = common
            if not isinstance(common, Common):
                narrow = partial(Common.narrowed, mask=self._mask(branch))
                passed = self.put(RELAY, (narrow, common), head)
            keys += self.under(branch, passed)
        while step.sums and len(keys) > most:
            groups = branches(keys, -(-len(keys) // (FAN + 1)))
            task = partial(on_one_thread, partial(summed, mask=mask if len(groups) == 1 else None))
            keys = [self.put("mfshrink-sum", (task, *group), head) for group in groups]
        return keys
