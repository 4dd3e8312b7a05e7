"""Uses an installed mfshrink. The argument names a further check: read_only, cached or extras."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import sparse

import mfshrink as mf

PACKAGE = Path(mf.__file__).parent
COMMAND = Path(sys.executable).with_name("mfshrink")
rng = np.random.default_rng(0)


def small_ridge():
    X, y = rng.standard_normal((60, 5)), rng.standard_normal(60)
    fit = mf.Ridge(X, intercept=False).fit(y, 3.0)
    inverse = np.linalg.inv(X.T @ X + 3 * np.eye(5))
    assert np.allclose(fit.coef, inverse @ X.T @ y)
    assert np.isclose(mf.spectrum(fit.smoother).mean(), np.trace(inverse @ X.T @ X))
    assert "numba" not in sys.modules, "a small fit must not wait for the compiler"


def compiled_kernel():
    chances = rng.random(1_000_000)
    assert np.isclose(mf.Spectrum.from_eigenvalues(chances).moment(1), chances.sum())
    assert "numba" in sys.modules


def read_only():
    assert not os.access(PACKAGE, os.W_OK, effective_ids=True)
    compiled_kernel()


def cached():
    compiled_kernel()
    assert any(PACKAGE.rglob("*.nbi"))
    np.save("line.npy", [1.0, np.nan, 3.0, 4.0])
    subprocess.run([COMMAND, "smooth", "line.npy", "-o", "filled.npy"], check=True)
    assert np.allclose(np.load("filled.npy"), [1, 2, 3, 4])
    for module, extra in {"estimators": "sklearn", "plots": "plots", "cli.tables": "cli"}.items():
        try:
            importlib.import_module(f"mfshrink.{module}")
        except ModuleNotFoundError as error:
            assert f'pip install ".[{extra}]"' in str(error)
        else:
            raise AssertionError(f"{module} does not need its extra")


def extras():
    from mfshrink.estimators import RidgeRegressor

    X = sparse.random_array((8000, 6000), density=1e-3, format="csr", rng=rng)
    y = rng.standard_normal(8000)
    ridge = RidgeRegressor(2.0).fit(X, y)
    assert np.allclose(X.T @ (y - ridge.predict(X)), 2 * ridge.coef_, atol=1e-4)

    Path("in.csv").write_text("Title\n\nday;y\n13.01.2024;1,5\n14.01.2024;\n17.01.2024;5,5\n")
    line = "smooth in.csv --column y --x day --lam 1 -o out.csv --plot out.png"
    subprocess.run([COMMAND, *line.split()], check=True)
    filled = Path("out.csv").read_text().splitlines()[2].split(";")[-1]
    assert np.isclose(float(filled.replace(",", ".")), 2.5)


assert "site-packages" in PACKAGE.parts
assert (PACKAGE / "py.typed").exists()
small_ridge()
{check.__name__: check for check in (read_only, cached, extras)}[sys.argv[1]]()
