"""Matrix-free linear shrinkage and smoothing.

The model size N and the level of expression follow Keith Knight, "Shrinkage estimation, model
averaging, and degrees of freedom".
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs nothing.
_MODULES = {
    "Boosted": "models.boosted",
    "Circulant": "models.circulant",
    "ConvergenceError": "errors",
    "Estimate": "estimate",
    "Fit": "models.fit",
    "GradientFlow": "models.gradient_flow",
    "Graph": "models.graph",
    "PCR": "models.pcr",
    "PSpline": "models.pspline",
    "Path": "models.path",
    "Penalized": "models.penalized",
    "RandomSubsets": "models.subsets",
    "Ridge": "models.ridge",
    "Smoother": "smoothers.base",
    "Spectrum": "analysis.spectrum",
    "Spline": "models.spline",
    "Whittaker": "models.whittaker",
    "bernstein": "smoothers.polynomial",
    "compare": "models.compare",
    "distance": "smoothers.ensemble",
    "ensemble": "smoothers.ensemble",
    "lasso_smoother": "models.lasso",
    "leverage": "probing.diagonal",
    "loe": "analysis.loe",
    "risk": "analysis.risk",
    "smooth": "models.smooth",
    "spectrum": "analysis.spectrum",
    "submodels": "analysis.submodels",
    "symmetrize": "smoothers.symmetrize",
    "trace": "probing.trace",
    "twice": "smoothers.polynomial",
    "vif": "analysis.vif",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mfshrink' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mfshrink.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
