"""A pickle opens only in the version that wrote it."""

import pickle

import numpy as np
import pytest

import mfshrink as mf
from mfshrink import _pickling
from mfshrink.estimators import RidgeRegressor

X, y = np.vander(np.linspace(0, 1, 12), 3), np.arange(12.0)
MAKERS = {
    "model": lambda: mf.Ridge(X),
    "fit": lambda: mf.Ridge(X).fit(y, 1),
    "path": lambda: mf.Ridge(X).path(y, [1, 2]),
    "estimator": lambda: RidgeRegressor().fit(X, y),
}


@pytest.mark.parametrize("name", MAKERS)
def test_another_version_is_named_and_refused(name, monkeypatch):
    stored = pickle.dumps(thing := MAKERS[name]())
    assert type(pickle.loads(stored)) is type(thing)
    monkeypatch.setattr(_pickling, "__version__", "9.0.0")
    with pytest.raises(pickle.UnpicklingError, match=f"from mfshrink {mf.__version__}"):
        pickle.loads(stored)


def test_a_fit_with_no_version_is_from_the_first_release():
    # Protocol 2: look up the class, and make a bare instance of it.
    with pytest.raises(pickle.UnpicklingError, match=r"0\.1\.0.*scripts/convert_pickle\.py"):
        pickle.loads(b"\x80\x02cmfshrink.models.fit\nFit\n)\x81.")
