"""Run the speed survey, and list the ten rows furthest from their goal."""

import argparse
from importlib import import_module

from scaling.harness import HEADER, report, timed

AREAS = ("ridge", "filters", "signals", "functions", "interfaces")
OVERHEAD = 1e-3  # the seconds that a tiny job may take beyond its peer
LARGE = 0.1  # a job is large if its peer takes this many seconds


def _time(call):
    first = timed(call, repeat=1, warm_up=False)
    return timed(call, repeat=min(20, int(0.5 / first.seconds) + 1), warm_up=False), first


def _peer_seconds(call):
    """A slow peer runs once: its imports are nothing beside its work."""
    first = timed(call, repeat=1, warm_up=False)
    return first.seconds if first.seconds > 1.5 else _time(call)[0].seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of: {', '.join(AREAS)}")
    parser.add_argument("--only", default="", help="run the jobs whose name holds this text")
    arguments = parser.parse_args()
    print(HEADER, flush=True)
    results = []
    for area in arguments.areas or AREAS:
        for row in import_module(f"scaling.survey.{area}").rows():
            if arguments.only not in row.job:
                continue
            ours = timed(row.ours, repeat=1)
            ours = ours if ours.seconds > 0.5 else _time(row.ours)[0]
            seconds, peer = min((_peer_seconds(call), name) for name, call in row.peers.items())
            goal = seconds / (seconds + OVERHEAD) if seconds < LARGE else 2
            goal = min(goal, 1 / 1.1) if row.bound else goal
            report(row.job, ours, peer, seconds, target=goal)
            results.append((seconds / ours.seconds / goal, seconds / ours.seconds, row.job))
    print("\nFurthest from their goal:")
    for share, ratio, job in sorted(results)[:10]:
        print(f"- {job}: {ratio:.2g}x its peer's speed, {share:.0%} of its goal")


if __name__ == "__main__":
    main()
