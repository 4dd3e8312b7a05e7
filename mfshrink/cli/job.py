"""What every command that reads a file does around its computation."""

import json
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink.cli import commands
from mfshrink.cli.outputs import PICTURE_SUFFIXES, TABLE_SUFFIXES, staged
from mfshrink.parallel.calls import connect

_COMMANDS = {"smooth": commands.smooth, "ridge": commands.ridge, "spectrum": commands.spectrum}


def _plain(value: Any) -> Any:
    """The value in strict JSON's types, where infinity and NaN have to be text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if np.ndim(value):
        return [_plain(item) for item in value]
    value = np.asarray(value).item()
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def run(args: Namespace) -> None:
    """Check the outputs, compute, write every output or none, and print the summary."""
    inputs = [path for path in (args.input, args.y) if path is not None and path.exists()]
    suffixes = (".npy",) if args.command == "smooth" and commands.is_npy(args.input) else ()
    with ExitStack() as stack:
        output = stack.enter_context(staged(args.output, suffixes or TABLE_SUFFIXES, inputs))
        picture = stack.enter_context(staged(args.plot, PICTURE_SUFFIXES, inputs))
        if picture:
            with needs_extra("plots"):
                from matplotlib.figure import Figure
        if args.scheduler is not None and not args.scheduler.strip():  # dask would start a cluster
            raise ValueError("--scheduler needs an address, such as tcp://HOST:8786")
        client = args.scheduler and stack.enter_context(connect(args.scheduler))
        probing = {"rng": args.seed, "client": client, "progress": args.progress}
        result = _COMMANDS[args.command](args, probing)
        text = json.dumps(_plain(result.facts()), indent=2) if args.json else result.summary()
        if output:
            result.write(output)
        if picture:
            figure = Figure(figsize=(9, 4.5), layout="constrained")
            result.draw(figure)
            figure.savefig(picture, dpi=120)
    print(text)
