"""The planner's estimates beside the speed that a device really has."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ipu_bridge.api.compiling import compile
from ipu_bridge.base.dtypes import F32
from ipu_bridge.errors import Error
from ipu_bridge.selftest import graphs
from ipu_bridge.selftest.checks import Where

_BATCHES_PER_STEP = 8
_MOST_CALLS, _MOST_SECONDS = 50, 2.0


@dataclass(frozen=True)
class Timing:
    """The seconds of one step in half precision, transfers included."""

    name: str
    estimated_s: float | None = None
    measured_s: float | None = None  # the fastest call
    note: str = ""


def timings(where: Where) -> Iterator[Timing]:
    workloads = {
        "4 products of 64 x 1024 x 1024": (graphs.perceptron(1024, 4), (64, 1024)),
        "16 products of 8 x 128 x 128": (graphs.perceptron(128, 16), (8, 128)),
        "6 convolutions of 64 channels, 28 x 28": (graphs.convolutions(64, 28, 6), (4, 64, 28, 28)),
    }
    for name, (source, (rows, *rest)) in workloads.items():
        x = np.random.default_rng(0).standard_normal((rows * _BATCHES_PER_STEP, *rest), F32)
        try:
            with compile(
                source,
                input_shapes={"x0": (rows, *rest)},
                precision="fp16",
                batches_per_step=_BATCHES_PER_STEP,
                **where,
            ) as model:
                model(x)  # this one compiles and loads
                seconds: list[float] = []
                while len(seconds) < _MOST_CALLS and sum(seconds) < _MOST_SECONDS:
                    start = time.perf_counter()
                    model(x)
                    seconds.append(time.perf_counter() - start)
                timing = Timing(name, model.report().latency_s, min(seconds))
        except Error as error:
            timing = Timing(name, note=str(error))
        yield timing
