"""Models of arrays on a device give what they give for NumPy's, as the caller's kind of array."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf

TALL, WIDE = (400, 40), (40, 400)


def regression(shape, targets=(), density=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, shape) * (rng.random(shape) < density) * rng.uniform(1, 2, shape[1])
    coef = rng.normal(size=(shape[1], *targets)) / 4
    y = X @ coef + rng.normal(size=(shape[0], *targets))
    return X if density == 1 else sp.csr_array(X), y


def assert_same(put, found, expected, names, rtol=1e-4):
    for name in names:
        theirs = getattr(expected, name)
        gap = np.abs(put.read(getattr(found, name)) - theirs).max()
        assert gap <= rtol * np.abs(theirs).max(), name


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize(("shape", "density"), [(TALL, 1), (WIDE, 1), (TALL, 0.3)])
def test_ridge(put, shape, density, method):
    X, y = regression(shape, density=density)
    weights = np.arange(len(y)) % 4 / 2
    found, expected = (
        mf.Ridge(f(X), weights=f(weights), standardize=True).fit(f(y), 0.5, method=method)
        for f in (put, lambda a: a)
    )
    assert_same(put, found, expected, ["coef", "fitted", "residuals"])
    assert_same(put, found, expected, ["loo_residuals", "stderr", "coef_stderr"], 0.1)
    assert found.df.value == pytest.approx(expected.df.value, rel=1e-2)
    values, stderr = map(put.read, found.predict(put(X[:3]), return_stderr=True))
    np.testing.assert_allclose(values, expected.predict(X[:3]), atol=1e-4)
    np.testing.assert_allclose(
        put.read(found.smoother.T @ put(y)), expected.smoother.T @ y, atol=1e-3
    )
    # Standard errors are probed to about 6%, and the two may stop after different counts.
    np.testing.assert_allclose(stderr, expected.predict(X[:3], return_stderr=True)[1], rtol=0.1)
    np.testing.assert_allclose(put.read(found.band()[0]), expected.band()[0], atol=0.1)
    for measure in mf.loe, mf.leverage:
        ours, theirs = (measure(fit.smoother, n_probes=8).value for fit in (found, expected))
        np.testing.assert_allclose(put.read(ours), theirs, atol=2e-2)
    assert mf.loe(found.smoother, put(np.arange(2))).value == pytest.approx(
        mf.loe(expected.smoother, [0, 1]).value, rel=1e-3
    )
    assert mf.spectrum(found.smoother).mean() == pytest.approx(expected.df.value, rel=2e-2)


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("criterion", ["gcv", "reml", "loo"])
def test_the_search_and_paths(put, method, criterion):
    X, y = regression(TALL, (2,))
    found, expected = (
        mf.Ridge(f(X)).fit(f(y), criterion=criterion, method=method) for f in (put, np.array)
    )
    assert found.lam == pytest.approx(expected.lam, rel=2e-2)
    assert_same(put, found, expected, ["coef", "intercept", "fitted"], 1e-2)
    if criterion == "gcv":
        found, expected = (
            mf.Ridge(f(X)).path(f(y), f(np.array([1.0, 9, 99])), method=method)
            for f in (put, np.array)
        )
        assert_same(put, found, expected, ["coef", "intercept", "fitted"])
        np.testing.assert_allclose(found.score, expected.score, rtol=1e-3)


FILTERS = {
    "boosted": lambda X: mf.Boosted(mf.Ridge(X), 3),
    "boosted with a penalty": lambda X: mf.Boosted(mf.Ridge(X, penalty=np.arange(X.shape[1])), 20),
    "flow": mf.GradientFlow,
    "components": mf.PCR,
    "subsets": lambda X: mf.RandomSubsets(X, 10),
}


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("name", FILTERS)
def test_filters(put, name, method):
    X, y = regression((300, 240) if name == "components" else TALL)
    if name == "subsets" and method == "iterative":
        return
    options = (
        {"df": 6}
        if name in ("components", "subsets")
        else {"lam": 3e3}
        if "penalty" in name
        else {}
    )
    found, expected = (
        FILTERS[name](f(X)).fit(f(y), method=method, **options) for f in (put, np.array)
    )
    assert_same(put, found, expected, ["coef", "fitted"], 1e-3)
    assert found.df.value == pytest.approx(expected.df.value, rel=1e-2)
    np.testing.assert_allclose(put.read(found.smoother @ put(y)), expected.fitted, atol=1e-2)


@pytest.mark.parametrize("lam", [0.0, np.inf, -0.1])
def test_limits_of_lam(put, lam):
    X, y = regression(TALL)
    found, expected = (mf.Ridge(f(X)).fit(f(y), lam, method="iterative") for f in (put, np.array))
    assert_same(put, found, expected, ["fitted"])
    assert found.score == pytest.approx(expected.score, rel=1e-2)


@pytest.mark.parametrize(
    ("penalty", "method"),
    [
        (np.arange(40.0), "direct"),
        (np.arange(40.0), "iterative"),
        (np.diff(np.eye(40), axis=0).T @ np.diff(np.eye(40), axis=0), "direct"),
    ],
)
def test_penalties(put, penalty, method):
    X, y = regression(TALL)
    found, expected = (
        mf.Ridge(f(X), penalty=f(penalty)).fit(f(y), 5.0, method=method) for f in (put, np.array)
    )
    assert_same(put, found, expected, ["coef", "fitted"])
    np.testing.assert_allclose(put.read(found.smoother @ put(y)), expected.fitted, atol=1e-3)


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize(
    ("density", "family", "grouped"),
    [(1, "gaussian", True), (0.3, "binomial", True), (1, "poisson", False)],
)
def test_groups_and_families(put, density, family, grouped, method):
    X, y = regression(TALL, density=density)
    y, groups = y if family == "gaussian" else (y > y.mean()) * 1.0, np.arange(40) % 2

    def fit(f):
        options = {"offset": f(np.full(400, -0.5))} if family == "poisson" else {}
        model = mf.Ridge(f(X), groups=f(groups) if grouped else None)
        return model.fit(f(y), family=family, method=method, **options)

    found, expected = fit(put), fit(lambda a: a)
    assert_same(put, found, expected, ["coef", "fitted", "linear_predictor"], 2e-2)
    np.testing.assert_allclose(
        put.read(found.predict(put(X))), expected.predict(X), rtol=5e-2, atol=5e-2
    )
    np.testing.assert_allclose(
        put.read(mf.loe(found.smoother).value), mf.loe(expected.smoother).value, atol=3e-2
    )


def test_one_hot_codes_get_their_heavy_block_and_no_block_crosses(put, traffic):
    rng, n = np.random.default_rng(0), 12_000
    parts = [sp.csr_array((np.ones(n), (range(n), rng.integers(k, size=n)))) for k in (5, 30, 1500)]
    X = sp.hstack(parts, "csr")
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=n)
    model, placed = mf.Ridge(put(X)), put(y)
    found, expected = model.fit(placed, 1.0, method="iterative"), mf.Ridge(X).fit(y, 1.0)
    assert found.solve.iterations <= expected.solve.iterations + 3
    assert_same(put, found, expected, ["coef", "fitted"])
    traffic["download"].clear()
    found, expected = model.fit(placed, method="iterative"), mf.Ridge(X).fit(y, method="iterative")
    assert found.lam == pytest.approx(expected.lam, rel=1e-2)
    assert found.df.value == pytest.approx(expected.df.value, rel=1e-2) and found.fitted.shape == (
        n,
    )
    assert [size for size in traffic["download"] if size >= X.shape[1]] == [X.shape[1]]  # coef


def test_the_device_is_not_waited_for_in_every_step(put, traffic):
    X, y = regression((400, 300))
    model, y = mf.Ridge(put(X)), put(y)
    model.fit(y, 1.0, method="iterative")
    for sizes in traffic.values():
        sizes.clear()
    steps = model.fit(y, 0.1, method="iterative").solve.iterations
    assert steps > 90 and len(traffic["download"]) < steps / 3 + 20
    assert len(traffic["upload"]) < steps / 3 + 20
    assert sum(size >= 300 for size in traffic["download"]) == 1  # the coefficients


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_function_as_the_design(put, dtype):
    X, y = regression((300, 250))
    X[:, 0] += 1000
    placed = put(X.astype(dtype))
    design = mf.operator(placed.__matmul__, X.shape, placed, rmatmat=placed.T.__matmul__)
    found = mf.Ridge(design).fit(put(y.astype(dtype)), 1.0, method="iterative")
    assert_same(put, found, mf.Ridge(X).fit(y, 1.0), ["coef", "fitted"], 1e-3)
    assert put.read(found.coef).dtype == dtype


def test_pytorch_finds_the_transposed_product():
    torch = pytest.importorskip("torch")
    X, y = regression(WIDE)
    placed = torch.tensor(X, requires_grad=True)
    with torch.no_grad():
        fit = mf.Ridge(mf.operator(placed.__matmul__, X.shape, placed)).fit(y, 1.0)
    np.testing.assert_allclose(fit.coef, mf.Ridge(X).fit(y, 1.0).coef, atol=1e-6)


def test_low_precision_and_copies_in_pytorch():
    torch = pytest.importorskip("torch")
    X, y = regression(TALL, density=0.3)
    sparse, half = torch.tensor(X.toarray() / 1e3).to_sparse(), torch.tensor(1e3 * y).half()
    with torch.device("meta"):  # where a tensor that is made without a device would fail
        coef = copy.deepcopy(mf.Ridge(sparse)).fit(half, 1e-6, method="iterative").coef
    expected = mf.Ridge(X / 1e3).fit(half.numpy(), 1e-6).coef
    assert np.abs(expected).max() > torch.finfo(half.dtype).max
    np.testing.assert_allclose(coef, expected, rtol=1e-3)
    # Rounding blurs the null space of this penalty, which a large lam would show.
    D = np.diff(np.eye(40), axis=0)
    penalty = (D.T * np.linspace(0.1, 1, 39) @ D).astype(np.float32)
    found, expected = (
        mf.Ridge(X, penalty=f(penalty)).fit(y, 1e12) for f in (torch.tensor, np.array)
    )
    np.testing.assert_allclose(found.coef, expected.coef)
    with pytest.raises(ValueError, match="sparse along both axes"):
        mf.Ridge(torch.eye(3).to_sparse(1))


@pytest.mark.parametrize("density", [1, 0.3])
def test_awkward_data(put, density):
    X, y = regression(TALL, (2,), density)
    dense = X if density == 1 else X.toarray()
    dense[:, 1], dense[5, 2], y[7, 0] = dense[:, 1] + 1e8, np.nan, np.nan
    X, weights = type(X)(dense) if density < 1 else dense, (np.arange(400) != 5) * 1.0
    found, expected = (mf.Ridge(f(X), weights=weights).fit(f(y), 1.0) for f in (put, lambda a: a))
    np.testing.assert_allclose(put.read(found.fitted), expected.fitted, atol=1e-6)
    with pytest.raises(ValueError, match=r"nan at index \(5, 2\)"):
        mf.Ridge(put(X))
    with pytest.raises(ValueError, match="must have shape"):
        mf.Ridge(put(np.eye(3))).fit(put(y))


def test_inputs_and_results_are_private_and_fits_are_kept(put, tmp_path):
    X, y = regression(TALL)
    placed, response = put(X), put(y)
    fit, expected = mf.Ridge(placed).fit(response, 1.0), mf.Ridge(X).fit(y, 1.0)
    placed[...], response[...], fit.fitted[...] = 0, 0, 0
    assert_same(put, pickle.loads(pickle.dumps(fit)), expected, ["coef", "residuals", "stderr"])
    assert_same(put, mf.Ridge(X).fit(put(y), 1.0), expected, ["coef", "fitted"])
    assert_same(put, mf.Ridge(put(X)).fit(y, 1.0), expected, ["coef", "fitted"])
    assert fit.summary() == expected.summary()
    fit.save(tmp_path / "fit")
    np.testing.assert_allclose(put.read(mf.load(tmp_path / "fit").predict(put(X))), expected.fitted)


@pytest.mark.parametrize("shape", [(301,), (24, 30)])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_circulant(put, traffic, shape, has_gaps):
    rng = np.random.default_rng(0)
    y = np.sin(np.linspace(0, 2 * np.pi, shape[-1])) + rng.normal(0, 0.3, shape)
    y[rng.random(shape) < 0.1 * has_gaps] = np.nan
    found, expected = (mf.Circulant(shape).fit(f(y), 10.0) for f in (put, np.array))
    assert_same(put, found, expected, ["fitted"])
    smoothed = found.smoother @ put(np.nan_to_num(y).ravel())
    np.testing.assert_allclose(put.read(smoothed), expected.fitted.ravel(), atol=1e-4)
    assert has_gaps or max(traffic["download"]) == 1
    found, expected = (mf.Circulant(shape).fit(f(y)) for f in (put, np.array))
    assert_same(
        put, found, expected, ["fitted", *["stderr", "loo_residuals"] * (not has_gaps)], 1e-2
    )
    assert put.read(mf.leverage(found.smoother, n_probes=8).value).shape == (y.size,)


def test_models_that_need_the_cpu_say_so(put):
    y = put(np.arange(9.0) ** 2)
    if "cpu" in str(y.device).lower():
        assert np.array_equal(mf.smooth(y, lam=1).fitted, mf.smooth(put.read(y), lam=1).fitted)
        return
    for call in (
        lambda: mf.smooth(y),
        lambda: mf.Spline(y),
        lambda: mf.Whittaker(9).fit(y),
        lambda: mf.Whittaker(9).smoother(1) @ y,
        lambda: mf.Graph(put(1 - np.eye(9))),
    ):
        with pytest.raises(TypeError, match="on the CPU"):
            call()


def test_tensors_that_numpy_cannot_read_as_they_are():
    torch = pytest.importorskip("torch")
    x = torch.arange(20.0, dtype=torch.float64)
    expected = mf.Spline(x.numpy()).fit(x.sin().numpy(), df=5).fitted
    for given in x.bfloat16(), torch.complex(x, -x).conj().imag:
        found = mf.Spline(given).fit(x.sin(), df=torch.tensor(5.0)).fitted
        np.testing.assert_allclose(found, expected)
