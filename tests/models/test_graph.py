import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.spatial import KDTree

import mfshrink as mf
from mfshrink.parallel.threads import thread_limit
from mfshrink.structures.graph import penalty
from reference import error
from routes import Routed


def neighbours(size, seed=0, spread=0.0):
    rng = np.random.default_rng(seed)
    points = rng.random((size, 2))
    nearest = KDTree(points).query(points, 7)[1][:, 1:].ravel()
    lengths = np.exp(spread * rng.standard_normal(nearest.size))
    edges = sp.csr_array((lengths, (np.repeat(np.arange(size), 6), nearest)), (size, size))
    signal = np.sin(5 * points[:, 0]) + points[:, 1]
    return edges.maximum(edges.T), signal + 0.3 * rng.standard_normal(size), points


def in_pieces(size, spread=0.0):
    """A large component, a small one and three isolated nodes, in no order."""
    main, y, _ = neighbours(size - 23, spread=spread)
    edges = sp.block_diag([main, neighbours(20, 1)[0], sp.csr_array((3, 3))], "csr")
    order = np.random.default_rng(0).permutation(size)
    return sp.csr_array(edges[order][:, order]), np.r_[y, np.arange(23) / 8][order]


def uneven_weights(edges):
    rng = np.random.default_rng(1)
    is_gap = (rng.random(edges.shape[0]) < 0.3) & (edges.sum(axis=1) > 0)
    return rng.uniform(0.5, 2, edges.shape[0]) * ~is_gap


def inverse(edges, order, weights, lam):
    power = np.linalg.matrix_power(laplacian(edges).toarray(), order)
    return np.linalg.inv(np.diag(weights) + lam * power)


def graph(edges, **options):
    """On the route that its size calls for, with no other to fall back on."""
    return Routed(mf.Graph(edges, **options), "iterative" if edges.shape[0] > 400 else "direct")


@pytest.fixture(params=["band", "jacobi", "multigrid"])
def route(request, monkeypatch):
    """Give a graph of a few hundred nodes each of the preconditioners that large ones get."""
    if request.param != "band":
        monkeypatch.setattr(penalty.SparsePenalty, "_band_costs_under", lambda *_: False)
        monkeypatch.setattr(penalty.SparsePenalty, "_mixes_fast", request.param == "jacobi")
        monkeypatch.setattr(penalty.SparsePenalty, "_is_soft", lambda *_: False)
    return request.param


@pytest.fixture
def multigrid(monkeypatch):
    monkeypatch.setattr(penalty.SparsePenalty, "_band_costs_under", lambda *_: False)
    monkeypatch.setattr(penalty.SparsePenalty, "_mixes_fast", False)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("lam", [1e-3, 2, 1e3])
def test_small_graph_is_exact(order, lam):
    edges, y = in_pieces(70)
    weights = uneven_weights(edges)
    truth = inverse(edges, order, weights, lam)
    fit = mf.Graph(edges, order=order, weights=weights).fit(y, lam)
    assert_allclose(fit.fitted, truth @ (weights * y), atol=1e-8)
    assert_allclose(fit.df.value, truth.diagonal() @ weights, rtol=1e-8)
    assert_allclose(fit.stderr**2, fit.noise_var * truth.diagonal(), rtol=1e-7)
    assert fit.smoother.n_unit == connected_components(edges)[0]


@pytest.mark.parametrize("order", [1, 2, 3])
def test_every_route_matches_dense_algebra(route, order):
    edges, y = in_pieces(500, spread=1 / order**2)
    weights = uneven_weights(edges)
    model = graph(edges, order=order, weights=weights)
    for lam in (1e-4, 0.5, 1e3):
        truth, smoother = inverse(edges, order, weights, lam), model.smoother(lam)
        assert error(model.fit(y, lam).fitted, truth @ (weights * y)) < 1e-6
        assert error(smoother.T @ y, weights * (truth @ y)) < 1e-5


@pytest.mark.parametrize("cycles", [0, 3, 60])
@pytest.mark.parametrize("as_penalty", [False, True])
def test_hanging_trees_are_eliminated(multigrid, cycles, as_penalty):
    rng, size = np.random.default_rng(0), 600
    children = np.delete(np.arange(1, size - 1), 299)  # two trees, and a node alone
    parents = (children >= 300) * 300 + (rng.random(size - 3) * (children % 300)).astype(int)
    ends = np.hstack([[children, parents], rng.integers(300, size=(2, cycles))])
    edges = sp.csr_array((rng.lognormal(size=ends.shape[1]), tuple(ends)), (size, size))
    edges, y = edges + edges.T, rng.standard_normal(size)
    weights, P = uneven_weights(edges), laplacian(edges).toarray()
    model = graph(edges, weights=weights)
    if as_penalty:
        P[range(0, size, 7), range(0, size, 7)] += 0.01
        model = Routed(mf.Penalized(sp.csr_array(P), weights=weights), "iterative")
    for lam in (1e3, 1e7):
        truth, fit = np.linalg.inv(np.diag(weights) + lam * P), model.fit(y, lam)
        assert error(fit.fitted, truth @ (weights * y)) < 1e-6
        assert fit.solve.iterations <= 2
        if not cycles:
            assert_allclose(mf.leverage(fit.smoother).value, truth.diagonal() * weights, rtol=1e-6)


@pytest.mark.parametrize("order", [1, 2])
def test_traces_leverages_and_errors_in_gaps(route, order):
    edges, y = in_pieces(500)
    weights = uneven_weights(edges)
    truth = inverse(edges, order, weights, 5)
    A = truth * weights
    fit = graph(edges, order=order, weights=weights).fit(y, 5)
    for found, exact in zip(
        mf.trace(fit.smoother, power=(1, 2), rtol=0.03), (A, A @ A), strict=True
    ):
        assert abs(found.value - np.trace(exact)) <= 2 * found.half_width + 1e-6
    assert np.sqrt(np.mean((mf.leverage(fit.smoother).value - A.diagonal()) ** 2)) < 0.01
    ratios = fit.stderr / np.sqrt(fit.noise_var * truth.diagonal())
    assert np.abs(ratios - 1).max() < (1e-6 if route == "band" else 0.25)
    assert abs(ratios.mean() - 1) < 0.03


def test_spectrum_counts_the_components(multigrid):
    edges, _ = in_pieces(500)
    exact = mf.Spectrum.from_eigenvalues(
        1 / (1 + 50 * np.linalg.eigvalsh(laplacian(edges).toarray()).clip(0))
    )
    found, sizes = mf.spectrum(graph(edges).smoother(50)), np.arange(60)
    assert np.abs(found.pmf(sizes) - exact.pmf(sizes)).sum() / 2 < 0.05
    assert found.cdf(connected_components(edges)[0] - 1) == 0


@pytest.mark.parametrize("lam", [0, 1e-3, 1e4])
def test_a_tree_at_order_two(multigrid, lam):
    rng, size = np.random.default_rng(0), 600
    children = np.arange(1, size)
    ends = children, (rng.random(size - 1) * children).astype(int)
    edges = sp.csr_array((np.ones(size - 1), ends), (size, size))
    edges, y, weights = edges + edges.T, rng.standard_normal(size), 1.0 * (rng.random(size) < 0.3)
    fit = graph(edges, order=2, weights=weights).fit(y, lam)
    assert error(fit.fitted, inverse(edges, 2, weights, lam or 1e-10) @ (weights * y)) < 1e-5
    assert fit.solve.iterations <= 3


@pytest.mark.parametrize("size", [200, 900])
def test_a_laplacian_in_single_precision_keeps_the_mean(size):
    edges, y, _ = neighbours(size, spread=1.0)
    model = mf.Penalized(laplacian(edges.astype(np.float32)))
    assert_allclose(model.fit(y + 280, np.inf).fitted, y.mean() + 280)
    assert error(model.fit(y + 280, 1e4).fitted - 280, mf.Graph(edges).fit(y, 1e4).fitted) < 1e-5


@pytest.mark.parametrize("rounds", [3, 40])
@pytest.mark.parametrize("kind", ["graph", "grid"])
def test_boosting_shares_its_bases_control_variate(multigrid, kind, rounds):
    edges, _, points = neighbours(900)
    weights = 1.0 * (points[:, 0] > 0.2)
    base = mf.Graph(edges, weights=weights)
    if kind == "grid":
        base = mf.Whittaker((30, 30), weights=weights.reshape(30, 30))
    A = base.smoother(8 * rounds, rtol=1e-9) @ np.eye(900)
    truth = 900 - np.trace(np.linalg.matrix_power(np.eye(900) - A, rounds))
    smoother = mf.Boosted(base, rounds).smoother(8 * rounds)
    found, plain = (mf.trace(smoother, n_probes=32, method=m) for m in ("auto", "hutchinson"))
    assert abs(found.value - truth) <= 1.5 * found.half_width
    assert found.stderr < 0.6 * plain.stderr


@pytest.mark.parametrize(("edge", "order"), [(1, 2), (0.01, 1)])
def test_standard_errors_of_an_unobserved_cluster_on_one_edge(edge, order):
    rng = np.random.default_rng(0)
    blocks = [rng.random((size, size)) < 6 / size for size in (1500, 30)]
    edges = sp.block_diag([sp.csr_array(1.0 * (block | block.T)) for block in blocks]).toarray()
    edges[0, 1500] = edges[1500, 0] = edge
    y = np.r_[rng.standard_normal(1500), np.full(30, np.nan)]
    fit = mf.Graph(sp.csr_array(edges), order=order).fit(y, 0.1)
    variances = inverse(sp.csr_array(edges), order, 1.0 * ~np.isnan(y), 0.1).diagonal()
    assert_allclose(fit.stderr, np.sqrt(fit.noise_var * variances), rtol=0.25)


def test_the_control_variate_is_unbiased_and_cuts_the_variance(multigrid):
    edges, _, points = neighbours(900)
    weights = 1.0 * (points[:, 0] > 0.2)
    smoother = graph(edges, weights=weights).smoother(8)
    truth = inverse(edges, 1, weights, 8).diagonal() @ weights
    runs = [mf.trace(smoother, n_probes=16, rng=seed) for seed in range(40)]
    plain = mf.trace(smoother, n_probes=64, method="hutchinson")
    assert runs[0].method == "control variate"
    assert np.mean([run.stderr for run in runs]) < 0.8 * plain.stderr
    assert sum(run.interval[0] <= truth <= run.interval[1] for run in runs) >= 36


def test_one_probe_gives_a_large_df_an_honest_interval():
    side = 200
    ring = sp.diags_array([1.0] * 4, offsets=[1 - side, -1, 1, side - 1], shape=(side, side))
    costs = 2 - 2 * np.cos(2 * np.pi * np.arange(side) / side)
    truth = np.sum(1 / (1 + 0.5 * np.add.outer(costs, costs)))
    smoother = mf.Graph(sp.kronsum(ring, ring)).smoother(0.5)
    runs = [mf.trace(smoother, rtol=0.03, rng=seed) for seed in range(30)]
    assert all(run.n_probes == 1 and run.half_width < 0.03 * run.value for run in runs)
    assert sum(run.interval[0] <= truth <= run.interval[1] for run in runs) >= 29


@pytest.mark.parametrize("size", [60, 500])
def test_limits_of_lam(route, size):
    edges, y = in_pieces(size)
    weights, labels = uneven_weights(edges), connected_components(edges)[1]
    model, gaps, full = graph(edges, weights=weights), weights == 0, laplacian(edges).toarray()
    harmonic = y.copy()
    harmonic[gaps] = -np.linalg.solve(full[gaps][:, gaps], full[gaps][:, ~gaps] @ y[~gaps])
    for lam in (0, 1e-300, 1e-12):
        fit = model.fit(y, lam)
        assert error(fit.fitted, harmonic) < 1e-6
        assert_allclose(fit.df.value, np.count_nonzero(weights), rtol=1e-2)
    tiny, small = model.fit(y, 1e-9), model.fit(y, 1e-7)
    assert_allclose(tiny.noise_var / small.noise_var, 1e-2, rtol=0.05)
    assert_allclose(tiny.stderr[gaps], small.stderr[gaps], rtol=0.05)
    means = (np.bincount(labels, weights * y) / np.bincount(labels, weights))[labels]
    for lam in (1e12, 1e20, 1e26, 1e40, np.inf):
        fit = model.fit(y, lam)
        assert error(fit.fitted, means) < 1e-6
        assert_allclose(fit.df.value, labels.max() + 1, rtol=1e-6)
        totals = np.bincount(labels, weights)[labels]
        assert_allclose(fit.stderr**2, fit.noise_var / totals, rtol=0.3 if lam < 1e40 else 1e-9)


@pytest.mark.parametrize("criterion", ["gcv", "reml", "aicc", "loo"])
def test_automatic_lam_agrees_with_the_exact_route(multigrid, criterion):
    edges, y = in_pieces(450)
    y[uneven_weights(edges) == 0] = np.nan
    if criterion == "loo":  # an isolated node cannot be predicted from the others
        edges, y, _ = neighbours(450)
    found = graph(edges, order=2).fit(y, criterion=criterion)
    shifted = graph(edges, order=2).fit(y + 1e9, criterion=criterion)
    exact = Routed(mf.Graph(edges, order=2), "direct").fit(y, criterion=criterion)
    assert 0.7 < found.lam / exact.lam < 1.4
    assert_allclose(shifted.lam, found.lam, rtol=1e-2)


@pytest.mark.parametrize("size", [60, 500])
def test_constants_and_pure_noise_take_the_largest_lam(route, size):
    edges, _, _ = neighbours(size)
    values, vectors = np.linalg.eigh(laplacian(edges).toarray())
    for y in (np.full(size, 3.3), vectors @ np.sqrt(values.clip(0))):
        fit = graph(edges).fit(y)
        assert fit.lam == np.inf and fit.at_boundary
        assert_allclose(fit.fitted, y.mean(), atol=1e-12)


def test_path_df_and_several_targets(multigrid):
    edges, y, points = neighbours(500)
    model, lams, ones = graph(edges), [30, 0.1, np.inf, 3, 0], np.ones(500)
    targets = np.column_stack([y, points])
    path = model.path(targets, lams)
    for row in (0, 1, 3):
        truth = inverse(edges, 1, ones, lams[row])
        assert error(path.fitted[row], truth @ targets) < 1e-6
        assert abs(path.df.value[row] - np.trace(truth)) < 2 * path.df.half_width[row]
    assert_allclose(path.df.value[[2, 4]], [1, 500])
    assert_allclose(np.trace(inverse(edges, 1, ones, model.smoother(df=40).lam)), 40, rtol=0.02)


@pytest.mark.parametrize("size", [60, 500])
def test_an_unobserved_component_is_named(size):
    edges, y = in_pieces(size)
    labels = connected_components(edges)[1]
    for count in (20, 1):
        members = np.flatnonzero(labels == np.argmax(np.bincount(labels) == count))
        gappy = y.copy()
        gappy[members] = np.nan
        with pytest.raises(ValueError, match=rf"component of node {members[0]} \({count} of"):
            mf.Graph(edges).fit(gappy, 1).smoother  # noqa: B018


@pytest.mark.parametrize(("size", "thread"), [(50, 1e-14), (3000, 1e-9), (3000, 1e-14)])
def test_a_gap_that_hangs_by_a_thread_is_filled(size, thread):
    # The residual is tiny long before the value on the far side of the weak edge is right.
    rng = np.random.default_rng(0)
    main = sp.random_array((size, size), density=12 / size, rng=rng) > 0
    edges = sp.block_diag([main + main.T, np.ones((5, 5))], "lil", np.float64)
    edges[0, size] = edges[size, 0] = thread
    y = np.r_[5.0, rng.standard_normal(size - 1), np.full(5, np.nan)]
    fitted = mf.Graph(edges).fit(y, 0.01).fitted
    assert_allclose(fitted[size:], fitted[0], rtol=1e-4)
    edges[0, size] = edges[size, 0] = 1e-30
    with pytest.raises(ValueError, match=f"node {size} .* too weak"):
        mf.Graph(edges).fit(y, 0.01)


def test_a_hole_calls_for_multigrid_where_scattered_gaps_do_not(monkeypatch):
    edges, y, points = neighbours(20_000)
    model = mf.Graph(edges)
    with monkeypatch.context() as without:
        without.delattr(penalty.SparsePenalty, "_finest")  # the levels of multigrid
        assert model.fit(np.where(np.arange(20_000) % 3, y, np.nan), 0.01).solve.iterations < 60
    assert model.fit(np.where(points[:, 0] < 0.5, y, np.nan), 0.01).solve.iterations < 40


def test_a_tree_and_a_second_order_take_few_iterations(monkeypatch):
    monkeypatch.setattr(penalty, "_HARD_BAND_WORK", 0)
    edges, y, _ = neighbours(8000)
    assert mf.Graph(edges, order=2).fit(y, 1e4).solve.iterations < 30
    child = np.arange(1, 8000)
    parent = (np.random.default_rng(0).random(7999) * child).astype(int)
    tree = sp.csr_array((np.ones(7999), (child, parent)), edges.shape)
    assert mf.Graph(tree + tree.T).fit(y, 1e6).solve.iterations < 60


@pytest.mark.parametrize("size", [1, 2, 500])
def test_a_graph_without_edges_changes_nothing(size):
    y = np.arange(size) + 0.5
    for lam in (None, 0, 2, np.inf):
        fit = mf.Graph(sp.csr_array((size, size))).fit(y, lam)
        assert_allclose(fit.fitted, y)
        assert_allclose(fit.df.value, size)


@pytest.mark.parametrize("size", [60, 500])
def test_storage_and_loops_make_no_difference(route, size):
    edges, y, _ = neighbours(size)
    truth, entries = inverse(edges, 2, np.ones(size), 3) @ y, edges.tocoo()
    twice = np.repeat(edges.data / 2, 2), np.repeat(edges.indices, 2).astype(np.int64)
    forms = [
        edges.toarray().astype(bool),
        sp.csc_matrix(edges, dtype=np.int8),
        edges.astype(np.float32) + sp.eye_array(size),
        sp.coo_array((np.tile(entries.data / 2, 2), np.tile(entries.coords, 2)), edges.shape),
        sp.csr_array((*twice, 2 * edges.indptr.astype(np.int64)), edges.shape),
    ]
    for form in forms:
        before = pickle.dumps(form.data if sp.issparse(form) else form)
        assert error(graph(form, order=2).fit(y, 3).fitted, truth) < 1e-6
        assert pickle.dumps(form.data if sp.issparse(form) else form) == before


def test_a_stored_zero_is_not_an_edge():
    edges = sp.diags_array([np.ones(599)] * 2, offsets=[-1, 1], format="csr")
    edges.data[[598, 599]] = 0
    assert_allclose(mf.Graph(edges).fit(np.arange(600), np.inf).fitted[[0, -1]], [149.5, 449.5])


def test_multigrid_repeats_pickles_and_draws_nothing_global():
    edges, y, _ = neighbours(40_000)
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    with thread_limit(2):
        fit = mf.Graph(edges).fit(y, 1e4)
    with thread_limit(1):
        assert error(mf.Graph(edges).fit(y, 1e4).fitted, fit.fitted) < 1e-12
    assert fit.solve.iterations < 30
    assert_array_equal(pickle.loads(pickle.dumps(fit)).smoother @ y, fit.smoother @ y)
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002
    residual = y - fit.fitted - 1e4 * (laplacian(edges) @ fit.fitted)
    assert np.linalg.norm(residual) < 1e-5 * np.linalg.norm(y)


@pytest.mark.parametrize("size", [30, 500])
def test_bad_graphs_are_refused(size):
    edges = neighbours(size)[0]
    for value, mirror, message in [
        (2.0, 0.0, r"symmetric.*\(3, 7\)"),
        (-1.0, -1.0, r"not be negative.*\(3, 7\)"),
        (np.nan, np.nan, r"finite.*\(3, 7\)"),
        (np.inf, np.inf, "finite"),
    ]:
        bad = edges.tolil()
        bad[3, 7], bad[7, 3] = value, mirror
        with pytest.raises(ValueError, match=message):
            mf.Graph(bad)
    with pytest.raises(ValueError, match="symmetric"):
        mf.Graph(sp.eye_array(size, k=1) + sp.eye_array(size, k=1 - size))
    with pytest.raises(ValueError, match="square"):
        mf.Graph(edges[:, 1:])
    with pytest.raises(ValueError, match="order"):
        mf.Graph(edges, order=0)
    with pytest.raises(ValueError, match="weights"):
        mf.Graph(edges, weights=np.ones(size + 1))
    with pytest.raises(ValueError, match="lam"):
        mf.Graph(edges).fit(np.ones(size), -1)


@pytest.mark.parametrize(("size", "seed"), [(100, 0), (100, 1), (600, 0)])
def test_a_normalised_laplacian_in_single_precision_keeps_its_null_space(size, seed):
    rng = np.random.default_rng(seed)
    ends = rng.integers(size // 2, size=(2, 3 * size)) + size // 2 * (np.arange(3 * size) % 2)
    edges = sp.csr_array((rng.uniform(1, 2, 3 * size), ends), (size, size))
    y = 10 + rng.normal(size=size)
    single, double = (
        mf.Penalized(laplacian((edges + edges.T).astype(kind), normed=True)).fit(y, np.inf)
        for kind in (np.float32, np.float64)
    )
    np.testing.assert_allclose(single.fitted, double.fitted, rtol=1e-5)
    assert single.df.value == double.df.value >= 2
