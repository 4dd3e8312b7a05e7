"""Traces of functions, log determinants, partial traces and diagonals, against known spectra."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.fft import dct, idct
from scipy.sparse.linalg import LinearOperator, splu

import mfshrink as mf


class Rotated:
    """A chosen spectrum, with cosines as eigenvectors. It counts its products."""

    def __init__(self, values):
        self.values, self.products = np.asarray(values, float), 0
        self.operator = mf.operator(self.times, len(values))

    def times(self, block):
        self.products += block.shape[1]
        return idct(self.values[:, None] * dct(block, axis=0, norm="ortho"), axis=0, norm="ortho")

    def dense(self, function=lambda x: x):
        return Rotated(function(self.values)).times(np.eye(len(self.values)))


def grid_precision(side, shift):
    """A grid's Laplacian plus a shift, and its eigenvalues."""
    steps = sp.diags_array([1.0, -1.0], offsets=[0, 1], shape=(side - 1, side))
    line = 2 - 2 * np.cos(np.pi * np.arange(side) / side)
    matrix = sp.kronsum(steps.T @ steps, steps.T @ steps) + shift * sp.eye_array(side**2)
    return sp.csr_array(matrix), np.add.outer(line, line).ravel() + shift


def covers(estimate, truth):
    return np.all((estimate.interval[0] <= truth) & (truth <= estimate.interval[1]))


def is_near(estimate, truth, rtol):
    """Within the tolerance by its own account, and by twice that in truth."""
    reach = np.asarray(estimate.half_width)
    is_right = np.abs(estimate.value - truth) <= 2 * reach + 1e-12 * np.abs(truth)
    return np.all(is_right & (reach <= 1.01 * rtol * np.abs(estimate.value)))


@pytest.mark.parametrize(
    ("function", "low"),
    [
        (np.log, 1e-2),
        (np.sqrt, 0),
        (np.reciprocal, 1e-1),
        (np.exp, -3),
        (np.abs, -3),
        (lambda x: x > -2.5, -3),
        (lambda x: -x * np.log(x), 0),
    ],
)
def test_a_function_of_an_operator(function, low):
    A = Rotated(np.linspace(low, 6, 6000))
    found = mf.trace(A.operator, function=function)
    assert found.n_probes and is_near(
        found, function(np.maximum(A.values, low or 1e-99)).sum(), 1e-2
    )


@pytest.mark.parametrize(
    "form", [np.asarray, sp.csc_array, lambda a: mf.operator(a.__matmul__, 300)]
)
def test_a_small_matrix_is_exact_however_badly_conditioned(form):
    A = Rotated(np.geomspace(1e-8, 1, 300))
    found = mf.logdet(form(A.dense()), rtol=1e-6)
    assert found.method == "exact" and covers(found, np.log(A.values).sum())
    assert found.half_width < 1e-6 * abs(found.value)
    assert covers(mf.trace(form(A.dense()), function=np.reciprocal), np.sum(1 / A.values))


SPECTRA = {
    "a spread tail": np.r_[np.geomspace(1e-8, 1, 24), np.linspace(0.5, 1, 576)],
    "a far cluster": np.r_[np.linspace(1e-8, 2e-8, 30), np.linspace(0.1, 1, 570)],
}


@pytest.mark.parametrize("name", SPECTRA)
def test_intervals_cover_at_a_condition_number_of_1e8(name):
    A = Rotated(SPECTRA[name])
    runs = [mf.logdet(A.operator, rtol=0.2, method="hutchinson", rng=seed) for seed in range(6)]
    assert sum(covers(run, np.log(A.values).sum()) for run in runs) >= 5


def test_the_interval_covers_truncation_alone():
    """Signs measure a diagonal matrix without noise, so only quadrature is left to be wrong."""
    values = np.geomspace(1e-6, 1, 700)
    A = mf.operator(lambda block: values[:, None] * block, 700)
    for function in np.log, np.sqrt:
        found = mf.trace(A, function=function, n_probes=8, rtol=1e-3)
        assert found.stderr < 1e-3 * found.half_width and is_near(
            found, function(values).sum(), 1e-3
        )
        assert covers(found, function(values).sum())


def test_one_tiny_eigenvalue_is_not_missed_by_the_reciprocal():
    A = Rotated(np.r_[1e-7, np.linspace(0.05, 1, 5999)])
    found = mf.trace(A.operator, function=np.reciprocal)
    assert found.method == "deflated" and is_near(found, np.sum(1 / A.values), 1e-2)


def test_a_stored_matrix_is_scaled_and_has_a_control_variate():
    matrix, values = grid_precision(80, 0.05)
    scale = sp.diags_array(np.exp(np.random.default_rng(0).normal(1, 3, 6400)))
    found = mf.logdet(scale @ matrix @ scale, rtol=1e-3)
    assert is_near(found, np.log(values).sum() + 2 * np.log(scale.diagonal()).sum(), 1e-3)
    plain = mf.logdet(matrix, n_probes=32, method="hutchinson")
    assert mf.logdet(matrix, n_probes=32).stderr < plain.stderr / 2.5


def test_a_kernel_matrix_is_preconditioned_by_its_own_rows():
    points = np.random.default_rng(0).random(1500)
    matrix = np.exp(-np.abs(points[:, None] - points)) + 0.1 * np.eye(1500)
    values = np.linalg.eigvalsh(matrix)
    found = mf.logdet(matrix, n_probes=8, rtol=1e-3)
    assert is_near(found, np.log(values).sum(), 1e-2)
    assert found.stderr < mf.logdet(matrix, n_probes=8, method="hutchinson").stderr / 1.5
    assert is_near(mf.trace(matrix, function=np.reciprocal, n_probes=8), np.sum(1 / values), 2e-2)


def test_a_few_long_probes_give_an_honest_interval():
    matrix, values = grid_precision(364, 0.02)
    runs = [mf.logdet(matrix, rtol=3e-3, rng=seed) for seed in range(4)]
    assert all(run.n_probes < 8 and is_near(run, np.log(values).sum(), 3e-3) for run in runs)
    found = mf.trace(matrix, function=np.reciprocal, rtol=3e-2)
    assert found.n_probes < 8 and is_near(found, np.sum(1 / values), 3e-2)


def test_a_dense_matrix_that_is_nearly_singular_is_decomposed():
    points = np.repeat(np.random.default_rng(0).random(1300), 2)[:, None]
    matrix = np.exp(-50 * np.abs(points - points.T)) + 1e-10 * np.eye(2600)
    found = mf.logdet(matrix)
    assert found.method == "exact" and covers(found, np.linalg.slogdet(matrix)[1])


@pytest.mark.parametrize("groups", [None, np.arange(200) % 2])
def test_the_reciprocal_of_a_badly_scaled_matrix(groups):
    A, scale = Rotated(np.linspace(1, 9, 200)), np.geomspace(1e-9, 1e9, 200)
    diagonal = A.dense(np.reciprocal).diagonal() / scale**2
    truth = diagonal.sum() if groups is None else np.bincount(groups, diagonal)
    for options in {}, {"n_probes": 16}:
        matrix = scale[:, None] * A.dense() * scale
        found = mf.trace(matrix, function=np.reciprocal, groups=groups, **options)
        assert is_near(found, truth, 0.5 if options else 1e-9)


@pytest.mark.parametrize("lam", [1, 1e-6])
def test_the_longest_rows_of_a_gram_matrix_are_eliminated(lam):
    """Each factor's columns have the same sum, so lam alone holds two directions."""
    codes = np.random.default_rng(0).integers([4, 12, 500], size=(6000, 3)) + np.array([0, 4, 16])
    X = sp.csr_array((np.ones(codes.size), codes.ravel(), np.arange(0, codes.size + 1, 3)))
    matrix, labels = X.T @ X + lam * sp.eye_array(516), np.arange(516) < 16
    diagonal = np.linalg.inv(matrix.toarray()).diagonal()
    found = mf.trace(matrix, function=np.reciprocal, max_probes=500)
    assert found.n_probes and is_near(found, diagonal.sum(), 1e-2)
    found = mf.trace(matrix, function=np.reciprocal, groups=labels, n_probes=32)
    assert is_near(found, np.bincount(labels, diagonal), 1)
    assert is_near(mf.logdet(matrix, max_probes=500), np.linalg.slogdet(matrix.toarray())[1], 1e-2)
    with pytest.raises(ValueError, match="eigenvalue of 0"):
        mf.logdet(X.T @ X, n_probes=1, rtol=0.5)


def test_the_compiled_pass_over_a_sparse_matrix():
    matrix, values = grid_precision(450, 0.5)  # just over a million entries
    truth, scale = np.log(values).sum(), np.exp(np.random.default_rng(0).normal(0, 3, 450**2))
    halves = np.repeat(matrix.data / 2, 2), np.repeat(matrix.indices, 2), 2 * matrix.indptr
    for form in matrix.tocsc(), sp.csr_array(halves):
        found = mf.logdet(form, rtol=1e-3)
        assert found.n_probes == 1 and is_near(found, truth, 1e-3)
    scaled = sp.diags_array(scale) @ matrix @ sp.diags_array(scale)
    assert is_near(mf.logdet(scaled, rtol=1e-3), truth + 2 * np.log(scale).sum(), 1e-3)
    # Its rows and columns have the same sums, and its largest block is symmetric.
    cycle = 3 * sp.eye_array(9000) + sp.eye_array(9000, k=1) + sp.eye_array(9000, k=-8999)
    with pytest.raises(ValueError, match="must be symmetric"):
        mf.logdet(sp.block_diag([1e12 * matrix, cycle], "csr"))


@pytest.mark.parametrize(
    ("function", "count"), [(lambda x: abs(x - 3.1) < 0.15, 183), (lambda x: x < 0, 2)]
)
def test_eigenvalues_between_the_nodes_and_beyond_them_are_counted(function, count):
    A = Rotated(np.r_[-0.03, -0.02, np.linspace(0.01, 9, 5500)])
    assert function(A.values).sum() == count
    found = mf.trace(A.operator, function=function, n_probes=8, rtol=1)
    assert found.value > 0 and covers(found, count)


def test_an_eigenvalue_of_the_reciprocal_is_found_at_any_condition_number():
    A = Rotated(np.r_[1, 1e-12, np.linspace(1, 9, 5998)])
    assert mf.trace(A.operator, function=np.reciprocal, n_probes=8, rtol=0.5).value > 1e11


@pytest.mark.parametrize("function", [np.log, np.reciprocal])
@pytest.mark.parametrize("size", [1, 2, 7])
def test_tiny_matrices_may_be_probed(function, size):
    A = Rotated(np.linspace(2, 9, size))
    found = mf.trace(A.dense(), function=function, rtol=0.1, max_probes=900)
    assert is_near(found, function(A.values).sum(), 0.1)


def test_slight_asymmetry_widens_the_interval():
    matrix = 1e3 + np.eye(50) + 1e-3 * np.triu(np.ones((50, 50)))
    assert covers(mf.logdet(matrix), np.linalg.slogdet(matrix)[1])


@pytest.mark.parametrize("function", [np.log, np.reciprocal])
@pytest.mark.parametrize("fault", [0, -1])
def test_a_preconditioner_must_be_positive_definite(function, fault):
    A = Rotated(np.linspace(1, 9, 600))
    M = Rotated(np.where(np.arange(600) % 7 == 1, fault, 1) / A.values)
    with pytest.raises(ValueError, match="preconditioner must be positive definite"):
        mf.trace(A.operator, function=function, preconditioner=M.operator)


def test_a_diagonal_preconditioner_in_any_form():
    A, scale = Rotated(np.linspace(1, 9, 6000)), np.geomspace(1, 1e5, 6000)
    scaled = mf.operator(lambda block: scale[:, None] * A.times(scale[:, None] * block), 6000)
    forms = (
        scale**-2,
        sp.diags_array(scale**-2),
        LinearOperator((6000,) * 2, lambda v: v / scale**2),
    )
    for form in forms:
        A.products = 0
        found = mf.logdet(scaled, preconditioner=form, rtol=1e-3)
        assert is_near(found, np.log(A.values * scale**2).sum(), 1e-3) and A.products < 200


@pytest.mark.parametrize("is_known", [True, False])
def test_any_preconditioner_saves_products(is_known):
    A = Rotated(np.geomspace(1e-4, 1, 6000))
    M = Rotated(np.random.default_rng(0).uniform(3, 6, 6000) / A.values)
    mf.logdet(A.operator)
    plain, A.products = A.products, 0
    given = (M.operator, np.log(M.values).sum()) if is_known else M.operator
    found = mf.logdet(A.operator, preconditioner=given)
    assert is_near(found, np.log(A.values).sum(), 1e-2) and A.products < plain / 5


def test_a_preconditioner_for_the_reciprocal():
    (matrix, values), near = grid_precision(72, 1e-2), grid_precision(72, 2e-2)[0]
    M = mf.operator(splu(near.tocsc()).solve, 72**2)
    found = mf.trace(matrix, function=lambda x: 1 / x, preconditioner=M, rtol=3e-2)
    assert is_near(found, np.sum(1 / values), 3e-2)
    with pytest.raises(ValueError, match="only the reciprocal"):
        mf.trace(matrix, function=np.sqrt, preconditioner=M)


@pytest.mark.parametrize("options", [{}, {"n_probes": 64}])
@pytest.mark.parametrize("what", [{}, {"power": 2}, {"function": np.sqrt}, {"function": np.log}])
def test_partial_traces(what, options):
    A = Rotated(np.linspace(2, 9, 500))
    labels = np.random.default_rng(0).choice(["b", "c", "a"], 500, p=[0.6, 0.3, 0.1])
    diagonal = A.dense(what.get("function", lambda x: x ** what.get("power", 1))).diagonal()
    found = mf.trace(A.operator, groups=labels, **what, **options)
    assert found.labels == ("a", "b", "c") and found.shape == (3,)
    for label, part in found.items():
        assert part.value == found[label].value
        assert is_near(part, diagonal[labels == label].sum(), 0.1 if options else 1e-2)
    if options:  # from the same probes as the whole
        whole = mf.trace(A.operator, **what, **options)
        assert found.value.sum() == pytest.approx(
            whole.value, rel=4e-3 if "function" in what else 1e-12
        )


def test_partial_traces_of_low_rank_of_a_stored_matrix_and_of_a_smoother():
    rng = np.random.default_rng(0)
    factor, labels = rng.normal(size=(3000, 5)), pd.Series(np.arange(3000) % 3 * 10)
    truth = pd.Series((factor**2).sum(axis=1)).groupby(labels).sum()
    found = mf.trace(mf.operator(lambda v: factor @ (factor.T @ v), 3000), groups=labels)
    assert found.method == "deflated" and np.allclose(found.value, truth)
    assert list(found.value.index) == [0, 10, 20] and found[20].value == pytest.approx(truth[20])
    assert mf.trace(np.diag([1.0, 2, 3]), groups=[1, 0, 1]).value.tolist() == [2, 4]
    smoother = mf.Whittaker(3000).smoother(100)
    assert np.sum(mf.trace(smoother, groups=labels).value) == pytest.approx(
        mf.trace(smoother).value
    )


def test_a_group_whose_trace_is_zero_does_not_hold_up_the_rest():
    diagonal = np.r_[np.zeros(100), np.full(29_900, 4.0)]
    A = mf.operator(lambda v: diagonal[:, None] * v + np.roll(v, 1, 0), 30_000)
    found = mf.trace(A, groups=diagonal > 0)
    assert found.n_probes <= 16 and abs(found[False].value) < 2 * found[False].half_width


def test_functions_of_our_smoothers():
    weights = np.random.default_rng(0).uniform(0.5, 2, 60)
    for model in mf.Circulant(60), mf.Whittaker(60, weights=weights), mf.Ridge(np.eye(60)[:, :9]):
        A = model.smoother(2.0)
        values = np.linalg.eigvals(A @ np.eye(60)).real
        assert mf.trace(A, function=np.cos).value == pytest.approx(np.cos(values).sum())


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_the_diagonal_has_a_relative_tolerance(scale):
    entries = scale * np.linspace(1, 5, 3000)
    A = mf.operator(lambda v: entries[:, None] * v + scale * np.roll(v, 1, 0), 3000)
    found = mf.diagonal(A, rtol=5e-2)
    assert 8 < found.n_probes < 200
    assert np.linalg.norm(found.value - entries) < 5e-2 * np.linalg.norm(entries)


@pytest.mark.parametrize("size", [1, 5, 6000])
def test_a_multiple_of_the_identity(size):
    found = mf.logdet(mf.operator(lambda v: 3e-120 * v, size))
    assert found.value == pytest.approx(size * np.log(3e-120), rel=1e-12)
    assert mf.trace(mf.operator(lambda v: 0 * v, size), function=np.exp).value == pytest.approx(
        size
    )


def test_single_precision_gets_a_tolerance_that_it_can_meet():
    A = Rotated(np.linspace(2, 9, 200))
    single = mf.operator(A.dense().astype("f4").__matmul__, 200, np.empty(0, "f4"))
    for found, truth in (
        (mf.logdet(single, rtol=1e-12), np.log(A.values).sum()),
        (mf.trace(single, rtol=1e-12), A.values.sum()),
    ):
        assert covers(found, truth) and found.half_width < 1e-4 * truth


@pytest.mark.parametrize("size", [50, 6000])
def test_bad_operators_are_named(size):
    with pytest.raises(ValueError, match="negative eigenvalue"):
        mf.logdet(Rotated(np.linspace(-1, 9, size)).operator)
    with pytest.raises(ValueError, match="eigenvalue of 0"):
        mf.logdet(Rotated(np.arange(size) % 2).operator)
    laplacian = grid_precision(int(size**0.5), 0)[0]
    for form in laplacian, mf.operator(laplacian.dot, laplacian.shape):
        with pytest.raises(ValueError, match="rows sum to 0"):
            mf.logdet(form)
    with pytest.raises(ValueError, match="must be symmetric"):
        mf.logdet(mf.operator(lambda v: 3 * v + np.roll(v, 1, 0), size))
    with pytest.raises(ValueError, match="finite over the range"):
        mf.trace(Rotated(np.linspace(-1, 9, size)).operator, function=np.sqrt)
    with pytest.raises(ValueError, match="too small to square"):
        mf.logdet(Rotated(1e-170 * np.linspace(1, 9, size)).operator, n_probes=8)
    with pytest.raises(ValueError, match="diagonal entry 0"):
        mf.logdet(-sp.eye_array(size))


def test_too_few_probes_carry_the_estimate():
    A = Rotated(np.geomspace(0.1, 20, 400))
    with pytest.raises(mf.ConvergenceError, match="raise max_probes") as caught:
        mf.logdet(A.operator, rtol=1e-4, max_probes=16)
    assert is_near(caught.value.result, np.log(A.values).sum(), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": np.log, "power": 2}, "not both"),
        ({"function": "log"}, "callable"),
        ({"function": np.sum}, "each eigenvalue"),
        ({"groups": [0, 1]}, "each of 3 rows"),
        ({"groups": [0, np.nan, 1]}, "missing"),
        ({"preconditioner": np.ones(3)}, "function of A"),
        ({"function": np.log, "preconditioner": np.ones(2)}, "shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.trace(np.eye(3), **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_probes_whose_squares_are_out_of_range_are_refused(scale):
    A = sp.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(600, 600))
    with pytest.raises(ValueError, match="to square"):
        mf.trace(A, function=lambda x: scale * np.exp(-x), method="hutchinson")
    with pytest.raises(ValueError, match="to square"):
        mf.trace(scale * A, n_probes=8)
    with pytest.raises(ValueError, match=r"to square|infinity"):
        mf.diagonal(mf.operator((scale * A).dot, 600))


@pytest.mark.parametrize("groups", [["a", np.nan, "b"], [1, "1", 2]])
def test_labels_in_a_list_are_not_turned_into_text(groups):
    with pytest.raises(TypeError, match="one type"):
        mf.trace(np.eye(3), groups=groups)
