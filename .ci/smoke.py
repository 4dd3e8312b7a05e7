"""Uses an installed mfshrink. Arguments name further checks: read-only, cached, extras."""

import sys
from pathlib import Path

import numpy as np

import mfshrink as mf

package = Path(mf.__file__).parent
assert "site-packages" in package.parts
assert (package / "py.typed").exists()

rng = np.random.default_rng(0)
X, y = rng.standard_normal((60, 5)), rng.standard_normal(60)
fit = mf.Ridge(X, intercept=False).fit(y, 3.0)
inverse = np.linalg.inv(X.T @ X + 3 * np.eye(5))
assert np.allclose(fit.coef, inverse @ X.T @ y)
assert np.isclose(mf.spectrum(fit.smoother).mean(), np.trace(inverse @ X.T @ X))
assert "numba" not in sys.modules, "a small fit must not wait for the compiler"
