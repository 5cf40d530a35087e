"""Try with numbers whether a row's results depend on the other rows, its place or their number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compiler.samples import agree, draws, results_of
from ipu_bridge.dialect.values import dims

_OUTLIER = 1000  # scales one row, to set off mixing that only a large value would

# The rows that a batch was made of, and its results.
Run = tuple[Array, list[Array]]


def try_rows(
    graphs: Mapping[int, ir.Graph],
    wanted: Mapping[int, Sequence[ir.Value]],
    examples: Mapping[str, Array],
) -> list[list[Run]]:
    """For each draw of inputs that is valid, runs of the same rows in other places and company.

    `graphs` has the model by its number of rows, and `wanted` the values to compute in each.
    """
    count, graph = max(graphs) + 1, next(iter(graphs.values()))
    batches = [(rows, np.arange(rows)) for rows in graphs]
    batches.append((min(graphs), np.arange(min(graphs), 0, -1)))
    batches.append((max(graphs), np.arange(1, count)))
    trials: list[list[Run]] = []
    for pool in draws(graph, [(count, *dims(x)[1:]) for x in graph.inputs], examples):
        runs = []
        for rows, taken in batches:
            results = results_of(graphs[rows], [x[taken] for x in pool], wanted[rows])
            if results is None:
                break
            runs.append((taken, results))
        else:
            if not trials:
                runs += _with_outliers(graphs[count - 1], wanted[count - 1], pool)
            trials.append(runs)
    return trials


def _with_outliers(graph: ir.Graph, wanted: Sequence[ir.Value], pool: Sequence[Array]) -> list[Run]:
    """Runs in which a huge row replaces the first or the last. It has a number of its own."""
    runs, rows = [], len(pool[0]) - 1
    for place, number in ((0, -1), (rows - 1, -2)):
        inputs, taken = [x[:rows].copy() for x in pool], np.arange(rows)
        taken[place] = number
        for x in inputs:
            if x.dtype.kind == "f":
                x[place] *= _OUTLIER
        if (results := results_of(graph, inputs, wanted)) is not None:
            runs.append((taken, results))
    return runs


def holds_rows(trials: Sequence[Sequence[Run]], output: int, axis: int | None) -> bool:
    """Whether each row gave the same along this axis in every run; for None, the whole output."""
    for runs in trials:
        first: dict[int, Array] = {}
        for taken, results in runs:
            y = results[output]
            parts = {0: y}
            if axis is not None:
                by_row = np.moveaxis(y, axis, 0) if axis else y
                parts = dict(zip(taken, by_row.reshape(len(taken), -1), strict=True))
            for row, part in parts.items():
                if not agree(first.setdefault(row, part), part):
                    return False
    return True
