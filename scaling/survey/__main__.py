"""Check that no job has become slower than in a baseline recorded on this machine."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

from scaling.harness import duration, timed
from scaling.workloads import CACHE

AREAS = ("ridge", "filters", "signals", "functions", "extensions", "interfaces")
SLACK, NOISE = 1.25, 1e-3  # a job may take this multiple of its baseline, and so many seconds more


def seconds(call):
    """The best of up to 20 runs, in about half a second, after one that warms up."""
    first = timed(call, repeat=1, warm_up=False).seconds
    return timed(call, repeat=min(20, int(0.5 / first) + 1), warm_up=False).seconds


def check(name, call, before):
    """Print the job's row, and say whether it is slower. One that seems so is timed again."""
    allowed, now = SLACK * before + NOISE, seconds(call)
    if now > allowed:
        now = min(now, seconds(call))
    cells = name, duration(before), duration(now), f"{now / before:.2f}"
    print(f"| {' | '.join(cells)}{', slower' * (now > allowed)} |", flush=True)
    return now > allowed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of: {', '.join(AREAS)}")
    parser.add_argument("--only", default="", help="run the jobs whose name holds this text")
    parser.add_argument("--record", action="store_true", help="store the times as the baseline")
    parser.add_argument("--baseline", type=Path, default=CACHE / "survey.json", metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.areas) - set(AREAS):
        parser.error(f"no area called {min(unknown)}; choose from {', '.join(AREAS)}")
    path = arguments.baseline
    if not (arguments.record or path.exists()):
        parser.error(f"there is no baseline at {path}: make one with --record")
    baseline = json.loads(path.read_text()) if path.exists() else {}

    print("| Job | Baseline | Now | Ratio |\n|---|---|---|---|", flush=True)
    slower = []
    for area in arguments.areas or AREAS:
        for name, call in import_module(f"scaling.survey.{area}").rows():
            if arguments.only not in name:
                continue
            if arguments.record:
                baseline[name] = seconds(call)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(baseline, indent=1))
                print(f"| {name} | {duration(baseline[name])} | | |", flush=True)
            elif name not in baseline:
                print(f"| {name} | not recorded | | |", flush=True)
            elif check(name, call, baseline[name]):
                slower.append(name)
    if slower:
        sys.exit("Slower than the baseline:\n" + "\n".join(f"- {name}" for name in slower))


if __name__ == "__main__":
    main()
