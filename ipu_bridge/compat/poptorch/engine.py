"""What a compiled inference model and a compiled training model have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compat.poptorch.forward import Forward
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.strategies import placement
from ipu_bridge.runtime.runner import Runner


class Engine(abc.ABC):
    """Owns the device's copy of a model's weights, and runs the micro-batches of a call."""

    def __init__(self, forward: Forward, options: Options, training: bool) -> None:
        self._forward = forward
        self._keywords: dict[str, Any] = {
            **options._keywords(training),
            **placement(forward.trace, options),
            "batches_per_step": options.device_iterations,
            "replicas": options.replication_factor,
        }
        if not training:
            self._keywords.pop("recompute", None)

    @property
    @abc.abstractmethod
    def runner(self) -> Runner: ...

    @abc.abstractmethod
    def run(self, inputs: Mapping[str, torch.Tensor]) -> Sequence[Array]:
        """The tensors that `Forward.run` gives, each joined over the micro-batches."""

    @abc.abstractmethod
    def read(self) -> dict[str, Array]:
        """The weights that calls change."""

    @abc.abstractmethod
    def write(self, weights: Mapping[str, Array]) -> None:
        """Replace some or all of the weights."""

    def attach(self) -> None:
        if self.runner.device.kind == "ipu":
            self.runner.device.reserve()

    def detach(self) -> None:
        """The session keeps its compiled graphs and variables, and takes IPUs again to run."""
        self.runner.session.close()

    def close(self) -> None:
        self.runner.close()
