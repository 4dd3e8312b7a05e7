"""The level of expression under several penalties: principal minors of ``inv(G + S) G``."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._arrays import spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import as_users, to_host
from mfshrink._types import Array
from mfshrink.analysis.loe.solved import determinant
from mfshrink.estimate import Estimate
from mfshrink.labels import label_rows
from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.probing.diagonal import solved
from mfshrink.probing.loop import finished
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.additive.smoother import AdditiveSmoother
from mfshrink.structures.design.directions import read_positions


def several_penalties(
    A: AdditiveSmoother,
    subset: Any,
    predictors: Any,
    method: str,
    atol: float,
    n_probes: int | None,
    options: ProbeOptions,
) -> Estimate:
    """`loe`, for the smoother of an additive model or of a ridge with groups."""
    design, device = A.factor.design, A.result_device
    if method != "auto" and not (method == "exact" and A.factor.is_exact):
        raise ValueError(f"method={method!r} is not offered for this model and route")
    size, labels, named = len(design.coefficient_columns), design.labels, subset is not None
    if subset is None and predictors is None:
        return finished(
            lambda: A.expression(atol, options, n_probes),
            lambda found: found.clipped(0.0, 1.0).rearranged(
                lambda v: as_users(label_rows(v, labels), device)
            ),
        )
    name = "subset" if named else "predictors"
    chosen = read_positions(subset if named else predictors, size=size, labels=labels, name=name)
    if named and len(chosen) > MAX_DENSE_SIDE:
        raise ValueError(f"subset may hold {MAX_DENSE_SIDE:,} predictors, not {len(chosen):,}")
    places = design.predictor_coordinates[chosen]

    def columns(group: slice) -> Array:
        units = unit_block(design.size, places[group], A.device)
        images = A.factor.filtered(units, A.accuracy)[places]
        return to_host(images if named else images[group].diagonal())

    parts = [columns(group) for group in spans(len(places), A.probe_block)]
    if named:
        minor = np.hstack([np.empty((len(places), 0)), *parts])
        return determinant(minor, A.accuracy).clipped(0.0, 1.0).rearranged(float)
    labels = labels and replace(labels, index=labels.index[chosen])
    found = solved(np.concatenate([[], *parts]), A.accuracy).clipped(0.0, 1.0)
    return found.rearranged(lambda values: as_users(label_rows(values, labels), device))
