import numpy as np
import pytest

from mfshrink.errors import ConvergenceError
from mfshrink.linalg.lanczos import Lanczos, quadrature

SIZE = 2000
SPECTRA = {
    "flat": np.linspace(0.5, 1.5, SIZE),
    "wide": np.geomspace(1e-3, 1e3, SIZE),
    "singular": np.append(np.zeros(SIZE // 2), np.linspace(1, 300, SIZE // 2)),
    "hidden": np.append(np.full(20, 1e-4), np.linspace(1e3, 1e4, SIZE - 20)),
}


def diagonal(values):
    return lambda block: values[:, None] * block


def signs(size, columns):
    return np.random.default_rng(0).choice([-1.0, 1.0], (size, columns))


def filters(values):
    return np.array([values / (values + 1), -np.expm1(-values)])


@pytest.mark.parametrize("name", SPECTRA)
def test_reported_error_covers_the_truncation_error(name):
    values = SPECTRA[name]
    result = quadrature(diagonal(values), signs(SIZE, 3), filters, rtol=1e-4, lower=0.0)
    truth = filters(values).sum(axis=1, keepdims=True)
    assert np.all(np.abs(result.values - truth) <= result.errors + 1e-9)
    assert np.all(result.errors <= 1.01e-4 * truth)


def test_degree_follows_the_difficulty():
    easy, hard = (
        quadrature(diagonal(SPECTRA[name]), signs(SIZE, 1), filters, rtol=1e-4, lower=0.0).degree
        for name in ("flat", "wide")
    )
    assert easy <= 5
    assert hard >= 50


def test_one_function_without_bounds():
    values = np.linspace(-2, 2, SIZE)
    result = quadrature(diagonal(values), signs(SIZE, 2), np.exp, rtol=1e-10)
    np.testing.assert_allclose(result.values, np.exp(values).sum(), rtol=1e-10)


@pytest.mark.parametrize("values", [[1.0] * 9, [0.0] * 9, [3.0] + [0.0] * 8, [0.25]])
def test_breakdown_is_success(values):
    values = np.array(values)
    block = signs(values.size, 3) * [1, 0, 2]
    result = quadrature(diagonal(values), block, np.exp, lower=0.0)
    np.testing.assert_allclose(result.values, np.exp(values).sum() * np.array([1, 0, 4]))
    assert result.degree <= 2
    assert not result.errors.any()


@pytest.mark.parametrize("scale", [1.0, 1e-170, 1e170])
def test_basis_gives_a_function_of_the_operator(scale):
    values, start = SPECTRA["flat"], scale * signs(SIZE, 2)
    run = Lanczos(diagonal(values), start)
    basis = np.array([run.step() for _ in range(15)])
    nodes, vectors = run.ritz(1)
    answer = run.norms[1] * (vectors @ (np.exp(nodes) * vectors[0])) @ basis[:, :, 1]
    np.testing.assert_allclose(answer, np.exp(values) * start[:, 1], rtol=1e-10)


def test_a_missed_tolerance_raises_with_the_best_result():
    with pytest.raises(ConvergenceError, match="degree 5") as caught:
        quadrature(diagonal(SPECTRA["wide"]), signs(SIZE, 1), filters, rtol=1e-6, max_degree=5)
    assert caught.value.result.degree == 5


def test_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        quadrature(lambda block: block * np.nan, signs(5, 1), np.exp)
