"""A round as one call along a tree of workers.

The arguments go down the tree, and the sums come back up it, so no process talks to more than a few
others. The calls use dask's connections and its workers' threads, but make no tasks: scheduling
those takes 25 ms a round, and more with every part. A call that fails is not repaired here.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Any
from uuid import uuid4

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import to_serialize

from mfshrink._types import Array
from mfshrink.parallel.calls import on_one_thread, reaches_workers
from mfshrink.parallel.chunks import Chunks, Loaded, Part
from mfshrink.parallel.columns import ColumnBlock, mask_of
from mfshrink.parallel.tasks import FAN, Common, Run, Step, Sums, groups_of, summed

_WORTH_NARROWING = 2**21  # bytes, to all the workers
_ROLL_CALL_SECONDS, _PULSE_SECONDS = 0.2, 1.0

Send = Callable[[str, dict[str, Any]], Awaitable[Any]]  # a message to the worker at an address


@dataclass(frozen=True)
class Branch:
    """A worker's runs, with keys for futures, and the branches `below` it.

    `mask` has the columns that they all meet, if those are worth picking out.
    """

    worker: str
    runs: list[Run]
    below: "list[Branch]"
    mask: Array | None = None


def _with_held(run: Run, change: Callable[[Any], Any]) -> Run:
    """With a change to whatever stands for a value on the worker."""
    parts = [part if isinstance(part, Part) else change(part) for part in run.parts]
    return replace(run, parts=parts, kept=[held and change(held) for held in run.kept])


async def _ask(send: Send, step: Step, common: Common, branch: Branch) -> Any:
    if branch.mask is not None:
        common = await asyncio.to_thread(common.narrowed, branch.mask)
    arguments = {"step": step, "common": common, "branch": branch}
    message = {name: to_serialize(value) for name, value in arguments.items()}
    return (await send(branch.worker, message))["result"]


async def _answer(worker: Any, step: Step, common: Common, branch: Branch) -> Any:
    def on_thread(*call: Any) -> Any:
        return asyncio.wrap_future(worker.executor.submit(on_one_thread, *call))

    async def own() -> list[Any]:
        whole, tasks = await on_thread(common.whole), []
        for run in (_with_held(run, worker.data.__getitem__) for run in branch.runs):
            tasks.append(on_thread(step, whole, run.parts, run.inputs, *run.by_row, *run.kept))
        return await asyncio.gather(*tasks)

    below = (_ask(partial(_straight, worker), step, common, other) for other in branch.below)
    *others, results = await asyncio.gather(*below, own())
    if not step.sums:
        return list(chain(*results, *others))
    return await on_thread(partial(summed, mask=branch.mask, in_place=True), *results, *others)


def _listen(dask_worker: Any) -> None:
    async def mfshrink_round(step: Step, common: Common, branch: Branch) -> dict[str, Any]:
        try:
            return {"result": to_serialize(await _answer(dask_worker, step, common, branch))}
        except Exception:  # the tasks that follow recover from it, or raise it with its traceback
            return {}

    dask_worker.handlers["mfshrink_round"] = mfshrink_round


def _straight(node: Any, address: str, message: dict[str, Any]) -> Any:
    return node.rpc(address).mfshrink_round(**message)


def _by_scheduler(client: Any, address: str, message: dict[str, Any]) -> Any:
    return client.scheduler.proxy(worker=address, msg={"op": "mfshrink_round", **message})


def _columns(part: Loaded, so_far: Sums | None) -> Sums:
    is_met = np.zeros(part.matrix.shape[1], bool) if so_far is None else so_far[0]
    is_met[part.matrix.csr.indices] = True
    return (is_met,)


class Tree:
    """These workers of a client, which hold or load the parts of `chunks`."""

    def __init__(self, client: Any, workers: list[str], chunks: Chunks) -> None:
        self._client, self._workers, self._chunks = client, workers, chunks
        self._columns: dict[str, Array] = {}  # those that each worker meets, as packed bits
        self._is_listening, self._pulse = False, time.monotonic()

    def call(self, step: Step, common: Common, runs: list[Run]) -> list[Any] | None:
        """The results of each branch, in order; None if a worker is lost, lacks a key or raises."""
        by_worker = groupby((_with_held(r, attrgetter("key")) for r in runs), attrgetter("worker"))
        leaves = [Branch(worker, list(own), []) for worker, own in by_worker]
        has_block = any(isinstance(value, ColumnBlock) for value in common.values)
        is_large = has_block and sizeof(common) * len(leaves) > _WORTH_NARROWING
        if is_large and len(leaves) > 1 and self._chunks.nnz is not None and not self._columns:
            self._survey(leaves)
        # A relay adds sums up, but would only pile up arrays by row, if those are the larger.
        rows, columns = self._chunks.shape
        is_flat = bool(runs[0].by_row or not step.sums) and rows > len(leaves) * columns
        return self._results(step, common, self._branches(leaves, len(leaves) if is_flat else FAN))

    def _survey(self, leaves: list[Branch]) -> None:
        bare = [replace(b, runs=[replace(r, by_row=[], kept=[]) for r in b.runs]) for b in leaves]
        if found := self._results(Step(_columns, True, True), Common(()), bare):
            pairs = zip(leaves, found, strict=True)
            self._columns = {leaf.worker: np.packbits(met) for leaf, (met,) in pairs}

    def _branches(self, leaves: Sequence[Branch], count: int) -> list[Branch]:
        """The first worker of each group leads it."""
        branches = []
        for group in groups_of(leaves, count):
            met = [self._columns[leaf.worker] for leaf in group if self._columns]
            mask = mask_of(met, self._chunks.shape[1]) if met else None
            branches.append(replace(group[0], below=self._branches(group[1:], FAN), mask=mask))
        return branches

    def _results(self, step: Step, common: Common, branches: list[Branch]) -> list[Any] | None:
        client = self._client
        send = partial(_straight if reaches_workers(client) else _by_scheduler, client)
        if not self._is_listening:
            client.run(_listen, on_error="ignore")

        async def asked() -> list[Any]:
            return await asyncio.gather(*(_ask(send, step, common, b) for b in branches))

        replies = asyncio.run_coroutine_threadsafe(asked(), client.loop.asyncio_loop)
        try:
            self._show_life()
            # A call would wait for a lost worker long after the scheduler has given it up.
            while not wait([replies], _ROLL_CALL_SECONDS).done:
                self._show_life()
                if not client.nthreads().keys() >= set(self._workers):
                    break
            # After a failure, a worker may have restarted at its old address.
            self._is_listening = replies.done() and replies.exception() is None
            return replies.result() if self._is_listening else None
        finally:
            replies.cancel()

    def _show_life(self) -> None:
        """A scheduler with an `idle_timeout` shuts down if it sees no tasks."""
        if time.monotonic() > self._pulse + _PULSE_SECONDS:
            self._pulse = time.monotonic()
            self._client.submit(int, key=f"mfshrink-pulse-{uuid4().hex}").release()
