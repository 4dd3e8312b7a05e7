"""Predicting one row from a saved model, the size of a pickle, and groups on the command line."""

import io
import pickle
import time
import timeit
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler

import mfshrink as mf
from mfshrink import estimators
from mfshrink.cli.main import main
from scaling.harness import Timing, report, run

rng = np.random.default_rng(0)


def per_call(call, number=200):
    """In processor time, the best of 5."""
    first = timeit.timeit(call, number=1, timer=time.process_time)
    best = min(timeit.repeat(call, number=number, repeat=5, timer=time.process_time))
    return Timing(best / number, first, None)


def reloaded(fit):
    fit.save(file := io.BytesIO())
    return mf.load(io.BytesIO(file.getvalue()))


def one_row():
    dense, y = rng.standard_normal((500, 100)), rng.standard_normal(500)
    designs = {
        "an array of 100 columns": dense,
        "a frame of 100 columns": pd.DataFrame(dense).add_prefix("x"),
        "a sparse array of 30,000 columns": sp.random_array((500, 30_000), density=1e-3).tocsr(),
    }
    for name, X in designs.items():
        row, theirs = X[:1], linear_model.Ridge().fit(X, y)
        peer = per_call(lambda: theirs.predict(row))  # noqa: B023
        ours = estimators.RidgeRegressor(1.0).fit(X, y)
        for kind, model in {"`Predictor`": reloaded(ours), "`RidgeRegressor`": ours}.items():
            timing = per_call(lambda: model.predict(row))  # noqa: B023
            report(f"{kind}, one row of {name}", timing, "scikit-learn's `Ridge`", peer, target=1)


def one_row_of_a_table():
    table = pd.DataFrame(rng.random((2000, 3)), columns=list("abc"))
    table["g"], table["h"] = (rng.integers(0, size, 2000).astype(str) for size in (10, 300))
    y, row = rng.standard_normal(2000), table[:1]
    columns = make_column_transformer(
        (SplineTransformer(20), list("abc")), (OneHotEncoder(handle_unknown="ignore"), list("gh"))
    )
    theirs = make_pipeline(columns, linear_model.Ridge()).fit(table, y)
    ours = reloaded(mf.Additive(table).fit(y, 1.0))
    timings = [per_call(lambda: model.predict(row), 20) for model in (ours, theirs)]  # noqa: B023
    job = "`Predictor`, one row of 3 curves and 2 factors"
    report(job, timings[0], "a scikit-learn pipeline", timings[1], target=1)

    x = table[["a"]].to_numpy()
    theirs = make_pipeline(SplineTransformer(20), linear_model.Ridge()).fit(x, y)
    ours, peer = reloaded(mf.Spline(x[:, 0]).fit(y, 1.0)), per_call(lambda: theirs.predict(x[:1]))
    timing = per_call(lambda: ours.predict(x[0]))
    report("`Predictor`, one point of a spline", timing, "a scikit-learn pipeline", peer, target=1)


def pickles():
    X, y = rng.standard_normal((20_000, 280)), rng.standard_normal(20_000)
    fitted = [
        make_pipeline(StandardScaler(), kind([0.1, 1, 10])).fit(X, y)
        for kind in (estimators.RidgeCV, linear_model.RidgeCV)
    ]
    ours, theirs = (len(pickle.dumps(pipeline)) / 1000 for pipeline in fitted)
    timing = per_call(lambda: pickle.dumps(fitted[0]), 5)
    notes = f"{ours:.1f} kB; scikit-learn's is {theirs:.1f} kB, and X is {X.nbytes / 1e6:.0f} MB"
    report("Pickling a `RidgeCV` pipeline, 20,000 x 280", timing, notes=notes)


def groups():
    sizes = rng.integers(30, 71, 10_000)
    table = pd.DataFrame({"id": np.repeat(np.arange(len(sizes)), sizes)})
    table["day"] = table.groupby("id").cumcount() + rng.integers(0, 50, len(sizes))[table.id]
    table["time"] = table.day + rng.random(len(table))
    table["y"] = np.sin(table.time / 8 + table.id) + 0.3 * rng.standard_normal(len(table))
    some = [rows for _, rows in table[table.id < 100].groupby("id")]
    kinds = {"even steps": None, "shared days": "day", "times that all differ": "time"}
    with TemporaryDirectory() as folder:
        table.to_parquet(source := Path(folder, "in.parquet"))
        for name, x in kinds.items():
            line = ["smooth", str(source), "--column", "y", "--by", "id", *["--x", x] * bool(x)]
            line += ["-o", str(Path(folder, "out.parquet"))]
            start = time.process_time()
            with redirect_stdout(io.StringIO()):
                assert main(line) == 0
            ours = Timing(time.process_time() - start, 0, None)
            start = time.process_time()
            for rows in some:
                mf.smooth(rows.y.to_numpy(), x=x and rows[x].to_numpy())
            loop = (time.process_time() - start) * 100
            job = f"`smooth --by`, 10,000 groups of 50 rows, {name}"
            report(job, ours, "a loop of `mf.smooth`", loop, notes="the loop: 100 times 100 groups")


if __name__ == "__main__":
    run(one_row, one_row_of_a_table, pickles, groups)
