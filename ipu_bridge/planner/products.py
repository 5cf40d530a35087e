"""The ways to spread a product over the tiles, and what each asks of one tile.

Like Poplar's convolution planner, this tries splits of the groups, rows, depth and columns, and
runs the product in several serial parts only when its temporaries would pass the allowed memory.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.planner.kernels import Product
from ipu_bridge.planner.targets import VECTOR_BYTES, Target

_BLOCK_BYTES = 32  # of depth, in one pass of the matrix unit
_CYCLES_PER_ROW = 4
_COLUMN_GRAIN = 8
_MOST_COPIES = 5  # of an element, when overlapping windows are written out
_SPLITS = np.unique(np.round(1.2 ** np.arange(44)))
_SERIAL_PARTS = np.unique(np.round(1.3 ** np.arange(30))).tolist()


class Machine(NamedTuple):
    target: Target
    half_partials: bool
    memory_proportion: float


class Splits(NamedTuple):
    """Each array has an entry for each candidate, for one tile and one serial part."""

    parts: Array
    tiles: Array
    blocks: Array  # of weights, loaded into the matrix unit
    matrix_cycles: Array
    swapped_blocks: Array  # with the operands exchanged
    swapped_matrix_cycles: Array
    vector_cycles: Array
    operand_bytes: Array
    overlap_bytes: Array  # what it would add to write overlapping windows out
    shared_bytes: Array  # of the larger operand, which neighbouring tiles receive as a pair
    partial_bytes: Array
    result_bytes: Array
    reduces: Array  # whether several tiles hold parts of one sum


@functools.lru_cache(maxsize=4096)
def candidates(product: Product, machine: Machine) -> Splits:
    limit = machine.memory_proportion * machine.target.tile_bytes
    found = [_splits(product, machine, 1)]
    if _temporaries(found[0]).max() > limit:
        # Temporaries shrink about as the work per tile to the power 2/3.
        least = (_temporaries(found[0]).min() / limit) ** 1.5
        serial = [parts for parts in _SERIAL_PARTS[1:] if parts >= least / 2][:6]
        found += [_splits(product, machine, parts) for parts in serial or _SERIAL_PARTS[-1:]]
    joined = Splits(*map(np.concatenate, zip(*found, strict=True)))
    needs = _temporaries(joined)
    allowed = needs <= max(limit, needs.min())  # the limit is soft, as Poplar's is
    return Splits(*(column[allowed] for column in joined))


def _temporaries(splits: Splits) -> Array:
    return (
        splits.operand_bytes
        + splits.overlap_bytes / 2
        + splits.partial_bytes * (1 + splits.reduces)
    )


def _choices(units: float, most: float) -> Array:
    """The numbers of pieces to try for `units`, without those that leave a piece empty."""
    counts = np.append(_SPLITS[min(units, most) > _SPLITS], min(units, most))
    return np.unique(np.ceil(units / np.ceil(units / counts)))


def _splits(p: Product, machine: Machine, parts: float) -> Splits:
    target, half = machine.target, p.itemsize == 2
    half_partials = half and machine.half_partials
    if half_partials:
        macs = target.macs_half_partials
    else:
        macs = target.macs_half if half else target.macs_float
    block_depth = _BLOCK_BYTES // p.itemsize
    block_columns = macs * _CYCLES_PER_ROW // block_depth
    slots = target.tiles * parts
    depth_units, column_units = -(-p.depth // block_depth), -(-p.columns // _COLUMN_GRAIN)
    axes = (_choices(units, slots) for units in (p.groups, depth_units, column_units))
    grid = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, -1)
    by_group, by_depth, by_column = grid[:, grid.prod(axis=0) <= slots]

    groups = np.ceil(p.groups / by_group)
    depth = np.minimum(np.ceil(depth_units / by_depth) * block_depth, p.depth)
    columns = np.minimum(np.ceil(column_units / by_column) * _COLUMN_GRAIN, p.columns)
    rows = np.ceil(p.rows / (slots // (by_group * by_depth * by_column)))
    used = by_group * by_depth * by_column * np.ceil(p.rows / rows)
    passes = groups * np.ceil(depth / block_depth)
    blocks, swapped = (
        passes * np.ceil(columns / block_columns),
        passes * np.ceil(rows / block_columns),
    )
    left = rows * depth * _distinct_share(p, rows, depth)
    # A block of weights that only one tile uses is already there.
    right = depth * columns * ((rows < p.rows) | (not p.has_weights))
    return Splits(
        parts=np.full(len(rows), parts),
        tiles=np.ceil(used / parts),
        blocks=blocks,
        matrix_cycles=blocks * rows * _CYCLES_PER_ROW,
        swapped_blocks=swapped,
        swapped_matrix_cycles=swapped * columns * _CYCLES_PER_ROW,
        vector_cycles=groups * rows * depth * columns * (2 if half_partials else 4) / VECTOR_BYTES,
        operand_bytes=groups * (left + right) * p.itemsize,
        overlap_bytes=groups * (np.minimum(rows * depth, left * _MOST_COPIES) - left) * p.itemsize,
        shared_bytes=groups
        * np.maximum(left * (by_column > 1), depth * columns * (rows < p.rows))
        * p.itemsize,
        partial_bytes=groups * rows * columns * (2 if half_partials else 4),
        result_bytes=groups * rows * columns * p.itemsize / by_depth,
        reduces=(by_depth > 1).astype(float),
    )


def _distinct_share(p: Product, rows: Array, depth: Array) -> Array | float:
    """The share of the left operand that a tile receives, since windows overlap."""
    if p.window == 1:
        return 1.0
    positions, taps = (depth, rows) if p.is_weight_gradient else (rows, depth)
    channels = (p.rows if p.is_weight_gradient else p.depth) / p.window
    held = np.clip(taps / min(channels, _BLOCK_BYTES // p.itemsize), 1, p.window)
    patch = (np.sqrt(positions * p.stride) + np.sqrt(held) - 1) ** 2
    return np.minimum(1, patch / (positions * held))
