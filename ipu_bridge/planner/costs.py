"""Cycles and temporary memory of one kernel. Tiles alternate between exchange and compute."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ipu_bridge.planner.constants import Constants
from ipu_bridge.planner.kernels import Kernel, Lookup, Loop, Map, Pool, Product, Reduction, Sorting
from ipu_bridge.planner.products import Machine, candidates
from ipu_bridge.planner.targets import EXCHANGE_BYTES_PER_CYCLE, VECTOR_BYTES

_LEAST_BYTES_PER_TILE = 256  # Poplar leaves tiles idle rather than give them less
_NEARLY_EQUAL = 0.01
_WORD = 4


class Cost(NamedTuple):
    compute: float = 0
    exchange: float = 0
    sync: float = 0
    temporary_bytes: float = 0  # on each tile in use
    tiles: float = 0

    @property
    def cycles(self) -> float:
        return self.compute + self.exchange + self.sync


def _head_bytes(p: Product) -> int:
    """The operands and the result of a batch of products between activations, as in attention.

    Other kernels decided where they lie, and transposed views scatter them, so Poplar has to
    rearrange them in small pieces.
    """
    if p.groups == 1 or p.window > 1 or p.has_weights or p.rearranged:
        return 0
    return p.groups * (p.depth * (p.rows + p.columns) + p.rows * p.columns) * p.itemsize


class CostModel:
    """Estimates kernels on one machine with one set of constants, and remembers the results."""

    def __init__(self, machine: Machine, constants: Constants) -> None:
        self.machine, self.target, self.constants = machine, machine.target, constants
        self._known: dict[tuple[type, Kernel], Cost] = {}

    def of(self, kernel: Kernel) -> Cost:
        key = (type(kernel), kernel)
        if key not in self._known:
            self._known[key] = self._cost(kernel)
        return self._known[key]

    def of_all(self, kernels: Iterable[Kernel]) -> Cost:
        """The cost of kernels that run in turn: their cycles add up, and they share temporaries."""
        costs = [self.of(kernel) for kernel in kernels]
        if len(costs) < 2:
            return costs[0] if costs else Cost()
        compute, exchange, sync, _, _ = map(sum, zip(*costs, strict=True))
        largest = max(costs, key=lambda cost: cost.temporary_bytes * cost.tiles)
        return Cost(compute, exchange, sync, largest.temporary_bytes, largest.tiles)

    def _cost(self, kernel: Kernel) -> Cost:
        match kernel:
            case Product():
                return self._product(kernel)
            case Map():
                return self._map(kernel)
            case Reduction():
                return self._reduction(kernel)
            case Pool():
                return self._pool(kernel)
            case Loop(body, times):
                once = self.of_all(body)
                return Cost._make([*(cycles * times for cycles in once[:3]), *once[3:]])
            case Lookup():
                return self._lookup(kernel)
            case Sorting():
                return self._sorting(kernel)

    def _tiles_for(self, size: float) -> int:
        return min(self.target.tiles, math.ceil(size / _LEAST_BYTES_PER_TILE))

    def _phase(self, tiles: Any) -> Any:
        return self.constants.phase + self.constants.wide_phase * (tiles / self.target.tiles) ** 0.5

    def _product(self, product: Product) -> Cost:
        c, s = self.constants, candidates(product, self.machine)
        on_matrix_unit = np.minimum(
            s.matrix_cycles * c.matrix + s.blocks * c.weight_load,
            s.swapped_matrix_cycles * c.matrix + s.swapped_blocks * c.weight_load,
        )
        summed = s.partial_bytes * s.reduces
        written_out = s.overlap_bytes * c.overlap
        on_vector_unit = s.vector_cycles * c.vector_product
        by_matrix = on_matrix_unit + written_out / EXCHANGE_BYTES_PER_CYCLE < on_vector_unit
        compute = np.where(by_matrix, on_matrix_unit, on_vector_unit) + summed * (
            c.stream / VECTOR_BYTES
        )
        moved = (
            (s.operand_bytes - s.shared_bytes) * c.operand_exchange
            + s.shared_bytes * c.shared_exchange
            + written_out * by_matrix
        )
        if product.is_weight_gradient:
            moved += s.result_bytes * c.reduction
        exchange = (moved + summed * c.reduction) / EXCHANGE_BYTES_PER_CYCLE
        sync = (2 + s.reduces) * self._phase(s.tiles)
        # Rearranged copies are freed once the operands have arrived, before the sums begin.
        copied = product.rearranged * product.itemsize / self.target.tiles
        buffers = s.operand_bytes * c.operand_buffers + s.overlap_bytes * c.overlap_buffers
        buffers += np.maximum(
            copied * c.rearranged_copies, (s.partial_bytes + summed) * c.partial_buffers
        )
        # Which of several nearly equal splits Poplar takes cannot be known, so they are averaged.
        cycles = (compute + exchange + sync) * s.parts
        chances = np.exp((1 - cycles / cycles.min()) / _NEARLY_EQUAL)
        columns = (compute * s.parts, exchange * s.parts, sync * s.parts, buffers, s.tiles)
        mean = Cost(*(np.stack(columns) @ (chances / chances.sum())).tolist())
        return mean._replace(
            compute=mean.compute + copied * c.rearrangement / VECTOR_BYTES,
            exchange=mean.exchange + _head_bytes(product) * c.head_relayout / self.target.tiles,
        )

    def _map(self, kernel: Map) -> Cost:
        c, tiles = self.constants, self._tiles_for(kernel.streamed_bytes)
        streaming = kernel.streamed_bytes * c.stream / VECTOR_BYTES
        functions = kernel.elements * kernel.functions * c.function
        return Cost((streaming + functions) / tiles, 0, c.launch, 0, tiles)

    def _reduction(self, kernel: Reduction) -> Cost:
        """Each tile reduces what it holds, and a tree of exchanges joins the partial results."""
        c, size = self.constants, kernel.elements * kernel.itemsize
        tiles = self._tiles_for(size)
        spread = tiles / kernel.results
        levels = 2 if spread > 16 else 1 if spread > 1 else 0
        partials = _WORD * (kernel.results / tiles + (math.sqrt(tiles) if levels else 0))
        return Cost(
            size / tiles * c.stream / VECTOR_BYTES,
            partials * c.reduction / EXCHANGE_BYTES_PER_CYCLE,
            c.launch + self._phase(tiles) * levels,
            _WORD * (kernel.results / tiles + levels),
            tiles,
        )

    def _pool(self, kernel: Pool) -> Cost:
        c, tiles = self.constants, self._tiles_for(kernel.elements * kernel.itemsize)
        side = math.sqrt(max(1, kernel.elements * kernel.itemsize / VECTOR_BYTES / tiles))
        overlap = max(0, math.sqrt(kernel.window) - math.sqrt(kernel.elements / kernel.results))
        received = (side + overlap) ** 2 * VECTOR_BYTES * kernel.operands
        reads = kernel.results * kernel.window * kernel.itemsize * (1 + kernel.operands) / tiles
        return Cost(
            reads * c.stream / VECTOR_BYTES + math.sqrt(kernel.window) * 3 * c.window,
            received * c.operand_exchange / EXCHANGE_BYTES_PER_CYCLE,
            3 * self._phase(tiles),
            received * c.operand_buffers,
            tiles,
        )

    def _sorting(self, kernel: Sorting) -> Cost:
        """Each pass moves keys and positions, a word each, to the tiles that compare them."""
        c, element = self.constants, 2 * _WORD
        compute, exchange, sync = 0.0, 0.0, c.launch
        for elements in kernel.passes():
            tiles = self._tiles_for(elements * element)
            on_tile = elements * element / tiles
            compute += on_tile * c.stream / _WORD  # pairs are compared one at a time
            exchange += on_tile * c.operand_exchange / EXCHANGE_BYTES_PER_CYCLE
            sync += self._phase(tiles)
        whole = kernel.rows * kernel.length * element
        tiles = self._tiles_for(whole)
        return Cost(compute, exchange, sync, 2 * whole / tiles, tiles)  # before and after a move

    def _lookup(self, kernel: Lookup) -> Cost:
        """The columns are spread over the tiles. Spare tiles split the rows or the indices."""
        c, words = self.constants, math.ceil(kernel.row_bytes / _WORD)
        by_column = min(self.target.tiles, words)
        spare, row = self.target.tiles // by_column, math.ceil(words / by_column) * _WORD

        def buffers(by_index: int) -> tuple[float, float]:
            table = kernel.rows * row / (spare // by_index) if by_index > 1 else 0
            return 2 * table, math.ceil(kernel.indices / by_index) * (_WORD + row)

        options = [n for n in (*range(1, 17), 32, 64, 128, 256, 512, spare) if n <= spare]
        by_index = min(options, key=lambda n: sum(buffers(n)))
        received = sum(buffers(by_index))
        tiles = self._tiles_for((kernel.rows + kernel.indices) * kernel.row_bytes)
        scanned = math.ceil(kernel.indices / by_index)
        return Cost(
            scanned * (c.lookup + row * c.stream / VECTOR_BYTES),
            received * c.operand_exchange / EXCHANGE_BYTES_PER_CYCLE,
            3 * self._phase(tiles),
            received,
            tiles,
        )
