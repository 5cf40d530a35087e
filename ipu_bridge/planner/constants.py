"""The constants of the cost model. `benchmarks/fit_planner.py` writes their values."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

FITTED_PATH = Path(__file__).with_name("fitted.json")


class Constants(NamedTuple):
    """The defaults are where the fit starts: round figures from the hardware's description."""

    # In cycles.
    phase: float = 900  # a barrier, an exchange's set-up and the launch after it
    wide_phase: float = 300  # what it adds when every tile takes part
    launch: float = 300  # a kernel that needs no exchange
    weight_load: float = 60  # filling the matrix unit with one block of weights
    lookup: float = 40  # one index, on each tile that must look at it
    function: float = 4  # exp, erf and the like, per element
    window: float = 150  # one position of a pooling window
    # Measured cycles over ideal ones.
    matrix: float = 1
    vector_product: float = 2
    stream: float = 1
    operand_exchange: float = 1
    shared_exchange: float = 0.5
    overlap: float = 0.5
    reduction: float = 1
    rearrangement: float = 2
    head_relayout: float = 1  # per byte that a product of attention heads reads or writes
    call_seconds: float = 3e-5  # the host's round trip
    training: float = 1  # a whole training step over the sum of its layers
    # Bytes on each tile in use.
    code_per_kind: float = 300
    code_per_product_kind: float = 1500
    code_per_kernel: float = 300
    code_per_call: float = 15
    # Measured bytes over ideal ones.
    operand_buffers: float = 1
    overlap_buffers: float = 0.5
    partial_buffers: float = 1
    rearranged_copies: float = 1
    relayout: float = 0.5  # copies of a product's activations, between two layers' layouts
    # What the fullest tile has beyond the mean, as a share of it.
    imbalance: float = 0.03
    temporary_imbalance: float = 0.2


@functools.cache
def _fitted() -> dict[str, Any]:
    return json.loads(FITTED_PATH.read_bytes())


def fitted_constants() -> Constants:
    return Constants(**_fitted()["constants"])


def measured_errors() -> dict[str, float]:
    """The model's cross-validated errors against published measurements; see docs/planning.md."""
    return dict(_fitted()["errors"])
