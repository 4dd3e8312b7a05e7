"""A user's function of blocks, as an operator."""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from mfshrink._borrowed import Watch
from mfshrink._checks import check_integer
from mfshrink._devices.block import as_block, moved_like, to_device
from mfshrink._devices.device import Device, is_foreign, is_tensor
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator, UserOperator, rounding_of


def operator(
    matmat: Callable[[Any], Any],
    shape: int | tuple[int, int],
    like: Any = None,
    *,
    rmatmat: Callable[[Any], Any] | None = None,
) -> BlockOperator:
    """A linear operator that is known by its products, with arrays of any kind.

    Parameters
    ----------
    matmat
        Maps a block of shape (shape[1], k) to its product, of shape (shape[0], k). It may
        overwrite the block.
    shape
        That of the operator, or the side of a square one.
    like
        Any array of the library, device and dtype that `matmat` takes, such as a parameter of a
        network. The default is NumPy's float64.
    rmatmat
        The product with the transpose, which a regression needs. With PyTorch it may be left out
        if `matmat` can be differentiated.

    Examples
    --------
    >>> import mfshrink as mf
    >>> round(mf.logdet(mf.operator(lambda block: 2 * block, 10)).value, 3)
    6.931
    """
    lengths = (shape, shape) if isinstance(shape, Integral) else tuple(shape)  # type: ignore[arg-type]
    if len(lengths) != 2:
        raise ValueError(f"shape must have 2 lengths, not {len(lengths)}")
    if not callable(matmat) or not (rmatmat is None or callable(rmatmat)):
        raise TypeError("matmat and rmatmat must be functions of a block of columns")
    if not (like is None or isinstance(like, np.ndarray) or is_foreign(like)):
        raise TypeError(f"like must be an array of NumPy, PyTorch or CuPy, not {type(like)}")
    rows, columns = (check_integer(length, "each length in shape") for length in lengths)
    return FunctionOperator((rows, columns), matmat, rmatmat, like)


class FunctionOperator(UserOperator):
    """Blocks are in double precision, and are rounded to the function's own for each product."""

    takes_blocks = True

    def __init__(self, shape: tuple[int, int], matmat: Any, rmatmat: Any, like: Any) -> None:
        BlockOperator.__init__(self, shape)
        self.name, self._watch, self._functions = "the operator", Watch(), (matmat, rmatmat)
        self._differentiates = is_tensor(like)
        if is_foreign(like):
            self.device = Device(like)
            self.rounding = rounding_of(self.device.eps)
        else:
            self._dtype = like.dtype if like is not None and like.dtype.kind == "f" else self.dtype
            self.rounding = rounding_of(np.finfo(self._dtype).eps)

    def apply(self, block: Array) -> Array:
        return self._called(self._functions[0], block, self.shape[0])

    def apply_adjoint(self, block: Array) -> Array:
        if self._functions[1] is None and not self._differentiates:
            raise TypeError("the operator needs rmatmat=, its transposed product")
        return self._called(self._functions[1] or self._pulled_back, block, self.shape[1])

    def _pulled_back(self, block: Any) -> Any:
        """The gradient of a linear map is its transpose."""
        torch = sys.modules["torch"]
        with torch.enable_grad():
            origin = block.new_zeros((self.shape[1], block.shape[1]), requires_grad=True)
            image = self._functions[0](origin.clone())
            if not image.requires_grad:
                raise TypeError("the operator needs rmatmat=, since matmat has no gradient")
            return torch.autograd.grad(image, origin, block)[0]

    def _called(self, function: Any, block: Array, rows: int) -> Array:
        self._watch.check()
        if (device := self.device) is None:
            result = np.empty((rows, block.shape[1]))
            self._keep(function(block.astype(self._dtype)), result)
            return self._checked(result)
        # Copies go in and out: the user's code may overwrite its input or reuse its output.
        given = device.xp.astype(to_device(block, device).copy().array, device.dtype, copy=False)
        if not is_foreign(output := function(given)):
            raise TypeError(f"the operator must return an array on {device}, not {type(output)}")
        image = as_block(output, "the output of the operator", device)
        if image.shape != (wanted := (rows, block.shape[1])):
            raise ValueError(f"the operator returned shape {image.shape} in place of {wanted}")
        image = moved_like(image.copy() if image.array.dtype == output.dtype else image, block)
        # On the device, NaN shows in the first number that is read.
        return self._checked(image) if isinstance(image, np.ndarray) else image
