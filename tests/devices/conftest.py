"""The kinds of array that the tests run on.

Without a GPU those are PyTorch's CPU tensors, and array-api-strict's arrays on a device that NumPy
cannot read. Where PyTorch or CuPy finds a GPU, the same tests run there too.
"""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp

from mfshrink._devices.device import Device


class Strict:
    """It has no sparse matrices."""

    def __init__(self):
        self.xp = pytest.importorskip("array_api_strict")
        self.place = self.xp.Device("device1")

    def __call__(self, array):
        if sp.issparse(array):
            pytest.skip("no sparse matrices")
        return self.xp.asarray(array, device=self.place, copy=True)

    def read(self, array):
        assert array.device == self.place
        return np.from_dlpack(array, device="cpu")


class Torch:
    def __init__(self, place):
        self.xp, self.place = pytest.importorskip("torch"), place
        if place == "cuda" and not self.xp.cuda.is_available():
            pytest.skip("no GPU")

    def __call__(self, array):
        if not sp.issparse(array):
            return self.xp.tensor(array, device=self.place)
        rows = sp.csr_array(array).sorted_indices()
        with warnings.catch_warnings(action="ignore"):
            parts = map(self, (rows.indptr, rows.indices, rows.data))
            return self.xp.sparse_csr_tensor(*parts, size=rows.shape)

    def read(self, array):
        assert array.device.type == self.place
        return array.cpu().numpy()


class CuPy:
    def __init__(self):
        self.xp = pytest.importorskip("cupy")

    def __call__(self, array):
        import cupyx.scipy.sparse

        return (cupyx.scipy.sparse.csr_matrix if sp.issparse(array) else self.xp.array)(array)

    def read(self, array):
        return array.get()


KINDS = {
    "strict": Strict,
    "torch": lambda: Torch("cpu"),
    "cuda": lambda: Torch("cuda"),
    "cupy": CuPy,
}


@pytest.fixture(params=KINDS)
def put(request):
    """Copies an array to the device. Its `read` brings back a result, which must be there."""
    return KINDS[request.param]()


@pytest.fixture
def traffic(monkeypatch):
    """The size of each array that crosses from now on, by direction."""
    sizes = {"upload": [], "download": []}

    def counted(name, move):
        def moved(device, array):
            sizes[name].append(int(np.prod(array.shape)))
            return move(device, array)

        return moved

    for name in sizes:
        monkeypatch.setattr(Device, name, counted(name, getattr(Device, name)))
    return sizes
