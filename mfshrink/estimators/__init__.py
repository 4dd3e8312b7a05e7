"""The models as scikit-learn estimators. Needs the ``sklearn`` extra."""

from mfshrink._extras import needs_extra

with needs_extra("sklearn"):
    from mfshrink.estimators.additive import AdditiveRegressor
    from mfshrink.estimators.classifiers import AdditiveClassifier, RidgeLogisticClassifier
    from mfshrink.estimators.curves import RowSmoother, SplineRegressor
    from mfshrink.estimators.linear import (
        BoostedRidgeRegressor,
        GradientFlowRegressor,
        PCRegressor,
        RidgeRegressor,
    )
    from mfshrink.estimators.ridge_cv import RidgeCV

__all__ = [
    "AdditiveClassifier",
    "AdditiveRegressor",
    "BoostedRidgeRegressor",
    "GradientFlowRegressor",
    "PCRegressor",
    "RidgeCV",
    "RidgeLogisticClassifier",
    "RidgeRegressor",
    "RowSmoother",
    "SplineRegressor",
]
