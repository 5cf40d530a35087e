"""The IPUs that can be planned for."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    architecture: str  # as Poplar spells it
    tiles: int
    tile_bytes: int
    code_region_bytes: int  # the matrix unit's operands lie above it, in interleaved memory
    hertz: float
    # Of one tile's matrix unit, per cycle.
    macs_float: int
    macs_half: int
    macs_half_partials: int
    link_bytes_per_second: float  # to the next IPU, one way
    host_bytes_per_second: float

    @property
    def memory_bytes(self) -> int:
        return self.tiles * self.tile_bytes


EXCHANGE_BYTES_PER_CYCLE = 4  # into one tile
VECTOR_BYTES = 8
MEMORY_ELEMENT_BYTES = 16_384  # a tile's memory is built of such elements

_MK2 = Target("mk2", "ipu2", 1472, 638_976, 212_992, 1.33e9, 16, 32, 64, 32e9, 12.5e9)
TARGETS = {
    target.name: target
    for target in (
        Target("mk1", "ipu1", 1216, 262_144, 131_072, 1.6e9, 8, 32, 32, 28e9, 6e9),
        _MK2,
        _MK2._replace(name="bow", hertz=1.85e9),
        _MK2._replace(
            name="c600",
            architecture="ipu21",
            hertz=1.5e9,
            link_bytes_per_second=64e9,
            host_bytes_per_second=16e9,
        ),
    )
}
