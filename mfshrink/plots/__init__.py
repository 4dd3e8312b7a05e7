"""Pictures of results. Each draws on `ax`, or on a new figure, and returns its axes.

Needs the ``plots`` extra.
"""

from mfshrink.plots._fits import components, fit, image
from mfshrink.plots._predictors import coefficients, loe
from mfshrink.plots._shrinkage import filters, path, risk, spectrum
from mfshrink.plots._terms import terms

__all__ = [
    "coefficients",
    "components",
    "filters",
    "fit",
    "image",
    "loe",
    "path",
    "risk",
    "spectrum",
    "terms",
]
