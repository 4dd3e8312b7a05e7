"""Random probes, each fixed by the seed and its own index."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from mfshrink._arrays import aligned_empty
from mfshrink._blocks import unit_block
from mfshrink._checks import check_integer
from mfshrink._devices.block import DeviceBlock, to_device
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.parallel.calls import check_client
from mfshrink.parallel.passes import elementwise

DEFAULT_MAX_PROBES = 20_000
# Whatever steers an estimate must be independent of its probes, and so has a stream of its own.
SKETCH_STREAM, CHECK_STREAM, SUBSPACE_STREAM, PILOT_STREAM = (1 << bit for bit in range(16, 20))
_BLOCK_ENTRIES = 2**25  # 256 MB, of which a product and its samples hold several


def fitting_block(size: int, most: int) -> int:
    """How many probes of this length, up to `most`, may be taken together."""
    return min(most, 1 << max(0, (_BLOCK_ENTRIES // size).bit_length() - 1))


@dataclass(frozen=True)
class ProbeOptions:
    """The `rng`, `max_probes`, `client` and `progress` arguments of a call, checked."""

    seed: int = 0
    max_probes: int = DEFAULT_MAX_PROBES
    client: Any = None
    progress: bool | None = None

    @classmethod
    def read(
        cls,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> "ProbeOptions":
        if rng is None or isinstance(rng, Integral):
            seed = 0 if rng is None else check_integer(rng, "rng", 0)
        else:
            try:
                seed = int(np.random.default_rng(rng).integers(2**63))
            except (TypeError, ValueError):
                raise TypeError(f"rng must be an integer or a Generator, not {rng!r}") from None
        limit = DEFAULT_MAX_PROBES if max_probes is None else max_probes
        return cls(seed, check_integer(limit, "max_probes", 2), check_client(client), progress)

    def keywords(self) -> dict[str, Any]:
        """The same options, as arguments for a public function."""
        shared = {"max_probes": self.max_probes, "client": self.client, "progress": self.progress}
        return {"rng": self.seed, **shared}

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, client=None))  # a connection cannot be pickled


@dataclass(frozen=True)
class Probes:
    """Probes number `start` to ``start + count - 1``.

    Their bits are drawn on the host, so a seed gives the same probes on every `device`.
    """

    seed: int
    start: int
    count: int
    device: Device | None = None

    def generators(self, stream: int = 0) -> list[np.random.Generator]:
        """One generator per probe. Different streams are independent."""
        keys = [(stream, index) for index in range(self.start, self.start + self.count)]
        return [np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=k)) for k in keys]

    def normals(self, size: int, stream: int = 0) -> Array:
        """A (size, count) block of independent standard normal entries."""
        columns = [rng.standard_normal(size) for rng in self.generators(stream)]
        return to_device(np.column_stack(columns), self.device)

    def signs(self, size: int, stream: int = 0) -> Array:
        """A (size, count) block of independent, equally likely 1 and -1."""
        words = [rng.bit_generator.random_raw(-(-size // 64)) for rng in self.generators(stream)]
        octets = np.array(words, "<u8").reshape(self.count, -(-size // 64)).view(np.uint8)
        if self.device is not None:
            return _unpacked(octets.T, self.device)[:size]
        block = aligned_empty((size, self.count))
        bits = np.unpackbits(np.ascontiguousarray(octets.T), axis=0, count=size).view(np.int8)
        return elementwise(lambda bits: 1 - 2 * bits, bits, out=block)


def _unpacked(octets: Array, device: Device) -> Any:
    """A sign for each bit, as from `numpy.unpackbits`. A 64th of the block is uploaded."""
    xp, masks = (
        device.xp,
        device.upload(np.array([[128], [64], [32], [16], [8], [4], [2], [1]], "u1")),
    )
    is_set = xp.bitwise_and(device.upload(octets[:, None, :]), masks) != 0
    return 1 - 2 * DeviceBlock(is_set, device).reshape(-1, octets.shape[1])


class UnitProbes(Probes):
    """Scaled coordinate vectors: the mean of z'Az over all of them is exactly the trace."""

    def signs(self, size: int, stream: int = 0) -> Array:
        return unit_block(size, slice(self.start, self.start + self.count), self.device) * size**0.5
