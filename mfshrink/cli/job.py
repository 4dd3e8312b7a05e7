"""What every command that reads a file does around its computation."""

import json
import os
from argparse import Namespace
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

from mfshrink._extras import needs_extra
from mfshrink.cli.common import is_npy
from mfshrink.cli.outputs import PICTURE_SUFFIXES, TABLE_SUFFIXES, staged
from mfshrink.parallel.calls import connect

# Each is imported when it is run: a .npy file needs neither pandas nor Arrow.
_MODULES = {"smooth": "smoothing", "additive": "additive", "predict": "predict"}


def _plain(value: Any) -> Any:
    """The value in strict JSON's types, where infinity and NaN have to be text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return [_plain(item) for item in value]
    value = np.asarray(value).item()
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def run(args: Namespace) -> None:
    """Check the outputs, compute, write every output or none, and print the summary."""
    inputs = [path for path in (args.input, args.y, args.model) if path and path.exists()]
    is_array = args.command == "smooth" and is_npy(args.input)
    tables = (".npy",) if is_array else TABLE_SUFFIXES + (".npy",) * (args.command == "predict")
    suffixes = {"output": tables, "coef": tables, "save": None, "plot": PICTURE_SUFFIXES}
    paths = {option: path for option in suffixes if (path := getattr(args, option))}
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise ValueError("two outputs have the same name")
    with ExitStack() as stack:
        drafts = {o: stack.enter_context(staged(p, suffixes[o], inputs)) for o, p in paths.items()}
        picture = drafts.pop("plot", None)
        if picture:
            with needs_extra("plots"):
                from matplotlib.figure import Figure
        if args.scheduler is not None and not args.scheduler.strip():  # dask would start a cluster
            raise ValueError("--scheduler needs an address, such as tcp://HOST:8786")
        client = args.scheduler and stack.enter_context(connect(args.scheduler))
        probing = {"rng": args.seed, "client": client, "progress": args.progress}
        with needs_extra("cli"):
            module = import_module(f"mfshrink.cli.{_MODULES.get(args.command, 'commands')}")
        result = getattr(module, args.command)(args, probing)
        text = json.dumps(_plain(result.facts()), indent=2) if args.json else result.summary()
        for option, draft in drafts.items():
            result.writers[option](draft)
        if picture:
            figure = Figure(figsize=(9, 4.5), layout="constrained")
            result.draw(figure)
            figure.savefig(picture, dpi=120)
    print(text)
