"""Files that release 0.2.0 wrote, which every later version must read. Never write them again.

`format1/answers.json` has what their fits gave then.
"""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf

FOLDER = Path(__file__).with_name("format1")
DAYS = np.array(["2024-03-02", "2024-03-19T12", "2024-06-01"], "M8[h]")
TABLE = {
    "day": DAYS,
    "dose": [-1, 0.4, 7.5],
    "site": ["Süd", None, "new"],
    "lot": [1, 2, 1],
    "wet": [True, False, True],
    "size": [pd.Interval(0, 2), pd.Interval(2, 9), pd.Interval(0, 2)],
    "genes": np.eye(3)[:, :2],
}
NEW = {
    "linear": pd.DataFrame(np.eye(3), columns=["c", "a", "b"]),
    "terms": TABLE,
    "spline": DAYS,
    "pieces": [-3, 0.4, 30],
    "values": [-3, 0.4, 30],
    "seasonal": DAYS,
}


def test_there_is_a_file_of_each_kind():
    from mfshrink.saved.rules import _KINDS

    assert {path.stem for path in FOLDER.glob("*.mfs")} == {*_KINDS, "none"} >= set(NEW)


@pytest.mark.parametrize("kind", NEW)
def test_it_predicts_as_it_did(kind):
    model, right = (
        mf.load(FOLDER / f"{kind}.mfs"),
        json.loads((FOLDER / "answers.json").read_text()),
    )
    assert_allclose(model.predict(NEW[kind]), np.array(right[kind]["predicted"], float), 1e-9)
    assert_allclose(model.df.value, np.array(right[kind]["df"], float))
    assert_allclose(model.noise_var, np.array(right[kind]["noise_var"], float))
    assert str(model.family) == right[kind]["family"] and model.summary()


def test_names_and_lams_are_kept():
    linear, terms, values, seasonal, grid = (
        mf.load(FOLDER / f"{kind}.mfs")
        for kind in ("linear", "terms", "values", "seasonal", "none")
    )
    assert [list(labels) for labels in linear.coef.axes] == [["a", "b", "c"], ["u", "v"]]
    assert list(linear.lam) == [2, np.inf]
    assert terms.lam["dose:day"] == (3, 3) and ("site:lot", ("Süd", 1)) in list(terms.coef.index)
    assert values.predict([1]).dims == ("site", "t")
    assert datetime.timedelta(4) in seasonal.lam
    assert grid.lam == (1, 2)
