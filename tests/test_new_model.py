"""A new model needs one short file: a factorisation, the range of lam, and a constructor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import cho_solve_banded, cholesky_banded, eigvals_banded
from scipy.optimize import minimize_scalar

import mfshrink as mf
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.direct import DirectProblem, Factor, FactoredSystem
from mfshrink.engines.profile import Span
from mfshrink.models.signal import SignalModel


class Cholesky(Factor):
    def __init__(self, bands, weights, lam, rank):
        shifted = lam * bands
        shifted[0] += weights
        self.root, self.weights = cholesky_banded(shifted, lower=True), weights
        self.log_scale = rank * np.log(lam)

    def solve(self, rhs):
        return cho_solve_banded((self.root, True), rhs)

    def inverse_diagonal(self):
        return self.solve(np.eye(len(self.weights))).diagonal()

    def log_determinant(self):
        return 2 * np.log(self.root[0]).sum() - self.log_scale


class BandedSystem(FactoredSystem):
    method = "direct: banded Cholesky"

    def __init__(self, description):
        (self.bands,), weights = description.penalties, description.weights
        values = eigvals_banded(self.bands, lower=True)
        self.costs = values[values > 1e-12 * values[-1]]
        weights = np.ones(len(values)) if weights is None else weights
        super().__init__(weights, n_unit=len(values) - len(self.costs))

    def span(self):
        low, high = 1e-4 / self.costs[-1], 1e4 / self.costs[0]
        return Span(low, high, below=low, above=high)

    def factor(self, lam):
        return Cholesky(self.bands, self.weights[:, 0], lam, len(self.costs))


def choose(description, data, settings):
    return DirectProblem(description.set_up(BandedSystem), data, settings)


class Banded(SignalModel):
    """Minimises ``sum w (y - z)^2 + lam z'Pz``, for P in LAPACK's lower band storage."""

    def __init__(self, bands, weights=None):
        super().__init__(bands.shape[1:], LeastSquares(None, (bands,), weights), choose)


# The model ends here. Its penalty leaves a damped wave free.
N = 60
ROOT = sum(tap * np.eye(N - 2, N, k) for k, tap in enumerate([0.9, -1.8, 1.0]))
P = ROOT.T @ ROOT
BANDS = np.array([np.pad(P.diagonal(-k), (0, k)) for k in range(3)])
RNG = np.random.default_rng(0)
WEIGHTS = RNG.uniform(0.5, 2, N)
Y = np.sin(np.arange(N) / 3) + 0.3 * RNG.standard_normal(N)
Y[20:24] = np.nan
SEEN, FILLED = WEIGHTS * ~np.isnan(Y), np.nan_to_num(Y)


def dense(lam):
    inverse = np.linalg.inv(np.diag(SEEN) + lam * P)
    return inverse * SEEN, inverse


def test_fits_paths_and_standard_errors():
    model, (A, inverse) = Banded(BANDS, WEIGHTS), dense(5.0)
    fit, residuals = model.fit(Y, 5.0), Y - A @ FILLED
    noise = np.nansum(SEEN * residuals**2) / (N - 4 - np.trace(A))
    assert_allclose(fit.fitted, A @ FILLED)
    assert_allclose(fit.stderr, np.sqrt(noise * inverse.diagonal()))
    assert_allclose(fit.loo_residuals, residuals / (1 - A.diagonal()))
    assert_allclose(model.path(Y, [50, 5]).fitted, [dense(50)[0] @ FILLED, fit.fitted])
    both = model.fit(np.column_stack([Y, Y[::-1]]), [5.0, 1.0])  # whose gaps differ
    assert_allclose(both.fitted[:, 0], fit.fitted)


@pytest.mark.parametrize("criterion", ["gcv", "reml", "loo"])
def test_the_search_finds_the_dense_minimum(criterion):
    def score(log_lam):
        A, inverse = dense(np.exp(log_lam))
        residuals = FILLED - A @ FILLED
        if criterion == "gcv":
            return SEEN @ residuals**2 / (N - 4 - np.trace(A)) ** 2
        if criterion == "loo":
            return SEEN @ (residuals / (1 - A.diagonal())) ** 2
        log_det = -np.linalg.slogdet(inverse)[1] - (N - 2) * log_lam
        return (N - 4 - 2) * np.log(SEEN @ (FILLED * residuals)) + log_det

    best = minimize_scalar(score, bounds=(-2, 10)).x
    lam = Banded(BANDS, WEIGHTS).fit(Y, criterion=criterion).lam
    assert lam == pytest.approx(np.exp(best), rel=0.01)


def test_traces_and_spectra():
    fit = Banded(BANDS, WEIGHTS).fit(Y, df=12)
    A, pmf = dense(fit.lam)[0], np.ones(1)
    traces = [each.value for each in mf.trace(fit.smoother, power=(1, 2))]
    assert_allclose(traces, [12, np.trace(A @ A)])
    assert_allclose(fit.smoother.T @ FILLED, A.T @ FILLED)
    for q in np.linalg.eigvals(A).real:
        pmf = np.convolve(pmf, [1 - q, q])
    assert_allclose(mf.spectrum(fit.smoother).pmf(np.arange(N + 1)), pmf, atol=1e-7)


def test_a_client_gives_the_same_results():
    distributed = pytest.importorskip("distributed")

    def results(client):
        fit = Banded(np.tile(BANDS[:, 5:6], 3000)).fit(np.cos(np.arange(3000)), 5.0, client=client)
        cube = mf.trace(fit.smoother, power=3, rng=0, client=client)
        assert cube.n_probes > 0
        return [*fit.fitted, cube.value]

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(processes=False, **options) as client:
        assert_allclose(results(client), results(None))
