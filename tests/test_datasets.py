import numpy as np

from mfshrink import datasets


def test_flights_has_one_level_of_each_factor_in_a_row():
    X, y = datasets.flights(("origin", "origin+carrier"), n_rows=5000)
    assert X.shape[0] == len(y) == 5000 and np.isfinite(y).all()
    assert (X[:, :3].sum(axis=1) == 1).all() and (X[:, 3:].sum(axis=1) == 1).all()
    assert X.sum(axis=0).all()


def test_prostate_is_the_uncorrected_version():
    X, y = datasets.prostate()
    assert X.shape == (97, 8) and y.name == "lpsa"
    assert round(X["lweight"].iloc[31], 3) == 6.108
