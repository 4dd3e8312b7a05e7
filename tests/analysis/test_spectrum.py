import numpy as np
import pytest
import scipy.fft
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from mfshrink.analysis.spectrum.normal import normal_error
from mfshrink.operators.base import BlockOperator
from mfshrink.probing.routes import SpectralForm

SIZE = 1024
RANKS = np.arange(1, SIZE + 1)
SPECTRA = {
    "flat": np.linspace(0.2, 0.8, SIZE),
    "small": np.full(SIZE, 1e-3),
    "spiked": np.where(RANKS <= 5, 0.97, 1e-3),
    "decaying": 1 / (1 + (RANKS / 8) ** 4),
    "nearly all": 1 - 0.5 * 0.7**RANKS,
    "projection": 1.0 * (RANKS <= 20),
}


class Rotated(BlockOperator):
    """Given eigenvalues, with eigenvectors that spread over all the entries."""

    symmetric = True

    def __init__(self, values):
        super().__init__((len(values),) * 2)
        self.values, self.products = np.asarray(values), 0

    def apply(self, block):
        self.products += block.shape[1]
        return scipy.fft.idct(self.values[:, None] * scipy.fft.dct(block, axis=0), axis=0)


def opaque(values):
    inner = Rotated(values)
    return LinearOperator(inner.shape, inner.matvec, matmat=inner.matmat, dtype=float)


class Filtered(mf.Smoother):
    concurrent = False

    def __init__(self, operator, function):
        super().__init__(operator.shape[0])
        self.operator, self.function = operator, function

    def spectral_form(self):
        return SpectralForm(self.operator, self.function)


def distance(N, chances):
    sizes = np.arange(len(chances) + 2)
    return np.abs(N.pmf(sizes) - mf.Spectrum.from_eigenvalues(chances).pmf(sizes)).sum() / 2


@pytest.mark.parametrize("method", ["auto", "lanczos"])
@pytest.mark.parametrize("name", SPECTRA)
def test_a_users_operator_is_within_tol(name, method):
    N = mf.spectrum(opaque(SPECTRA[name]), method=method)
    assert distance(N, SPECTRA[name]) <= 0.05
    assert N.error <= 0.05
    assert N.probabilities.min() >= 0
    assert N.probabilities.sum() == pytest.approx(1)


def test_a_tight_tol_is_met():
    N = mf.spectrum(opaque(SPECTRA["decaying"]), method="lanczos", tol=1e-3)
    assert distance(N, SPECTRA["decaying"]) <= 1e-3


@pytest.mark.parametrize("variance", [0.3, 1, 5, 30, 300])
def test_the_normals_stated_error_covers_the_most_skewed_case(variance):
    N = mf.Spectrum.from_eigenvalues(np.full(20_000, variance / 20_000), method="normal")
    assert N.error <= normal_error(N.var())


@pytest.mark.parametrize("method", ["auto", "lanczos"])
@pytest.mark.parametrize(
    ("values", "count"),
    [([1.0], 1), ([0.0], 0), ([1.0] * 5000, 5000), ([0.0] * 5000, 0), ([1.0] + [0.0] * 4999, 1)],
)
def test_identity_zero_and_rank_one(values, count, method):
    N = mf.spectrum(opaque(values), method=method)
    assert (N.pmf(count), N.mean(), N.var()) == pytest.approx((1, count, 0), abs=1e-9)


@pytest.mark.parametrize("size", [20, 5000])
def test_operators_with_only_matvec_or_odd_dtypes(size):
    w = np.linspace(0, 1, size)
    assert distance(mf.spectrum(LinearOperator((size, size), lambda v: w * v)), w) < 0.01
    assert mf.spectrum(LinearOperator((size, size), lambda v: v)).pmf(size) == 1
    assert mf.spectrum(scipy.sparse.eye_array(size, dtype=int)).pmf(size) == 1


def test_nested_lists_are_a_matrix_and_a_list_of_matrices_is_several():
    assert mf.spectrum([[0.5, 0], [0, 1]]).pmf(2) == 0.5
    assert [N.mean() for N in mf.spectrum((np.eye(2), opaque([0.25])))] == [2, 0.25]


@pytest.mark.parametrize("size", [30, 5000])
def test_operators_without_a_distribution_are_refused(size):
    moving = LinearOperator((size, size), lambda v: (v + np.roll(v, 1)) / 2, dtype=float)
    with pytest.raises(ValueError, match=r"not symmetric.*symmetrize"):
        mf.spectrum(moving)
    for outlier in (1.02, -0.02):
        with pytest.raises(ValueError, match=r"outside \[0, 1\].*trace"):
            mf.spectrum(opaque(np.append(np.linspace(0, 1, size - 1), outlier)))


@pytest.mark.parametrize("bad_call", [1, 10, 50])
def test_one_nan_is_an_error(bad_call):
    calls = iter(range(1, 10**6))
    w = np.linspace(0, 1, 5000)
    A = LinearOperator(
        (5000,) * 2, lambda v: v * (np.nan if next(calls) == bad_call else w), dtype=float
    )
    with pytest.raises(ValueError, match="NaN"):
        mf.spectrum(A)


def test_the_seed_fixes_the_answer():
    state, A = np.random.get_state()[1].copy(), opaque(SPECTRA["spiked"])  # noqa: NPY002
    first, again, other = (mf.spectrum(A, method="lanczos", rng=seed) for seed in (3, 3, 4))
    np.testing.assert_array_equal(first.probabilities, again.probabilities)
    assert first.mean() != other.mean()
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@pytest.mark.parametrize("method", ["auto", "lanczos"])
def test_a_missed_tol_raises_with_the_best_result(method):
    with pytest.raises(mf.ConvergenceError, match="max_probes") as caught:
        mf.spectrum(opaque(np.linspace(0, 1, 5000)), tol=0.02, max_probes=16, method=method)
    assert distance(caught.value.result, np.linspace(0, 1, 5000)) < caught.value.result.error < 1


def test_an_unresolved_projection_points_to_trace():
    with pytest.raises(mf.ConvergenceError, match=r"projection.*trace"):
        mf.spectrum(opaque(np.arange(6000) % 2), max_probes=200)


def test_filters_of_one_operator_share_their_products():
    mu = 300 / RANKS
    functions = [
        lambda x: x / (x + 10),
        lambda x: 1 - (30 / (x + 30)) ** 2,
        lambda x: -np.expm1(-x / 20),
        lambda x: x**3 / (x**3 + 27),
    ]
    base, alone = Rotated(mu), []
    smoothers = [Filtered(base, function) for function in functions]
    for smoother in smoothers:
        base.products = 0
        mf.spectrum(smoother, method="lanczos", tol=0.1)
        alone.append(base.products)
    base.products = 0
    together = mf.spectrum(smoothers, method="lanczos", tol=0.1)
    assert base.products <= 1.5 * max(alone)
    for N, function in zip(together, functions, strict=True):
        assert distance(N, function(mu)) <= 0.1
    base.products = 0
    assert distance(mf.spectrum(smoothers, method="exact")[2], functions[2](mu)) < 1e-10
    assert base.products == SIZE


@pytest.mark.parametrize("method", ["auto", "lanczos"])
@pytest.mark.parametrize("model", [mf.Whittaker, mf.Circulant])
def test_weighted_series(model, method):
    weights = np.random.default_rng(0).uniform(-0.3, 2, 450).clip(0)
    A = model(450, weights=weights).smoother(3e4)
    chances = np.linalg.eigvals(A @ np.eye(450)).real.clip(0, 1)
    N = mf.spectrum(A, method=method, tol=0.01)
    assert distance(N, chances) <= max(N.error, 1e-9)
    assert N.support()[0] == (2 if model is mf.Whittaker else 1)


def test_approximations_report_how_far_off_they_are():
    for method in ("normal", "poisson"):
        N = mf.spectrum(opaque(SPECTRA["spiked"][:100]), method=method)
        assert N.method == method
        assert N.error == pytest.approx(distance(N, SPECTRA["spiked"][:100]), abs=1e-6)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (5, {"tol": 0}, "tol"),
        (5, {"method": "fast"}, "method"),
        (5, {"n_unit": 6}, "n_unit"),
        (5, {"n_unit": 1}, "n_unit"),
        (5000, {"n_unit": 3000}, "n_unit"),
        (10_001, {"method": "exact"}, "limit"),
    ],
)
def test_bad_input(size, options, message):
    with pytest.raises(ValueError, match=message):
        mf.spectrum(opaque(np.full(size, 0.5)), **options)
