import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mfshrink as mf
from mfshrink.analysis.vif import VarianceInflation


def design(n, p):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((n, p)) + rng.standard_normal((n, 1))) * rng.uniform(1, 9, p) + 5


def test_full_rank_gives_the_classical_factor():
    X, w = design(30, 4), np.linspace(0, 7, 30)
    pair = mf.vif(pd.DataFrame(X, columns=list("abcd")), weights=w)
    for j, name in enumerate("abcd"):
        others = np.column_stack([np.ones(30), np.delete(X, j, 1)]) * np.sqrt(w)[:, None]
        left = np.linalg.lstsq(others, X[:, j] * np.sqrt(w))[1][0]
        assert_allclose(pair.variance[name], w @ (X[:, j] - w @ X[:, j] / w.sum()) ** 2 / left)
    assert_allclose(pair.loe, 1)
    assert pair.summary().splitlines()[2].split()[0] == pair.variance.idxmax()
    assert np.isnan(pair.reference_correlation)
    with pytest.raises(ValueError, match="rank"):
        pair.thresholds()


def test_wide():
    X = design(8, 20)
    pair, G = mf.vif(np.column_stack([X, np.ones(8)])), np.corrcoef(X.T)
    inverse = np.linalg.pinv(G, 1e-10)
    assert_allclose(pair.loe, np.append((inverse @ G).diagonal(), 0), atol=1e-12)
    assert_allclose(pair.variance, np.append(inverse.diagonal(), 0), atol=1e-12)
    assert (pair.rank, pair.n_predictors) == (7, 20)
    floor = 1 / np.linalg.eigvalsh(G)[-1]
    law = stats.beta(3, 6.5, floor, 1 - floor)
    assert_allclose(pair.thresholds(tail=0.1), law.ppf([0.1, 0.9]))


def test_normal_thresholds_of_the_worked_example():
    pair = VarianceInflation(None, None, np.linspace(13.259586, 1, 49), 100, True)
    assert_allclose(pair.thresholds("normal"), [0.326363, 0.721037], atol=1e-6)


def test_reference_correlation_holds_for_random_loadings():
    pair = mf.vif(design(8, 20))
    rows = np.random.default_rng(0).standard_normal((100_000, 20)) ** 2
    rows = (rows / rows.sum(axis=1, keepdims=True))[:, :7]
    simulated = np.corrcoef(rows.sum(axis=1), rows @ (1 / pair.eigenvalues))[0, 1]
    assert_allclose(pair.reference_correlation, simulated, atol=0.005)


def test_bad_input():
    with pytest.raises(ValueError, match="standardize"):
        mf.vif(design(4, 9), standardize=False).thresholds()
    with pytest.raises(ValueError, match="finite"):
        mf.vif([[1, np.nan], [0, 1]])
    with pytest.raises(TypeError, match="design"):
        mf.vif(mf.Ridge(np.eye(3)))
