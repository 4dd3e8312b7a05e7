import numpy as np
import pytest

from mfshrink._kernels import blocks


@pytest.fixture(scope="session", autouse=True)
def compiled():
    """With this kernel in the cache, no process of the suite starts on the portable formulas."""
    blocks.column_dots(np.ones((2, 1)), np.ones((2, 1)))
