"""Timing, peak memory and reporting, shared by every benchmark script.

A script defines one function per row of its table and ends with ``run(row, another_row)``.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HEADER = (
    "| Job | mfshrink | Warm-up | Peer | Peer's time | Speed-up | Target | Notes |\n"
    "|---|---|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Timing:
    """The best wall time of a call, the time of its warm-up, and what it last returned."""

    seconds: float
    warm_up: float
    result: Any


def _clock(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def timed(
    call: Callable[[], Any], *, repeat: int = 3, warm_up: Callable[[], Any] | bool = True
) -> Timing:
    """The best of `repeat` calls.

    Imports and compilation are paid beforehand by `warm_up`: the call itself (True), a smaller
    one, or nothing (False, for a peer so slow that they do not matter).
    """
    warm_up = call if warm_up is True else warm_up
    first = _clock(warm_up)[0] if warm_up else 0.0
    best, result = float("inf"), None
    for _ in range(repeat):
        seconds, result = _clock(call)
        best = min(best, seconds)
    return Timing(best, first, result)


def resident_peak() -> float:
    """This process's peak resident memory, in megabytes."""
    if sys.platform == "linux":
        # There ru_maxrss starts from the parent's peak, even after exec.
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _peak_after(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    function(*args)
    return resident_peak()


def peak_megabytes(function: Callable[..., Any], *args: Any) -> float:
    """Peak resident memory of a fresh interpreter that calls a module-level function."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_after, function, args).result()


def duration(seconds: float) -> str:
    """A time to three figures, with its unit."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def report(
    job: str,
    ours: Timing,
    peer: str = "",
    theirs: Timing | float | None = None,
    *,
    target: float | None = None,
    notes: str = "",
) -> None:
    """Print one Markdown row. `target` is the least speed-up; 1/4 means "within 4 times"."""
    cells = [job, duration(ours.seconds), duration(ours.warm_up), peer, "", "", "", notes]
    if theirs is not None:
        seconds = theirs.seconds if isinstance(theirs, Timing) else theirs
        ratio = seconds / ours.seconds
        cells[4:6] = duration(seconds), f"{ratio:.3g}x" if ratio < 999.5 else f"{ratio:,.0f}x"
        if target is not None:
            cells[6] = f"{target:.3g}x, {'met' if ratio >= target else 'missed'}"
    print(f"| {' | '.join(cells)} |", flush=True)


def run(*rows: Callable[[], None]) -> None:
    """Run the rows named on the command line, or all of them."""
    named = {row.__name__: row for row in rows}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(named)}")
    chosen = parser.parse_args().rows or list(named)
    if unknown := [name for name in chosen if name not in named]:
        parser.error(f"no row called {unknown[0]}; choose from {', '.join(named)}")
    print(HEADER, flush=True)
    for name in chosen:
        named[name]()
