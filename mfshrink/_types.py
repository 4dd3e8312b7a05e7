"""Shared type names."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
# A linear map on C-ordered float64 blocks of shape (size, columns). It leaves its input alone.
BlockMap = Callable[[Array], Array]
