"""The command on a wide table, against pandas and scikit-learn."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from mfshrink.cli.matrices import table_design
from mfshrink.cli.tables import Spelling, read_table
from scaling.harness import report, run, timed

PEER = """
import pandas, sklearn.linear_model
X = pandas.read_csv("wide.csv")
y = X.pop("y")
pandas.Series(sklearn.linear_model.Ridge(1).fit(X, y).coef_, X.columns).to_csv("coef.csv")
"""


def wide():
    values = np.random.default_rng(0).standard_normal((100, 5000))
    with TemporaryDirectory() as folder:
        path = Path(folder, "wide.csv")
        frame = pd.DataFrame(values).add_prefix("x").rename(columns={"x0": "y"})
        frame.to_csv(path, index=False)
        names = list(frame.columns)
        ours = timed(lambda: table_design(read_table(path, Spelling(), ["y"]), names, []))
        theirs = timed(lambda: pd.read_csv(path).to_numpy())
        report("Read a CSV of 100 x 5,000", ours, "pandas", theirs, target=1 / 3)

        def process(*words):
            command = [sys.executable, *words]
            return timed(
                lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
            )

        line = "-m mfshrink ridge wide.csv --target y --lam 1 -o coef.csv"
        ours, theirs = process(*line.split()), process("-c", PEER)
        report("`mfshrink ridge` on it", ours, "pandas and scikit-learn", theirs, target=1 / 3)


if __name__ == "__main__":
    run(wide)
