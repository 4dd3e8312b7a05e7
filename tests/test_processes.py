"""What only a process of its own shows: forks, CPU quotas and numba's settings and cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import mfshrink


def run(script, *, cwd=None, **variables):
    """The words that a script prints, with these environment variables."""
    command = [sys.executable, "-c", dedent(script)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_works_after_its_parent_has_used_threads():
    script = """
        import multiprocessing, threading
        import dask.array as da, numpy as np
        import mfshrink as mf
        from mfshrink.parallel.threads import map_ranges

        rng = np.random.default_rng(0)
        A, X, y = rng.random((600, 600)), rng.random((200, 5)), rng.random(200)

        def work():
            return [
                mf.trace(A, n_probes=128, method="hutchinson").value,
                mf.Ridge(da.from_array(X, (50, 5))).fit(da.from_array(y, 50), 1.0).coef[0],
                len(set(map_ranges(lambda *_: threading.get_ident(), 2, 1e9))),
            ]

        right = work()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(right[-1], pool.apply_async(work).get(120) == right)
    """
    assert run(script, MFSHRINK_THREADS="2") == ["2", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups")
def test_thread_count_honours_a_cpu_quota():
    script = """
        import builtins, io
        from mfshrink.parallel.threads import thread_count

        def in_container(path, *args, real=open, **options):
            if str(path) == "/proc/self/cgroup":
                return io.StringIO("0::/")
            if str(path) == "/sys/fs/cgroup/cpu.max":
                return io.StringIO("50000 100000")
            if str(path).startswith("/sys/fs/cgroup"):
                raise FileNotFoundError(path)
            return real(path, *args, **options)

        builtins.open = in_container
        print(thread_count())
    """
    assert run(script, MFSHRINK_THREADS="") == ["1"]


def test_without_jit_a_kernel_says_why_it_cannot_run():
    script = """
        import scipy.sparse as sp
        import mfshrink as mf

        X = sp.random_array((3000, 1500), density=0.003, rng=0)
        try:
            mf.Ridge(X).fit(X.sum(axis=1), 1.0)
        except RuntimeError as error:
            print(error)
    """
    assert run(script, NUMBA_DISABLE_JIT="1")[:3] == ["NUMBA_DISABLE_JIT", "is", "set,"]


def test_without_jit_a_series_runs_as_plain_python():
    script = """
        import numpy as np
        import mfshrink as mf

        y, D = np.random.default_rng(0).random(600), np.diff(np.eye(600), 2, axis=0)
        right = np.linalg.solve(np.eye(600) + 9 * D.T @ D, y)
        print(all(np.allclose(mf.smooth(y, 9.0).fitted, right) for _ in range(4)))
    """
    assert run(script, NUMBA_DISABLE_JIT="1") == ["True"]


def test_cached_code_is_not_used_once_a_callee_in_another_file_has_changed(tmp_path):
    package, kernels = Path(mfshrink.__file__).parent, tmp_path / "mfshrink" / "_kernels"
    shutil.copytree(package, kernels.parent, ignore=shutil.ignore_patterns("__pycache__"))
    header = "from mfshrink._kernels.jit import kernel\n"
    (kernels / "outer.py").write_text(
        f"{header}from .inner import inner\n@kernel\ndef outer(): return inner()"
    )
    script = """
        from mfshrink._kernels.outer import outer
        print(outer(), len(outer.stats.cache_hits))
    """

    def value_and_hits(value):
        (kernels / "inner.py").write_text(f"{header}@kernel\ndef inner(): return {value}")
        return run(script, cwd=tmp_path, PYTHONPATH=str(tmp_path))

    assert [value_and_hits(v) for v in (1, 1, 20)] == [["1", "0"], ["1", "1"], ["20", "0"]]


def test_a_first_small_job_compiles_nothing_and_a_longer_session_does(tmp_path):
    script = """
        import numpy as np, scipy.sparse as sp
        import mfshrink as mf
        from mfshrink._kernels import jit, patience

        rng = np.random.default_rng(0)
        codes = [sp.eye_array(k, format="csr")[rng.integers(k, size=12_000)] for k in (9, 40, 3000)]
        X = sp.hstack(codes, "csr")
        y, w = X @ rng.standard_normal(3049) + rng.standard_normal(12_000), rng.random(12_000)
        fit = mf.Ridge(X, weights=w).fit(y)
        slope = X.T @ (w * (y - fit.fitted)) - fit.lam * fit.coef
        print(np.linalg.norm(slope) < 1e-6 * fit.lam * np.linalg.norm(fit.coef))
        X = sp.random_array((40_000, 8_000), density=1e-3, format="csr", rng=rng)  # the manual's
        patience._spent = 0.0
        mf.Ridge(X).fit(X @ rng.standard_normal(8_000) + rng.standard_normal(40_000)).df
        print(jit.any_is_loaded(), patience.kernels_repay(1.0))
        print(any(patience.kernels_repay(1e6) for _ in range(400)))
    """
    assert run(script, NUMBA_CACHE_DIR=str(tmp_path)) == ["True", "False", "False", "True"]
