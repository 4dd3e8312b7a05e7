"""Compare the package with dense algebra on random problems, and list what differs.

A line names the checks that a problem failed, and tells of the first: `--check` shows another.
The exit status is 1 if any check missed silently.
"""

import argparse
import multiprocessing
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from mfshrink.structures.additive import routes
from scaling.differential import FAMILIES, designs, draw_kind, problem
from scaling.differential.checks import CHECKS, MAX_ITER, check, usual_checks
from scaling.differential.problems import CRITERIA
from scaling.differential.several import FIRST_SEED

VERDICTS = {
    "miss": "silent misses",
    "error": "needless errors",
    "refusal": 'refusals under method="iterative"',
    "slow": "unchecked for slowness",
}


def _seeds(text):
    start, colon, stop = text.partition(":")
    return range(int(start or 0), int(stop)) if colon else [int(text)]


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m scaling.differential", description=__doc__)
    add = parser.add_argument
    usual = [
        range(2000),
        range(FIRST_SEED, FIRST_SEED + 400),
        range(2 * FIRST_SEED, 2 * FIRST_SEED + 400),
    ]
    add("seeds", nargs="*", type=_seeds, default=usual, help="as 17 or 0:2000")
    add("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    add("--criterion", nargs="+", choices=CRITERIA, default=CRITERIA)
    add("--check", nargs="+", choices=CHECKS, help="run these on every problem")
    add("--no-search", action="store_true", help="run only the checks at a given lam")
    add("--method", choices=("auto", "direct", "iterative"), help="replaces each problem's own")
    add(
        "--max-iter",
        type=int,
        default=MAX_ITER,
        help="for a forced iteration at a given lam; 0 for none",
    )
    add("--wait", type=float, default=designs.MEAN_WAIT, help="seconds between a row's times")
    add(
        "--as-large",
        action="store_true",
        help="several penalties take a larger model's exact route",
    )
    add("--workers", type=int, default=1, help="the number of processes")
    add("--slow", type=float, default=10, help="list a problem that takes this many seconds")
    add("--limit", type=float, default=120, help="leave a problem after this many seconds")
    return parser.parse_args()


def _out_of_time(*_):
    raise TimeoutError("the limit on processor time was reached")


def _run(arguments, seed):
    case = problem(seed)
    if arguments.method and case.can_iterate:
        case.method = arguments.method
    names = arguments.check or usual_checks(case)
    names = [name for name in names if not (arguments.no_search and name == "search")]
    _ = case.dense  # the limit is for the package alone
    if "search" in names and hasattr(case, "mixed"):
        _ = case.mixed.best
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.setitimer(signal.ITIMER_PROF, arguments.limit)
    try:
        return check(case, names, arguments.max_iter or None)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _outcomes(arguments, seeds):
    if arguments.workers == 1:
        yield from map(partial(_run, arguments), seeds)
        return
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(partial(_run, arguments), seeds)


def main():
    arguments, start = _arguments(), time.perf_counter()
    designs.MEAN_WAIT = arguments.wait
    routes.WHOLE_CORE *= not arguments.as_large
    kinds = {seed: draw_kind(seed) for group in arguments.seeds for seed in group}
    seeds = [
        seed
        for seed, (family, criterion, _) in kinds.items()
        if family in arguments.family and criterion in arguments.criterion
    ]
    checked, found, problems, seconds = Counter(), Counter(), Counter(), Counter()
    for outcome in _outcomes(arguments, seeds):
        for verdict in VERDICTS:
            if own := [finding[1:] for finding in outcome.findings if finding[0] == verdict]:
                names = ", ".join(name for name, _ in own)
                print(f"{verdict.upper()} {outcome.title} {names}: {own[0][1]}", flush=True)
        if (total := sum(outcome.seconds.values())) > arguments.slow:
            print(f"TIME {outcome.title}: {total:.0f} s", flush=True)
        checked.update(outcome.seconds.keys())
        found.update(finding[:2] for finding in outcome.findings)
        problems.update({finding[0] for finding in outcome.findings})
        problems["rescued"] += outcome.is_rescued
        seconds.update(outcome.seconds)

    print("\n| Check | Run | Misses | Errors | Refusals | Too slow | Seconds |")
    print("|---" * 7 + "|")
    for name in filter(checked.get, CHECKS):
        counts = " | ".join(str(found[verdict, name]) for verdict in VERDICTS)
        print(f"| {name} | {checked[name]} | {counts} | {seconds[name]:.0f} |")
    counts = ", ".join(f"{problems[verdict]} {words}" for verdict, words in VERDICTS.items())
    print(f"\n{len(seeds)} problems: {counts}")
    print(f"{problems['rescued']} iterative searches gave way to the direct route")
    elapsed = time.perf_counter() - start
    print(f"{seconds.total():.0f} s of processor time in checks; {elapsed:.0f} s in all")
    return int(problems["miss"] > 0)


if __name__ == "__main__":
    sys.exit(main())
