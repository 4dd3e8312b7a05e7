"""Every limit in docs/limits.md is refused before much memory is taken."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf

SIZE = 12_000  # a square array of this side takes over 1 GB
rng = np.random.default_rng(0)
X = sp.random_array((SIZE, SIZE), density=3e-4, format="csr", rng=rng)
y, thin = rng.standard_normal(SIZE), rng.standard_normal((SIZE, 30))
pairs = sp.kron(sp.eye_array(SIZE // 2), np.ones((2, 1)), "csr")
pairing = sp.csr_array(2 * sp.eye_array(SIZE) - pairs @ pairs.T)


def ridge(design=X, **options):
    return mf.Ridge(design, **options).smoother(1.0)


def many_free_waves():
    stencil = np.concatenate([np.ones(SIZE // 4), [0.0]])
    return mf.Circulant(SIZE, stencil=stencil, weights=1 + y**2).fit(y, 1.0)


PAST_A_LIMIT = {
    "vif": (lambda: mf.vif(X), "5,000"),
    "submodels": (lambda: mf.submodels(ridge()), "5,000"),
    "exact loe": (lambda: mf.loe(ridge(), method="exact"), "5,000"),
    "loe of a filter": (lambda: mf.loe(mf.GradientFlow(X).smoother(1.0)), "5,000"),
    "general penalty": (
        lambda: mf.loe(ridge(thin.T, penalty=pairing + sp.eye_array(SIZE)), method="exact"),
        "3,000",
    ),
    "loe of a subset": (lambda: mf.loe(ridge(), np.arange(6000)), "5,000"),
    "inclusion": (lambda: mf.submodels(ridge(thin)).inclusion(np.arange(6000)), "5,000"),
    "all subsets": (lambda: mf.submodels(ridge(thin)).all_subsets(), "too many"),
    "elemental fits": (lambda: mf.submodels(ridge(thin)).elemental(), "too many"),
    "exact spectrum": (lambda: mf.spectrum(aslinearoperator(X @ X.T), method="exact"), "10000"),
    "components": (lambda: mf.PCR(X).fit(y, n_components=1001), "at most 1000"),
    "components above lam": (lambda: mf.PCR(X).fit(y, 0.1), "at most 1000"),
    "large members": (lambda: mf.RandomSubsets(X, 5001, 1), "5,000"),
    "many members": (lambda: mf.RandomSubsets(X, 2000, 100), "the limit"),
    "free directions": (lambda: mf.Ridge(X, penalty=pairing).fit(y, 1.0), "2000"),
    "a given null space": (lambda: mf.Penalized(pairing, null_space=pairs), "2000"),
    "free waves": (many_free_waves, "waves free"),
    "column norms": (lambda: mf.Ridge(aslinearoperator(X), standardize=True), "column_norms"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_refused_in_little_memory(name):
    call, message = PAST_A_LIMIT[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale", [1e-200, 1e-160, 1e150])
def test_a_design_whose_squares_are_out_of_range_is_refused(scale):
    with pytest.raises(ValueError, match="rescale"):
        mf.Ridge(scale * thin[:50, :3])


def test_one_faint_column_matters_only_if_it_is_standardised():
    design = thin[:50, :3] * [1, 1, 1e-200]
    expected = mf.Ridge(design[:, :2]).fit(y[:50], 1.0).fitted
    np.testing.assert_allclose(mf.Ridge(design).fit(y[:50], 1.0).fitted, expected)
    with pytest.raises(ValueError, match="too small"):
        mf.Ridge(design, standardize=True)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_response_whose_squares_are_out_of_range_has_a_fit_but_no_variance(scale):
    fit = mf.smooth(scale * y[:50], 10.0)
    np.testing.assert_allclose(fit.fitted / scale, mf.smooth(y[:50], 10.0).fitted)
    with pytest.raises(ValueError, match="rescale y"):
        fit.band()
    with pytest.raises(ValueError, match="rescale y"):
        _ = fit.model.path(scale * y[:50], [10.0]).score


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_such_a_response_has_residuals_left_out_and_a_lam_for_a_given_df(scale):
    design, response = thin[:50, :3], y[:50]
    model = mf.Ridge(design, penalty=np.eye(3) + 0.5)
    for options in {"lam": 1.0}, {"df": 3, "method": "iterative"}:
        found, expected = (model.fit(own * response, **options) for own in (scale, 1))
        np.testing.assert_allclose(found.loo_residuals / scale, expected.loo_residuals, 1e-3)


def test_an_undetermined_cell_of_a_small_grid_is_named_by_its_axes():
    image = np.full((5, 6), np.nan)
    image[0] = 1
    with pytest.raises(ValueError, match=r"index \([1-4], [0-5]\)"):
        mf.smooth(image, 1.0, axis=(0, 1))
