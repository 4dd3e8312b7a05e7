"""What a reweighting loop needs: a warm start, and no second set-up."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import mfshrink as mf
from mfshrink.engines.problem import Settings

SIDE, LAM = 100, 300.0  # a smaller graph would be factorised as a band


def laplacian(periodic):
    """That of a square grid, which is its penalty of order 1."""
    steps = np.diff(np.eye(SIDE), axis=0, **({"append": np.eye(SIDE)[:1]} if periodic else {}))
    return sp.kronsum(*[sp.csr_array(steps.T @ steps)] * 2, format="csr")


def graph():
    L = laplacian(False)
    return mf.Graph(sp.diags_array(L.diagonal()) - L)


# Each model, and the step of its set-up that no weight affects.
FAMILIES = {
    "grid": (lambda: mf.Whittaker((SIDE, SIDE), order=1), "grid.coarsening._move"),
    "circulant": (
        lambda: mf.Circulant((SIDE, SIDE), order=1),
        "circulant.penalty._line_symbol",
    ),
    "graph": (graph, "graph.aggregation._aggregates"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reweighted_problem_starts_warm_and_keeps_its_set_up(family, monkeypatch):
    make, set_up = FAMILIES[family]
    model, rng = make(), np.random.default_rng(0)
    y = np.sin(np.arange(SIDE**2) / 200) + rng.standard_normal(SIDE**2)
    data, settings = model._read(y.reshape(model.shape)), Settings(1e-9, method="iterative")

    def problem(weights):
        return model._choose_route(model._description.reweighted(weights), data, settings)

    first = rng.uniform(0.1, 2, y.size)
    start = problem(first).solve(LAM)
    monkeypatch.setattr(f"mfshrink.structures.{set_up}", lambda *_: pytest.fail("set up again"))
    weights = first * (1 + 1e-3 * rng.standard_normal(y.size))
    cold, warm = problem(weights).solve(LAM), problem(weights).solve(LAM, start)
    exact = spsolve(sp.diags_array(weights) + LAM * laplacian(family == "circulant"), weights * y)
    assert_allclose(warm.fitted[:, 0], exact, atol=1e-7)
    assert 0 < warm.report.iterations < cold.report.iterations
