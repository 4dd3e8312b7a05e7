"""Every public callable spells out its options."""

import inspect

import numpy as np
import pytest

import mfshrink as mf
from mfshrink import datasets, estimators, plots
from mfshrink.models.base import Model


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("mfshrink")


def classes_under(base):
    return {base}.union(*map(classes_under, base.__subclasses__()))


def public_callables():
    found = {name: getattr(mf, name) for name in mf.__all__}
    for module in datasets, estimators, plots:
        found |= {name: value for name, value in vars(module).items() if is_ours(value)}
    y = np.arange(6.0) ** 2
    model = mf.Ridge(np.vander(np.linspace(0, 1, 6), 3))
    A = model.smoother(1.0)
    results = mf.loe(A), mf.submodels(A), mf.compare([model], df=2), mf.smooth(y)
    kinds = {*map(type, results), *classes_under(mf.Smoother)}
    owners = {kind.__name__: kind for kind in kinds} | found
    methods = {
        f"{name}.{attribute}": method
        for name, owner in owners.items()
        if inspect.isclass(owner)
        for attribute, method in inspect.getmembers(owner, callable)
        if is_ours(method) and "." in method.__qualname__ and not attribute.startswith("_")
    }
    return {name: f for name, f in (found | methods).items() if callable(f) and name[0] != "_"}


def test_an_unknown_option_is_refused_by_the_function_that_was_called():
    callables, faults = public_callables(), {}
    assert len(callables) > 100
    del callables["RidgeCV.fit"]  # scikit-learn's metadata routing needs its **params
    del callables["packaged_table"]  # not public
    for name, function in callables.items():
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            faults[name] = f"{inspect.signature(function)}"
            continue
        with pytest.raises(TypeError) as caught:
            inspect.unwrap(function)(tolerence=1)
        called = "__init__" if inspect.isclass(function) else function.__name__
        if f"{called}() got an unexpected keyword argument 'tolerence'" not in str(caught.value):
            faults[name] = str(caught.value)
    assert faults == {}


@pytest.mark.parametrize(
    "model", [mf.Whittaker(4), mf.Graph(1 - np.eye(4)), mf.Ridge(np.eye(4)), mf.PCR(np.eye(4))]
)
def test_decorators_pass_an_unknown_option_on(model):
    with pytest.raises(TypeError, match=r"\.fit\(\) got an unexpected keyword argument"):
        model.fit(y=np.arange(4.0), tolerence=1)


@pytest.mark.parametrize("method", ["fit", "path", "smoother"])
def test_every_model_takes_the_shared_options_with_the_same_defaults(method):
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {(p.name, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY}

    shared = defaults(getattr(Model, method))
    models = [v for v in public_callables().values() if v in classes_under(Model)]
    assert len(models) > 10
    for model in models:
        assert shared <= defaults(getattr(model, method)), model
    if method == "fit":
        assert defaults(mf.Whittaker.fit) <= defaults(mf.smooth)
