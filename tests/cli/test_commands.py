import bz2
import csv
import gzip
import inspect
import io
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import dask
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from numpy.testing import assert_allclose
from pyarrow import parquet
from scipy import sparse
from scipy.interpolate import make_smoothing_spline
from scipy.io import mmwrite
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import Ridge

import mfshrink as mf
from mfshrink._kernels import blocks, jit
from mfshrink.cli import precompile
from mfshrink.cli.main import main
from mfshrink.models.base import Model
from mfshrink.parallel.threads import thread_count

rng = np.random.default_rng(0)
X = rng.standard_normal((30, 3)).round(4)
Y = (X @ [1, -2, 0.5] + rng.standard_normal(30)).round(4)
TABLE = pd.DataFrame(X, columns=list("abc")).assign(y=Y)
CLUSTER = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
CLUSTER |= {"n_workers": 1, "threads_per_worker": 1, "processes": False}


@pytest.fixture
def run(command):
    TABLE.to_csv("table.csv", index=False)
    return command


def whittaker(y, lam):
    differences = np.diff(np.eye(len(y)), 2, axis=0)
    system = np.diag(1.0 * np.isfinite(y)) + lam * differences.T @ differences
    return np.linalg.solve(system, np.nan_to_num(y))


def test_smooth_fills_gaps_and_keeps_the_files_conventions(run):
    y = np.where(np.arange(30) == 7, np.nan, Y)
    pd.DataFrame({"id": "007", "y": y}).to_csv("in.csv", sep=";", decimal=",", index=False)
    run("smooth in.csv --column Y --lam 5 --band -o out.csv")
    out = pd.read_csv("out.csv", sep=";", decimal=",", dtype={"id": str})
    assert list(out) == ["id", "y", "y_smooth", "y_lower", "y_upper"]
    assert set(out["id"]) == {"007"}
    assert_allclose(out["y_smooth"], whittaker(y, 5))
    assert (out["y_lower"] < out["y_smooth"]).all() and (out["y_smooth"] < out["y_upper"]).all()


def test_smooth_against_positions_is_a_spline(run):
    TABLE.assign(w=np.arange(1, 31)).to_parquet("in.parquet")
    run("smooth in.parquet --column y --x a --weights w --lam 2 -o out.parquet")
    out = pd.read_parquet("out.parquet").sort_values("a")
    assert_allclose(out["y_smooth"], make_smoothing_spline(out.a, out.y, out.w, 2)(out.a), 1e-6)


def test_other_columns_are_copied_in_order(run):
    size = 1000
    table = pd.DataFrame({"y": np.random.default_rng(0).random(size), "id": range(size)})
    table["day"] = pd.Timestamp("2024-01-31 12:30")
    table["note"] = np.resize(['a "b", c', "two\nlines", "plain"], size)
    table[:6].to_parquet("in.parquet")
    table[["y", "id"]].to_csv("in.csv", index=False)
    for source, expected in {"in.parquet": table[:6], "in.csv": table[["y", "id"]]}.items():
        run(f"smooth {source} --column y --lam 1 -o out.csv")
        out = pd.read_csv("out.csv").drop(columns="y_smooth")
        dated = out.assign(day=pd.to_datetime(out["day"])) if "day" in out else out
        pd.testing.assert_frame_equal(dated, expected, check_dtype=False, rtol=1e-12)


def test_smooth_an_array(run):
    np.save("in.npy", X)
    assert "--axis" in run("smooth in.npy", 2)
    run("smooth in.npy --axis 0 --lam 5 -o out.npy")
    assert_allclose(np.load("out.npy")[:, 1], whittaker(X[:, 1], 5))


def test_max_gap_leaves_long_gaps_missing(run):
    y = Y.copy()
    y[[3, 10, 11, 12, 29]] = np.nan
    days = pd.date_range("2024-01-01", periods=30)
    pd.DataFrame({"day": days, "full": Y, "y": y, "w": 1 + 0 * y}).to_csv("in.csv", index=False)
    line = "smooth in.csv --column y --weights w --lam 5 --band"
    assert "3 missing points left" in run(f"{line} --max-gap 2 -o out.csv")
    assert Path("out.csv").read_text().splitlines()[11] == f"2024-01-11,{Y[10]},,,,,"
    expected = whittaker(y, 5)
    expected[10:13] = np.nan
    assert_allclose(pd.read_csv("out.csv")["y_smooth"], expected)
    facts = json.loads(run(f"{line} --x day --max-gap 48h --json -o out.parquet"))
    assert facts["unfilled"] == 3
    assert parquet.read_table("out.parquet")["y_smooth"].null_count == 3
    assert "only if x holds dates" in run(f"{line} --max-gap 2d", 2)
    assert "row 4, column 'w'" in run("smooth in.csv --column full --weights w", 2)


def test_absurd_fills_are_left_out_unless_asked_for(run):
    wave = np.sin(np.arange(60) / 3) + 0.2 * np.random.default_rng(0).standard_normal(60)
    pd.DataFrame({"y": np.append(wave, np.full(100, np.nan))}).to_csv("in.csv", index=False)
    summary = run("smooth in.csv -o out.csv --plot out.png")
    filled = pd.read_csv("out.csv")["y_smooth"]
    assert filled.isna().sum() > 90 and filled.abs().max() < 4
    assert f"{filled.isna().sum()} missing points left as NaN; --max-gap inf" in summary
    facts = json.loads(run("smooth in.csv --max-gap inf --json -o out.csv"))
    assert facts["unfilled"] == 0
    y = np.append(wave, np.full(100, np.nan))
    assert_allclose(pd.read_csv("out.csv")["y_smooth"], whittaker(y, facts["lam"]), atol=1e-5)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_an_empty_series_does_not_stop_a_batch(run, on_cluster):
    waves = np.sin(np.arange(30) / 3) + X.T / 10
    batch = np.array([waves[0], np.full(30, np.nan), waves[1], np.where(np.arange(30), np.nan, 1)])
    np.save("in.npy", batch)
    with LocalCluster(**CLUSTER) if on_cluster else nullcontext() as cluster:
        line = "smooth in.npy --axis 1" + (
            f" --scheduler {cluster.scheduler_address}" if cluster else ""
        )
        assert "2 with too few observations" in run(f"{line} --plot out.png")
        facts = json.loads(run(f"{line} --json -o out.npy"))
    assert facts["empty"] == 2
    assert np.isnan(np.load("out.npy")[1::2]).all()
    assert_allclose(
        np.load("out.npy")[::2], [whittaker(y, facts["lam"]) for y in batch[::2]], atol=1e-6
    )
    np.save("in.npy", batch[1])
    assert "no observed values" in run("smooth in.npy -o lone.npy", 2)


@pytest.mark.parametrize(
    "source",
    [
        "table.csv --target y",
        "dense.npz",
        "sparse.npz --y y.npy",
        "X.mtx --y table.csv --target y",
        "X.npy --y y.npy",
        "from0.svm",
        "from1.svm",
        "table.csv.gz --target y",
        "X.mtx.gz --y y.npy.gz",
        "from1.svm.bz2",
        "- --target y",
        "X.npy --y - --target y",
        "spaces.txt --target y",
    ],
)
def test_ridge_reads_every_format(run, monkeypatch, source):
    np.savez("dense.npz", X=X, y=Y)
    sparse.save_npz("sparse.npz", sparse.csc_array(X))
    mmwrite("X.mtx", sparse.coo_array(X))
    np.save("X.npy", X)
    np.save("y.npy", Y)
    dump_svmlight_file(X, Y, "from0.svm")
    dump_svmlight_file(X, Y, "from1.svm", zero_based=False)
    np.savetxt("spaces.txt", TABLE, "%9.4f", header="a b c y")
    for name in ("table.csv", "X.mtx", "y.npy"):
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    Path("from1.svm.bz2").write_bytes(bz2.compress(Path("from1.svm").read_bytes()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("table.csv").read_bytes())))
    facts = json.loads(run(f"ridge {source} --lam 3 --json -o coef.csv"))
    reference = Ridge(3).fit(X, Y)
    assert_allclose(pd.read_csv("coef.csv")["coef"], [reference.intercept_, *reference.coef_])
    squares = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
    assert facts["df"] == pytest.approx(1 + np.sum(squares / (squares + 3)))


def test_ridge_codes_categories(run):
    table = TABLE.assign(site=list("pqr") * 10)
    table.to_csv("in.csv", index=False)
    assert "--categorical" in run("ridge in.csv --target y", 2)
    run("ridge in.csv --target y --categorical site --lam 3 -o coef.tsv")
    coded = pd.get_dummies(table.drop(columns="y"), prefix_sep="=")
    coef = pd.read_csv("coef.tsv", sep="\t", index_col=0)["coef"]
    assert_allclose(coef[coded.columns], Ridge(3).fit(coded, Y).coef_)


def test_spectrum_of_each_kind(run):
    design = np.array([[1.0, 0, 1], [0, 1, 1]])
    np.save("design.npy", design)
    np.save("smoother.npy", design @ np.linalg.solve(design.T @ design + np.eye(3), design.T))
    np.save("eigenvalues.npy", [0.75, 0.5])
    for source in (
        "design.npy --lam 1 --no-intercept",
        "smoother.npy --kind smoother",
        "eigenvalues.npy --kind eigenvalues",
    ):
        facts = json.loads(run(f"spectrum {source} --json -o pmf.csv"))
        assert facts["mean"] == pytest.approx(1.25)
        assert_allclose(pd.read_csv("pmf.csv")["probability"][:3], [1 / 8, 4 / 8, 3 / 8])


def test_json_is_strict_at_an_infinite_lam(run):
    facts = json.loads(run("ridge table.csv --target y --lam inf --json"), parse_constant=int)
    assert facts["lam"] == "inf"


@pytest.mark.parametrize(
    "line", ["smooth in.csv --column $y^$", "ridge in.csv --target c", "spectrum in.csv --df 2"]
)
def test_pictures_take_any_column_name(run, line):
    TABLE.rename(columns={"y": "$y^$"}).to_csv("in.csv", index=False)
    run(f"{line} --plot out.png")
    assert matplotlib.image.imread("out.png").std() > 0.02


def test_copied_text_cannot_become_a_formula(run):
    texts = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "\uff1d1", "-1.5", "plain"]
    pd.DataFrame({"=head": texts, "y": Y[:8]}).to_csv("in.csv", index=False)
    run("smooth in.csv --column y --lam 1 -o out.csv")
    with open("out.csv", encoding="utf-8") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == ["'=head", *(f"'{text}" for text in texts[:6]), "-1.5", "plain"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("smooth table.csv --column y -o ./table.csv", "it is an input"),
        ("smooth table.csv --column y -o link.csv", "it is an input"),
        ("smooth table.csv --column y -o out.xlsx", "must end in .csv"),
        ("smooth table.csv --column y -o no/out.csv", "no folder"),
        ("smooth table.csv --column y --lam -1 -o old.csv", "lam must be"),
        ("smooth table.csv --column y --x a --order 3", "--order does not apply"),
        ("smooth table.csv", "choose one with --column"),
        ("smooth absent.csv", "absent.csv"),
        ("smooth objects.npy", "allow_pickle"),
        ("ridge objects.npz", "allow_pickle"),
        ("ridge text.npz", "not a readable .npz"),
        ("ridge text.mtx", "not a readable Matrix Market"),
        ("ridge text.csv.gz", "not a readable text file: Not a gzipped file"),
        ("smooth cut.csv.gz", "ended before"),
        ("ridge - --y -", "only once"),
        ("smooth . -o out.parquet", "its folder is an input"),
        ("ridge text.svm", "not a readable svmlight"),
        ("ridge outside.npz", "not a readable .npz"),
        ("ridge table.csv", "no response"),
        ("ridge table.csv --target y --predictors a y", "more than one role"),
        ("ridge indexed.csv --target y", "column with no name"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, tmp_path, line, cause):
    (tmp_path / "link.csv").symlink_to("table.csv")
    for name in ("old.csv", "text.npz", "text.mtx", "text.svm", "text.csv.gz"):
        (tmp_path / name).write_text("some words\n")
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(b"y\n1\n2\n3\n")[:-9])
    np.save("objects.npy", np.array([{}, {}]))
    np.savez("objects.npz", X=np.array([{}, {}]))
    np.savez("outside.npz", format="csr", shape=(1, 2), data=[1.0], indices=[9], indptr=[0, 1])
    TABLE.to_csv("indexed.csv")
    assert cause in run(line, 2)


@pytest.mark.parametrize(
    ("error", "code"),
    [(mf.ConvergenceError("x"), 3), (OSError("full"), 1), (KeyboardInterrupt, 130)],
)
def test_a_late_failure_leaves_no_output(run, monkeypatch, error, code):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    assert run("ridge table.csv --target y -o coef.csv --plot out.png", code)


@pytest.mark.skipif(os.name != "posix", reason="needs modes, links and named pipes")
def test_a_replaced_output_keeps_its_permissions_and_links(run, capsys):
    Path("private.txt").touch(0o600)
    Path("link.csv").symlink_to("private.txt")
    run("ridge table.csv --target y -o link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("private.txt").read_text().startswith("predictor,coef\n")
    assert Path("private.txt").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe.csv")
    assert main(["ridge", "table.csv", "--target", "y", "-o", "pipe.csv"]) == 2
    assert "not an ordinary file" in capsys.readouterr().err


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert '".[cluster]"' in run("ridge table.csv --target y --scheduler unused", 1)


def test_seed_scheduler_and_progress(run, capsys):
    diagonal = np.random.default_rng(0).uniform(0.3, 0.7, 20_000)
    off = np.full(diagonal.size - 1, 0.1)
    sparse.save_npz("A.npz", sparse.diags_array([off, diagonal, off], offsets=[-1, 0, 1]))
    line = "spectrum A.npz --kind smoother --tol 0.2 --json"
    first, second = (json.loads(run(f"{line} --seed {seed}")) for seed in (1, 2))
    assert first["mean"] != second["mean"]
    with LocalCluster(**CLUSTER) as cluster:
        assert (
            main(f"{line} --seed 1 --progress --scheduler {cluster.scheduler_address}".split()) == 0
        )
        assert cluster.scheduler.n_tasks
    out, err = capsys.readouterr()
    assert json.loads(out)["mean"] == pytest.approx(first["mean"])
    assert "probe" in err


def test_a_scheduler_that_is_down(run):
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert address in run(f"ridge table.csv --target y --scheduler {address}", 1)


def test_compile_runs_each_family_and_needs_a_cache(command, monkeypatch):
    ran = []

    def job():
        ran.append(thread_count())
        blocks.column_dots(np.ones((3, 1)), np.ones((3, 1)))

    monkeypatch.setattr(precompile, "_JOBS", {"one": job, "other": job})
    assert re.fullmatch(r"one: .* s\nother: .* s\nThe kernels are cached.\n", command("compile"))
    assert ran == [16, 16] and jit.is_cached(blocks._dots)
    monkeypatch.setattr(precompile, "_JOBS", {})
    monkeypatch.setattr(jit, "is_cached", lambda _: False)
    assert "NUMBA_CACHE_DIR" in command("compile", 1)


@pytest.mark.parametrize("family", precompile._JOBS)
def test_the_jobs_of_compile_are_valid(family, monkeypatch):
    """Each builds its models and calls their `fit`. Running them would compile for a minute."""
    calls = []

    def checked(model, y, *lam, **options):
        inspect.signature(Model.fit).bind(model, y, *lam, **options)
        calls.append(model._read(y))
        return mock.MagicMock()

    for model in mf.Ridge, mf.Whittaker, mf.Spline, mf.PSpline, mf.Circulant, mf.Seasonal, mf.Graph:
        monkeypatch.setattr(model, "fit", checked)
    for name in "leverage", "logdet", "trace", "spectrum", "Spectrum":
        monkeypatch.setattr(mf, name, mock.create_autospec(getattr(mf, name)))
    precompile._JOBS[family]()
    assert len(calls) >= 3


def test_the_process_exits_with_the_code():
    done = subprocess.run([sys.executable, "-m", "mfshrink", "smooth", "absent.npy"], check=False)
    assert done.returncode == 2
