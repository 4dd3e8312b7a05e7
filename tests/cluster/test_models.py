"""`client=` gives the local answer for every kind of model that draws probes."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf
from mfshrink.engines import filtered
from mfshrink.parallel.threads import thread_limit

SIDE = 70


def ring_with_chords():
    edges = sp.eye_array(SIDE**2, k=1) + sp.random_array((SIDE**2,) * 2, density=5e-4, rng=0)
    return (edges + edges.T).tocsr()


MODELS = {
    "Ridge": lambda X: mf.Ridge(X),
    "GradientFlow": lambda X: mf.GradientFlow(X),
    "PCR": lambda X: mf.PCR(X, degree=4),
    "Boosted": lambda X: mf.Boosted(mf.Ridge(X)),
    "Whittaker": lambda _: mf.Whittaker((SIDE, SIDE), weights=np.tri(SIDE) + 0.5),
    "Circulant": lambda _: mf.Circulant((SIDE, SIDE), weights=np.tri(SIDE) + 0.5),
    "Graph": lambda _: mf.Graph(ring_with_chords()),
}


def assert_runs_there(client, measure):
    here = measure(None)
    with mock.patch.object(client, "submit", wraps=client.submit) as submit:
        there = measure(client)
    assert submit.called
    assert there.n_probes == here.n_probes
    assert np.all(np.abs(there.value - here.value) <= 0.01 * here.stderr + 1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_traces(client, large, name):
    A = MODELS[name](large[0]).smoother(5.0)
    assert_runs_there(client, lambda client: mf.trace(A, n_probes=16, client=client))


@pytest.mark.parametrize("name", ["GradientFlow", "boosted grid"])
def test_a_filters_search_spreads_its_probes(client, large, name, monkeypatch):
    X, y, _ = large
    if name in MODELS:
        model = MODELS[name](X)
    else:
        model = mf.Boosted(mf.Whittaker((16, 16), weights=np.tri(16) + 0.5))
        y = np.random.default_rng(0).random((16, 16)) + np.sin(np.arange(16) / 2)
    monkeypatch.setattr(filtered, "probes_for_slope", lambda _: 24)
    with thread_limit(3):
        here = model.fit(y, method="iterative")
    with mock.patch.object(client, "submit", wraps=client.submit) as submit:
        there = model.fit(y, method="iterative", client=client)
    assert submit.called
    assert there.lam == pytest.approx(here.lam, rel=1e-4)


@pytest.mark.parametrize("function", ["leverage", "loe"])
def test_diagonals(client, large, function):
    A = mf.Ridge(large[0]).smoother(50.0)
    assert_runs_there(client, lambda client: getattr(mf, function)(A, client=client))


@pytest.mark.parametrize(("name", "choice"), [("GradientFlow", {}), ("PCR", {"n_components": 3})])
def test_filters_of_row_chunks(client, in_files, large, name, choice):
    X, y, _ = large
    chunked, _ = in_files(X, [0, 1300, 3000])
    choice = choice or {"lam": 5.0}
    fit = getattr(mf, name)(chunked).fit(y, client=client, **choice)
    np.testing.assert_allclose(fit.coef, getattr(mf, name)(X).fit(y, **choice).coef, atol=1e-5)
    assert client.who_has()
