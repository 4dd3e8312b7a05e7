import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def table():
    """Two curves, their interaction, a slope far from zero, and two crossed factors."""
    rng, n = np.random.default_rng(0), 240
    x, z, u = rng.random(n), rng.random(n), 1e3 + rng.normal(size=n)
    g, h = rng.integers(8, size=n), rng.integers(30, size=n)
    y = np.sin(6 * x) + 3 * x * z**2 + 0.5 * u + rng.normal(size=8)[g] + 0.3 * rng.normal(size=n)
    columns = {"x": x, "z": z, "u": u, "g": np.array(list("abcdefgh"))[g], "h": h}
    columns |= {"y": y + 0.4 * rng.normal(size=30)[h], "w": 0.5 + rng.random(n)}
    return pd.DataFrame(columns, index=np.arange(n) + 1000)
