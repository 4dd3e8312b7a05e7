"""Traces of users' operators, whose eigenvalues the tests choose."""

import numpy as np
import pytest
import scipy.fft
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf


def with_eigenvalues(values):
    def product(block):
        return scipy.fft.idct(values[:, None] * scipy.fft.dct(block, axis=0), axis=0)

    shape = (len(values),) * 2
    return LinearOperator(shape, lambda v: product(v.reshape(-1, 1)), matmat=product, dtype=float)


FLAT = np.random.default_rng(0).random(3000)


def test_intervals_cover_and_meet_the_tolerance():
    A, covered = with_eigenvalues(FLAT), []
    for seed in range(60):
        for power, estimate in zip((1, 2), mf.trace(A, power=(1, 2), rng=seed), strict=True):
            assert estimate.half_width <= 1e-2 * estimate.value
            covered.append(abs(estimate.value - (FLAT**power).sum()) <= estimate.half_width)
    assert np.mean(covered) >= 0.9


def _hidden_pair(v):
    image = np.convolve(v, [0.25, 0.5, 0.25], "same")
    image[:2] += 60 * v[1::-1]
    return image


@pytest.mark.parametrize(
    ("product", "truth", "most"),
    [
        (lambda v: np.convolve(v, [0.5, 0.5, 0], "same"), 10_000, 16),
        (lambda v: np.convolve(v, [0.25, 0.5, 0.25], "same") + 50 * v.mean(), 10_050, 60),
        (_hidden_pair, 10_000, 60),
    ],
)
def test_few_products_give_honest_intervals(product, truth, most):
    A = LinearOperator((20_000,) * 2, product, dtype=float)
    runs = [mf.trace(A, rng=seed) for seed in range(150)]
    assert np.mean([abs(run.value - truth) <= run.half_width for run in runs]) >= 0.92
    assert np.median([run.n_probes for run in runs]) <= most


def test_a_small_trace_is_deflated():
    values = 0.7 ** np.arange(3000.0)
    estimate = mf.trace(with_eigenvalues(values), rtol=1e-3)
    assert estimate.method == "deflated"
    assert estimate.n_probes < 500  # plain signs need a million
    assert estimate.value == pytest.approx(values.sum(), rel=1e-3)


def test_plain_probes_have_the_variance_of_random_signs():
    A = np.random.default_rng(0).standard_normal((50, 50))
    A += A.T
    estimate = mf.trace(A, method="hutchinson", n_probes=4000)
    deviation = np.sqrt(2 * ((A**2).sum() - (np.diag(A) ** 2).sum()) / 4000)
    assert estimate.stderr == pytest.approx(deviation, rel=0.1)
    assert estimate.value == pytest.approx(np.trace(A), abs=4 * deviation)


def test_the_second_power_of_an_asymmetric_operator():
    A = np.triu(np.random.default_rng(0).random((30, 30)))
    assert mf.trace(A, power=2).value == pytest.approx(np.trace(A @ A))


@pytest.mark.parametrize("dtype", [None, np.int8, float])
def test_a_matvec_that_would_broadcast(dtype):
    A = LinearOperator((3000, 3000), matvec=lambda v: FLAT * v, dtype=dtype)
    assert mf.trace(A).value == pytest.approx(FLAT.sum())
    assert mf.trace(2 * A + A).value == pytest.approx(3 * FLAT.sum())


@pytest.mark.parametrize(
    ("values", "expected"),
    [(np.ones(500), 500), (np.zeros(500), 0), (np.eye(500)[3], 1), (np.full(1, 0.25), 0.25)],
)
def test_degenerate_operators(values, expected):
    assert mf.trace(with_eigenvalues(values)).value == pytest.approx(expected, abs=1e-9)


def test_one_nan_is_an_error():
    calls = iter(range(10**6))
    A = LinearOperator((99, 99), lambda v: v * (np.nan if next(calls) == 5 else 1), dtype=float)
    with pytest.raises(ValueError, match="NaN"):
        mf.trace(A)


def test_reruns_agree_and_leave_the_global_state_alone():
    A, before = with_eigenvalues(FLAT), np.random.get_state()[1].copy()  # noqa: NPY002
    assert mf.trace(A).value == mf.trace(A).value != mf.trace(A, rng=1).value
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


def test_too_few_probes_raise_with_the_estimate():
    with pytest.raises(mf.ConvergenceError, match="max_probes") as caught:
        mf.trace(with_eigenvalues(FLAT), rtol=1e-4, max_probes=16)
    assert caught.value.result.value == pytest.approx(FLAT.sum(), rel=0.03)


def test_progress_goes_to_stderr(capsys):
    mf.trace(with_eigenvalues(FLAT), progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "probing" in printed.err) == ("", True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"A": np.ones((2, 3))}, ValueError, "square"),
        ({"A": mf.Ridge(np.eye(2))}, TypeError, "smoother"),
        ({"power": 0}, ValueError, "power"),
        ({"rtol": 0}, ValueError, "rtol"),
        ({"method": "fast"}, ValueError, "method"),
        ({"rng": "seed"}, TypeError, "rng"),
        ({"client": "localhost"}, TypeError, "client"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        mf.trace(**{"A": np.eye(2), **options})


HESSIAN = np.r_[np.linspace(5, 100, 20), -np.linspace(5, 60, 40)]


@pytest.mark.parametrize("values", [HESSIAN, np.r_[3000, -3100, HESSIAN], 1e-5 * np.abs(HESSIAN)])
def test_low_rank_is_deflated_whatever_its_signs_and_scale(values):
    A, products = with_eigenvalues(np.r_[values, np.zeros(4000)]), []

    def counted(block):
        products.append(block.shape[1])
        return A @ block

    estimate = mf.trace(LinearOperator(A.shape, A.matvec, matmat=counted, dtype=float))
    assert estimate.value == pytest.approx(values.sum(), rel=1e-2)
    assert sum(products) <= 200
