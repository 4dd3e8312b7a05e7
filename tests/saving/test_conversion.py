"""What was stored under release 0.1.0 opens here, after `scripts/convert_pickle.py`."""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mfshrink as mf

RELEASE = "43e6646"
ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "convert_pickle.py"


def opened(path):
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, release = tmp_path_factory.mktemp("pickles"), tmp_path_factory.mktemp("release")
    source = subprocess.run(["git", "archive", RELEASE, "mfshrink"], cwd=ROOT, capture_output=True)
    if source.returncode:
        missing = f"this clone lacks commit {RELEASE}: git fetch --unshallow"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    subprocess.run(["tar", "x"], input=source.stdout, cwd=release, check=True)
    command = [sys.executable, Path(__file__).with_name("old_pickles.py"), SCRIPT]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
    return folder


@pytest.mark.parametrize("name", ["ridge", "sparse", "spline", "boosted", "series", "grid"])
def test_a_fit_keeps_its_results(folder, name):
    old, predictor = opened(folder / "answers")[name], mf.load(folder / f"{name}.mfs")
    beside = np.load(folder / f"{name}.values.npz", allow_pickle=False)
    for key in "lam", "df", "noise_var":
        assert_array_equal(np.asarray(getattr(predictor, key)), old[key])
        assert_array_equal(beside[key], old[key])
    assert_array_equal(beside["fitted"], old["fitted"])
    if old["new"] is not None:
        predicted = predictor.predict(old["new"])
        assert type(predicted) is type(old["predicted"])
        assert_allclose(predicted, old["predicted"], atol=1e-9)


def test_the_data_is_kept_beside(folder):
    old, beside = opened(folder / "answers"), np.load(folder / "ridge.values.npz")
    assert_allclose(beside["X"], old["X"], 1e-15)
    assert_array_equal(beside["y"], old["Y"])
    assert_array_equal(beside["weights"], old["x"])
    assert [list(beside[key]) for key in ("labels_0", "labels_1", "columns")] == [
        *map(list, (*old["Y"].axes, old["X"].columns))
    ]
    beside = np.load(folder / "sparse.values.npz")
    X = sparse.csr_array(tuple(beside[f"X_{part}"] for part in ("data", "indices", "indptr")))
    assert_allclose(X.toarray(), old["X"], 1e-15)


@pytest.mark.parametrize(
    ("name", "model", "arguments"),
    [
        ("factors", mf.Ridge, ["X", "weights", "penalty"]),
        ("general", mf.Ridge, ["X", "penalty"]),
        ("chunks", mf.Ridge, ["X"]),
        ("steps", partial(mf.Whittaker, 20), ["penalty"]),
        ("intervals", mf.Spline, ["x", "penalty"]),
        ("matrix", lambda penalty: mf.Penalized(penalty), ["penalty"]),
        ("started", mf.GradientFlow, ["X", "start"]),
    ],
)
def test_what_is_kept_gives_the_same_fit_again(folder, name, model, arguments):
    kept, lazy = dict(np.load(folder / f"{name}.values.npz")), folder / f"{name}.lazy.pkl"
    assert lazy.exists() == (name in ("general", "chunks"))
    kept |= opened(lazy) if lazy.exists() else {}
    fit = model(**{key: kept[key] for key in arguments}).fit(kept["y"], float(kept["lam"]))
    assert_allclose(fit.fitted, opened(folder / "answers")[name]["fitted"], atol=1e-5)


def test_a_series_now_predicts_and_a_grid_does_not(folder):
    Y, points = opened(folder / "answers")["Y"], [-2, 3.5, 24]
    predicted = mf.load(folder / "series.mfs").predict(points)
    assert list(predicted.site) == ["p", "q"]
    assert_allclose(predicted.T, mf.smooth(Y, 3.0, axis=0).predict(points))
    with pytest.raises(TypeError, match="no values at new points"):
        mf.load(folder / "grid.mfs").predict(points)


@pytest.mark.parametrize("name", ["ridge_cv", "curve", "pipeline"])
def test_an_estimator_opens_whole(folder, name):
    old, new = opened(folder / "answers"), opened(folder / f"{name}.new.pkl")
    for estimator in new, pickle.loads(pickle.dumps(new)):
        assert_allclose(estimator.predict(old["X"]), old[name]["predicted"], atol=1e-9)
    if name == "ridge_cv":
        predicted = mf.load(folder / "ridge_cv.mfs").predict(old["X"].iloc[:, ::-1])
        assert_allclose(predicted, old[name]["predicted"], atol=1e-9)
        assert new.alpha_ == new.lam_ == 10 and new.best_score_ < 0 < new.df_.value
    assert_allclose(new.fit(old["X"], old["y"]).predict(old["X"]), old[name]["predicted"], 1e-6)


def test_every_fit_in_a_container_is_found(folder):
    old, new = opened(folder / "answers"), opened(folder / "many.new.pkl")
    assert new["fits"][1].lam == mf.load(folder / "many-2.mfs").lam == (1.0, 2.0)
    assert_array_equal(new["path"]["coef"], old["path"])
    assert_array_equal(new["model"]["X"] @ np.eye(210), old["wide"].toarray())


@pytest.mark.parametrize("name", ["ridge", "spline", "grid", "ridge_cv", "curve", "many"])
def test_an_old_pickle_is_pointed_to_the_script(folder, name):
    with pytest.raises(pickle.UnpicklingError, match=str(SCRIPT.relative_to(ROOT))):
        opened(folder / f"{name}.pkl")
