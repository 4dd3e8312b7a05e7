"""Operators on a device give what NumPy's give, and their blocks stay there."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf
from mfshrink._devices.block import DeviceBlock, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._devices.sparse import DeviceSparse
from mfshrink.probing.probes import Probes

SIZE = 6000
LABELS = np.arange(SIZE) % 3


def blur(xp):
    """A periodic filter with eigenvalues from 0.1 to 0.9."""
    return lambda block: (
        0.5 * block + 0.2 * (xp.roll(block, 1, axis=0) + xp.roll(block, -1, axis=0))
    )


def blur_on(put, dtype=np.float64):
    like = put(np.zeros(1, dtype))
    return mf.operator(blur(Device(like).xp), SIZE, like)


def test_a_seed_gives_the_same_probes(put):
    device = Device(put(np.zeros(1)))
    for size in 1, 64, 1001:
        assert np.array_equal(
            to_host(Probes(3, 5, 7, device).signs(size)), Probes(3, 5, 7).signs(size)
        )


MEASURES = {
    "trace": lambda A: mf.trace(A, power=2, rtol=2e-3),
    "function": lambda A: mf.trace(A, function=np.sqrt),
    "logdet": lambda A: mf.logdet(A, rtol=5e-3),
    "preconditioned": lambda A: mf.logdet(A, preconditioner=(A, 0.0), atol=300),
    "groups": lambda A: mf.trace(A, groups=LABELS),
    "function by groups": lambda A: mf.trace(A, function=np.log, groups=LABELS, rtol=3e-2),
    "diagonal": lambda A: mf.diagonal(A, rtol=0.1),
    "leverage": lambda A: mf.leverage(A, atol=0.05),
}


@pytest.mark.parametrize("name", MEASURES)
def test_measures_agree_and_no_block_crosses(put, traffic, name):
    expected, found = (MEASURES[name](A) for A in (mf.operator(blur(np), SIZE), blur_on(put)))
    assert found.n_probes == expected.n_probes > 0
    value = put.read(found.value) if found.shape else found.value
    np.testing.assert_allclose(value, expected.value, rtol=1e-8)
    assert found.summary() == expected.summary()
    assert max(traffic["download"]) <= (2 * SIZE if name == "preconditioned" else SIZE)
    assert max(traffic["upload"]) <= 3 * SIZE  # the three vectors that test for symmetry


@pytest.mark.parametrize("method", ["auto", "lanczos"])
def test_spectrum(put, traffic, method):
    values = 1 / (1 + (np.arange(500) / 6) ** 3)[:, None]
    placed = put(values)
    found = mf.spectrum(mf.operator(lambda block: placed * block, 500, placed), method=method)
    truth = mf.Spectrum.from_eigenvalues(values[:, 0])
    assert np.abs(found.pmf(np.arange(30)) - truth.pmf(np.arange(30))).sum() < 0.1
    assert max(traffic["download"]) < 4 * 500


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_stored_matrices(put, form):
    rng = np.random.default_rng(0)
    factor = (
        rng.normal(size=(300, 400)) * (rng.random((300, 400)) < 0.03) * rng.uniform(1, 5, (300, 1))
    )
    matrix = factor @ factor.T + np.eye(300)
    A, values = put(form(matrix)), np.linalg.eigvalsh(matrix)
    assert mf.logdet(A).value == pytest.approx(np.log(values).sum())
    assert np.array_equal(put.read(mf.diagonal(A).value), matrix.diagonal())
    for options in {"function": np.log}, {"function": np.reciprocal}, {"function": np.sqrt}:
        expected = mf.trace(form(matrix), n_probes=8, **options).value
        assert mf.trace(A, n_probes=8, **options).value == pytest.approx(expected, rel=1e-6)
    parts = mf.trace(A, function=Device(A).xp.sqrt, groups=put(np.arange(300) // 100))
    assert put.read(parts.value).sum() == pytest.approx(np.sqrt(values).sum())
    matrix[7, 3] = np.nan
    with pytest.raises(ValueError, match=r"nan at index \(7, 3\)"):
        mf.trace(put(form(matrix)))


def test_deflation(put, traffic):
    factor = np.random.default_rng(0).normal(size=(SIZE, 3)) / 30
    placed = put(factor)
    A = mf.operator(lambda block: placed @ (placed.T @ block), SIZE, placed)
    values = np.linalg.eigvalsh(factor.T @ factor)
    for found, truth in (mf.trace(A), values), (mf.trace(A, function=np.expm1), np.expm1(values)):
        assert found.method == "deflated" and found.value == pytest.approx(truth.sum(), rel=1e-2)
    assert max(traffic["download"]) < SIZE


def test_single_precision(put):
    truth = np.log(0.5 + 0.4 * np.cos(2 * np.pi * np.arange(SIZE) / SIZE)).sum()
    found = mf.logdet(A := blur_on(put, np.float32))
    assert abs(found.value - truth) < 2 * found.half_width
    assert put.read(mf.diagonal(A, rtol=0.2).value).dtype == np.float32


def test_products_keep_their_kind_and_pickle(put):
    matrix = np.random.default_rng(0).normal(size=(4, 3))
    placed = put(matrix)
    A = mf.operator(placed.__matmul__, (4, 3), placed, rmatmat=placed.T.__matmul__)
    np.testing.assert_allclose(put.read(A @ put(np.ones(3))), matrix.sum(axis=1))
    np.testing.assert_allclose(put.read(A.T @ put(np.eye(4))), matrix.T)
    np.testing.assert_allclose(A @ np.eye(3), matrix)
    assert pickle.loads(pickle.dumps(A.device)) == A.device


def test_a_faulty_function_is_named(put):
    like = put(np.zeros(1))
    for function, message in (
        (lambda block: np.zeros(block.shape), "must return an array on"),
        (lambda block: block[:2, :], "returned shape"),
        (lambda block: block * float("nan"), "NaN"),
    ):
        for measure in mf.trace, mf.logdet, mf.diagonal:
            for size in 10, SIZE:
                with pytest.raises((TypeError, ValueError), match=message):
                    measure(mf.operator(function, size, like))


def test_a_block_refuses_to_be_converted(put):
    block = to_device(np.ones((3, 2)), Device(put(np.zeros(1))))
    for convert in np.asarray, np.ascontiguousarray, np.median, np.zeros((3, 2)).__iadd__:
        with pytest.raises(TypeError):
            convert(block)


def test_a_hessian_by_layer_in_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, weights = torch.randn(50, 6), torch.randn(28, requires_grad=True)

    def loss(weights):
        return (torch.tanh(x @ weights[:24].reshape(6, 4)) @ weights[24:]).square().mean()

    [gradient] = torch.autograd.grad(loss(weights), weights, create_graph=True)

    def times(block):
        options = {"is_grads_batched": True, "retain_graph": True}
        return torch.autograd.grad(gradient, weights, block.T, **options)[0].T

    found = mf.trace(mf.operator(times, 28, weights), groups=["first"] * 24 + ["second"] * 4)
    diagonal = torch.autograd.functional.hessian(loss, weights).diagonal().detach()
    assert torch.allclose(found.value, torch.stack([diagonal[:24].sum(), diagonal[24:].sum()]))


def test_every_sparse_layout_of_pytorch():
    torch = pytest.importorskip("torch")
    repeated = torch.sparse_coo_tensor(
        [[0, 0, 1, 1, 0], [0, 0, 1, 0, 1]], [1, 2, 4, 1, 1], check_invariants=True
    )
    assert mf.logdet(repeated).value == pytest.approx(np.log(11))
    assert mf.logdet(repeated.coalesce().to_sparse_csc()).value == pytest.approx(np.log(11))


def test_the_sparse_interface_of_cupy_on_scipys_matrices(monkeypatch):
    """CuPy copies SciPy's, so this much of its path runs without it."""
    monkeypatch.setattr("mfshrink._devices.sparse.import_module", lambda _: sp)
    matrix, device = sp.random_array((7, 5), density=0.5, rng=0, format="coo"), Device(np.zeros(1))
    A, dense = DeviceSparse._read(sp.coo_matrix(matrix), device), matrix.toarray()
    np.testing.assert_allclose(to_host(A.T @ DeviceBlock(np.eye(7), device)), dense.T)
    np.testing.assert_allclose((A.T @ (A + A)).downloaded().toarray(), 2 * dense.T @ dense)
    np.testing.assert_allclose(to_host(A.with_data(2 * A.data).diagonal()), 2 * dense.diagonal())


def test_no_array_library_is_imported_unless_it_is_passed():
    script = (
        "import sys, mfshrink as mf; mf.logdet([[2.0]]); mf.Ridge([[1.0], [2.0]]).fit([1, 2], 1);"
        "assert not {'torch', 'cupy', 'array_api_compat'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_entry_of_a_tensor_that_is_true_twice_is_one():
    torch = pytest.importorskip("torch")
    mask = torch.sparse_coo_tensor([[0, 0, 1]] * 2, [True] * 3, check_invariants=True)
    assert mf.trace(mask).value == pytest.approx(2)
