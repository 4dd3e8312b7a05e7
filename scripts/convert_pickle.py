"""Turn a pickle from mfshrink 0.1.0 into files that later versions open.

Run it in the environment that wrote the pickle, with mfshrink 0.1.0:

    python convert_pickle.py old.pkl model.mfs

model.mfs         for mfshrink.load, which gives a Predictor
model.values.npz  for numpy.load: the fitted values, lam and other results, and the data (y,
                  weights, penalty, x or X) with their labels
model.lazy.pkl    if X or the penalty is an operator or a dask array: those, by name
model.new.pkl     unless the pickle is just one fit: the same object for mfshrink 0.2, such as an
                  estimator, a pipeline or a dict, with a Predictor in place of each fit

Further fits in the same pickle go to model-2.mfs, and so on. No file is replaced, and if anything
fails none is written. As with any pickle, run this only on one that you trust.
"""

import argparse
import datetime
import io
import json
import math
import os
import pickle
import pkgutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mfshrink as mf

SCALES = {"f": "number", "i": "integer", "M": "date", "m": "duration"}


def tagged(value, arrays):
    """A value as format 1 has it in JSON. Its arrays are added to the list."""
    if isinstance(value, np.ndarray | np.datetime64 | np.timedelta64):
        arrays.append(np.asarray(value))
        return {"$array": f"{len(arrays) - 1}.npy"}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, dict):
        return {key: tagged(item, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [tagged(item, arrays) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, datetime.date):
        return {"$datetime" if hasattr(value, "hour") else "$date": value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if type(value).__name__ == "Interval":
        return {"$interval": tagged([value.left, value.right, value.closed], arrays)}
    if type(value).__name__ == "Period":
        return {"$period": [value.ordinal, value.freqstr]}
    return value if value is None or isinstance(value, str | int | float) else str(value)


def packed(document):
    """The bytes of a format 1 file."""
    arrays, file = [], io.BytesIO()
    header = {"format": "mfshrink", "version": 1, "written_by": mf.__version__}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", json.dumps(tagged(header | document, arrays)))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
    return file.getvalue()


def axis(index, dim=None):
    if index is None:
        return None
    return {"values": index.tolist(), "names": list(getattr(index, "names", [None])), "dim": dim}


def base_of(model):
    return getattr(model, "model", model)  # that of a boosted model


def curve_arrays(fit):
    """The arrays of a spline, end to end. Through `predict`, boosting and gaps are allowed for."""
    from mfshrink.models.series.problem import SeriesProblem

    def stacked(problem, lam, solution, new):
        arrays = problem._for_targets(problem._system.curve, lam).args[-1]
        return np.concatenate(list(arrays))

    with mock.patch.object(SeriesProblem, "predict", stacked):
        return fit._problem.predict(fit._lam, fit._solution, None)


def continuation(outwards):
    """The polynomial through the last few values, in the distance beyond the last."""
    powers = np.vander(np.arange(1 - len(outwards), 1), increasing=True)
    polynomial = np.linalg.solve(powers, outwards - outwards[-1])
    polynomial[0] = outwards[-1]
    return polynomial


def rule(fit, names):
    """How the fit predicts; None if it cannot."""
    model, solution = base_of(fit.model), fit._solution
    if solution.intercept is not None:
        labels = fit._problem.coef_labels
        columns = axis(labels.index, labels.dim) if labels else axis(names)
        arrays = {"coef": solution.coef, "intercept": solution.intercept}
        return {"kind": "linear", **arrays, "columns": columns}
    if isinstance(model, mf.Whittaker) and len(model.shape) == 1:
        values, order = fit._fitted, model.order
        before, after = continuation(values[:order][::-1]), continuation(values[-order:])
        return {"kind": "values", "values": values, "before": before, "after": after}
    if not isinstance(model, mf.Spline | mf.PSpline):
        return None
    stacked = curve_arrays(fit)
    scale = {"kind": SCALES[model._abscissa.kind], "origin": model._abscissa.origin}
    if isinstance(model, mf.PSpline):
        knots = model._knots
        polynomials = stacked.reshape(knots.intervals, knots.degree + 1, -1)
        bounds = {"start": knots.start, "stop": knots.stop, "periodic": knots.periodic}
        return {"kind": "pieces", "scale": scale, **bounds, "polynomials": polynomials}
    steps = model._steps
    parts = np.split(stacked, [steps.size, 2 * steps.size, 3 * steps.size - 1])
    arrays = dict(zip(("values", "slopes", "starts", "ends"), parts, strict=True))
    return {"kind": "spline", "scale": scale, "knots": steps.x, "unit": steps.length, **arrays}


def targets(fit):
    layout, y = fit._layout, fit.fitted
    fields = {"shape": list(layout.targets), "labels": [None] * len(layout.targets), "cube": None}
    if layout.labels.package == "xarray" and layout.targets:
        others = [dim for place, dim in enumerate(y.dims) if place not in layout.axes]
        fields["labels"] = [axis(y.get_index(dim), dim) for dim in others]
        if len(layout.axes) == 1:
            cube = {"name": y.name, "dims": list(y.dims), "axis": layout.axes[0]}
            fields["cube"] = cube | {"coords": [dim for dim in others if dim in y.coords]}
    elif layout.target_labels is not None:
        fields["labels"] = [axis(layout.target_labels.index)]
    return fields


def known(result, name, otherwise=np.nan):
    """A result that is computed on demand, and which must not cost the user the rest."""
    try:
        return getattr(result, name)
    except (ValueError, RuntimeError) as error:
        print(f"{name} of {result!r} is left out: {error}", file=sys.stderr)
        return otherwise


def document(fit, names):
    df = known(fit, "df", mf.Estimate(np.nan, np.nan, (np.nan, np.nan), 0, "unknown"))
    return {
        "model": repr(fit.model),
        "family": {"name": "gaussian"},
        "lam": fit.lam,
        "df": vars(df) | {"interval": list(df.interval)},
        "noise_var": known(fit, "noise_var"),
        "targets": targets(fit),
        "rule": rule(fit, names),
        "roles": {},
    }


def users(value):
    """The user's own operator, in place of the one that checked its products."""
    return value.operator if type(value).__name__ == "UserOperator" else value


def design(regression):
    """X as it was given. A stored one is held with its far columns less their means."""
    matrix = regression.design.matrix
    if hasattr(matrix, "operator"):
        return users(matrix.operator)
    if hasattr(matrix, "rounds"):
        return matrix.rounds.array
    X, shifts = matrix.array, regression.means - regression.design.right
    if not shifts.any():
        return X
    return X + (
        sp.kron(np.ones((X.shape[0], 1)), shifts[None], "csr") if sp.issparse(X) else shifts
    )


def regression_penalty(regression):
    """In the units of X, so it includes any standardising. None for the identity."""
    given, factors = users(regression.penalty), 1 / np.where(regression.scale, regression.scale, 1)
    if (factors == 1).all():
        return given
    if given is None or given.ndim == 1:
        return factors**2 * (1 if given is None else given)
    sides = sp.diags_array(factors)
    sides = aslinearoperator(sides) if isinstance(given, LinearOperator) else sides
    return sides @ given @ sides


def penalty(model):
    """The arguments that gave a model its penalty, by name."""
    if isinstance(model, mf.Circulant):
        return {"stencil": model.penalty.stencil}
    if isinstance(model, mf.PSpline):
        return {"penalty": model._knots.penalty}
    if isinstance(model, mf.Spline):
        steps = model._steps
        return {"penalty": steps.stiffness[1:-1] * steps.length**3 / steps.unit}
    if isinstance(model, mf.Whittaker):
        if len(model.shape) > 1:
            return {}
        return {"penalty": model._steps.stiffness[model.order : -model.order] / model._steps.unit}
    if not isinstance(model, mf.Graph | mf.Penalized):
        return {"penalty": regression_penalty(model.regression)}
    if model._is_small:
        matrix = getattr(model, "_edges", model._dense.matrix)
    elif hasattr(model._penalty, "operator"):
        matrix = users(model._penalty.operator)
    else:
        matrix = model._penalty.coupling.matrix
    return {"edges" if isinstance(model, mf.Graph) else "penalty": matrix}


def model_data(model):
    """What a model was made from, by name."""
    base = base_of(model)
    regression = getattr(base, "regression", None)
    found = {name: getattr(base, name, None) for name in ("x", "weights", "ar1", "subsets")}
    if regression is not None:
        found |= {"X": design(regression), "weights": regression.weights}
        found["columns"] = regression.labels and regression.labels.index
    if getattr(base, "_start", None) is not None:
        found["start"] = base._start[:, 0]
    found = {"model": repr(model), **found, **penalty(base)}
    return {name: value for name, value in found.items() if value is not None}


def results(result, *names):
    """The response and the results of a fit or a path, by name."""
    found = {name: known(result, name) for name in (*names, "fitted", "coef", "intercept", "score")}
    found |= {"df": np.asarray(known(result, "df")), "criterion": result.criterion}
    found["y"] = result._layout.like_y(result._problem.data.values)
    return {name: value for name, value in found.items() if value is not None}


def is_lazy(value):
    return isinstance(value, LinearOperator) or hasattr(value, "dask")


def values(fit, names):
    """By their suffixes: a file that NumPy reads without a pickle, and any for what it cannot."""
    found = results(fit, "lam", "at_boundary", "residuals", "noise_var") | model_data(fit.model)
    if "start" in found:  # the model holds y less the start's fit
        found["y"] = fit.fitted + fit.residuals
    y = found["y"]
    lazy = {name: found.pop(name) for name in ("X", "penalty") if is_lazy(found.get(name))}
    indexes = map(y.get_index, y.dims) if hasattr(y, "dims") else getattr(y, "axes", [])
    found |= {f"labels_{place}": index for place, index in enumerate(indexes)}
    if names is not None:
        found["columns"] = names
    for name in [name for name, value in found.items() if sp.issparse(value)]:
        matrix = sp.csr_array(found.pop(name))
        for part in ("data", "indices", "indptr", "shape"):
            found[f"{name}_{part}"] = getattr(matrix, part)
    arrays, file = {name: np.asarray(value) for name, value in found.items()}, io.BytesIO()
    for name in [name for name, array in arrays.items() if array.dtype == object]:
        arrays[name] = np.array([str(item) for item in arrays[name].flat])
    np.savez(file, **arrays)
    files = {".values.npz": file.getvalue()}
    return files | {".lazy.pkl": cloudpickle.dumps(lazy)} if lazy else files


class Later:
    """Stands for a name that is looked up when the new pickle is opened."""

    def __init__(self, name):
        self.name = name

    def __call__(self, *arguments):
        raise TypeError(f"{self.name} is not in this version")  # pickle wants only a callable

    def __reduce__(self):
        return pkgutil.resolve_name, (self.name,)


class Converter(pickle.Pickler):
    """Pickles an object for the new version, and collects the files of each fit within it."""

    def __init__(self, file):
        super().__init__(file, protocol=4)
        self.files, self.names = [], {}

    def reducer_override(self, value):
        kind = type(value)
        if not kind.__module__.startswith("mfshrink.") or kind is mf.Estimate:
            return NotImplemented
        if isinstance(value, mf.Fit):
            names = self.names.get(id(value))
            self.files.append((packed(document(value, names)), values(value, names)))
            return Later("mfshrink:load"), (io.BytesIO(self.files[-1][0]),)
        if kind.__module__.startswith("mfshrink.estimators"):
            state = dict(vars(value))
            if "fit_" in state:
                self.names[id(value.fit_)] = state.get("feature_names_in_")
                derived = ("lam_", "alpha_", "best_score_")
                state |= {name: known(value, name) for name in derived if hasattr(kind, name)}
            return Later(f"mfshrink.estimators:{kind.__name__}"), (), state
        if isinstance(value, mf.Path):
            kept = results(value, "lams")
        elif kind.__name__ == "ChunkedFit":
            kept = {name: np.asarray(getattr(value, name)) for name in ("fitted", "lam", "df")}
        elif isinstance(value, mf.Spectrum):
            kept = {name: getattr(value, name) for name in ("sizes", "probabilities", "error")}
        elif hasattr(value, "default_criterion"):
            kept = model_data(value)
        else:
            kept = {name: part for name, part in vars(value).items() if is_plain(name, part)}
        print(f"a {kind.__name__} becomes a dict of {', '.join(kept)}", file=sys.stderr)
        return dict, (kept,)


def is_plain(name, value):
    is_data = isinstance(value, str | tuple | mf.Estimate) or np.isscalar(value)
    return not name.startswith("_") and (is_data or hasattr(value, "__array__"))


def read(path):
    try:
        import joblib  # it reads its own files, and plain pickles too
    except ImportError:
        return pickle.loads(path.read_bytes())
    return joblib.load(path)


def convert(old, target):
    """The contents of each new file, by its path."""
    converter = Converter(whole := io.BytesIO())
    converter.dump(old)
    stem, files = target.with_suffix(""), {}
    for number, (model, beside) in enumerate(converter.files, 1):
        name = f"{stem}-{number}" if number > 1 else stem
        files[Path(f"{name}{target.suffix}")] = model
        files |= {Path(f"{name}{suffix}"): content for suffix, content in beside.items()}
    return files if isinstance(old, mf.Fit) else files | {Path(f"{stem}.new.pkl"): whole.getvalue()}


def write(files, folder):
    for path in filter(os.path.lexists, files):
        raise FileExistsError(f"{path} exists already: move it, or choose another name")
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        for path, content in files.items():
            with Path(drafts, path.name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            os.replace(Path(drafts, path.name), path)
            print(path)


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("pickle", type=Path, help="from pickle.dump or joblib.dump")
    parser.add_argument("output", type=Path, nargs="?", help="default: its name, ending in .mfs")
    args = parser.parse_args()
    if mf.__version__ != "0.1.0":
        parser.error(
            f"this needs mfshrink 0.1.0, not {mf.__version__}: install commit 43e6646 in an "
            "environment of its own, with the versions of SciPy and pandas that wrote the pickle"
        )
    try:
        old = read(args.pickle)
    except Exception as error:  # a pickle can raise anything
        parser.error(f"cannot open {args.pickle} as a pickle: {type(error).__name__}: {error}")
    target = args.output or args.pickle.with_suffix(".mfs")
    try:
        write(convert(old, target), target.parent)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
