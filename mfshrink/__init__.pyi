# The public names. Each is loaded on first use, so that importing the package costs nothing.
from . import terms as terms
from .analysis.loe.measure import loe as loe
from .analysis.risk import risk as risk
from .analysis.spectrum.distribution import Spectrum as Spectrum
from .analysis.spectrum.measure import spectrum as spectrum
from .analysis.submodels import submodels as submodels
from .analysis.vif import vif as vif
from .engines.smoothers.base import Smoother as Smoother
from .engines.smoothers.ensemble import distance as distance
from .engines.smoothers.ensemble import ensemble as ensemble
from .engines.smoothers.symmetrize import symmetrize as symmetrize
from .errors import ConvergenceError as ConvergenceError
from .estimate import Estimate as Estimate
from .models.additive import Additive as Additive
from .models.boosted import Boosted as Boosted
from .models.circulant import Circulant as Circulant
from .models.compare import compare as compare
from .models.fit import Fit as Fit
from .models.gradient_flow import GradientFlow as GradientFlow
from .models.graph import Graph as Graph
from .models.lasso import lasso_smoother as lasso_smoother
from .models.path import Path as Path
from .models.pcr import PCR as PCR
from .models.penalized import Penalized as Penalized
from .models.polynomial import bernstein as bernstein
from .models.polynomial import twice as twice
from .models.pspline import PSpline as PSpline
from .models.ridge import Ridge as Ridge
from .models.smooth import smooth as smooth
from .models.spline import Spline as Spline
from .models.subsets import RandomSubsets as RandomSubsets
from .models.whittaker import Whittaker as Whittaker
from .probing.diagonal import leverage as leverage
from .probing.trace import trace as trace

__version__: str
