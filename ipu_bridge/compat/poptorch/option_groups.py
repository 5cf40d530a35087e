"""The groups within `Options`. They only record; `option_keywords` gives them their effect."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

import torch

from ipu_bridge.compat.poptorch.enums import MeanReductionStrategy, ReductionType
from ipu_bridge.compat.poptorch.errors import BadValue, require, require_type
from ipu_bridge.compat.poptorch.logs import log_once
from ipu_bridge.compat.poptorch.option_values import Freezable, OptionValues, described

POPART_DEFAULTS = {"instrumentWithHardwareCycleCounter": False, "rearrangeAnchorsOnHost": False}


def positive(name: str, value: int) -> int:
    require_type(name, value, int)
    if value < 1:
        raise BadValue(f"{name} must be at least 1; got {value}.")
    return int(value)


class PopartOptions(Freezable):
    """Fields of PopART's `SessionOptions`. They are checked when a model is compiled."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = dict(POPART_DEFAULTS)

    def set(self, key: str, value: Any) -> Self:
        self.checkIsFrozen()
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        require_type("patterns", patterns, dict)
        require_type("level", level, int)
        return self.set("patterns_level", level).set("patterns", patterns)

    def _add(self, key: str, entries: Mapping[str, Any]) -> None:
        self.set(key, {**self.options.get(key, {}), **entries})

    def __repr__(self) -> str:
        return described(self, self.options)


class JitOptions(OptionValues):
    def traceModel(self, trace_model: bool) -> Self:
        if trace_model:
            raise BadValue("Jit.traceModel(True) is no longer supported. Remove the call.")
        return _deprecated(self, "Jit.traceModel")


class PrecisionOptions(OptionValues):
    def __init__(self, popart_options: PopartOptions) -> None:
        self._popart = popart_options
        super().__init__()

    def halfFloatCasting(self, half_float_casting: object) -> Self:
        return _deprecated(self, "Precision.halfFloatCasting")

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        if not isinstance(value, bool):
            raise BadValue(f"runningStatisticsAlwaysFloat takes a bool; got {value!r}.")
        return _deprecated(self, "Precision.runningStatisticsAlwaysFloat")

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        require_type("enableFloatingPointExceptions", enabled, bool)
        self._popart.set("enableFloatingPointChecks", enabled)
        return self

    def enableStochasticRounding(self, enabled: bool) -> Self:
        self._popart.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        if dtype not in (torch.float, torch.half):
            raise BadValue(f"setPartialsType takes torch.float or torch.half; got {dtype!r}.")
        partials = "half" if dtype == torch.half else "float"
        self._popart.set("partialsTypeMatMuls", partials)
        self._popart._add("convolutionOptions", {"partialsType": partials})
        return self


class TrainingOptions(OptionValues):
    def __init__(self, popart_options: PopartOptions) -> None:
        self._popart = popart_options
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        count = positive("gradient_accumulation", gradient_accumulation)
        return self._with(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise BadValue(
                "accumulationAndReplicationReductionType must be set to "
                "poptorch.ReductionType.Mean or poptorch.ReductionType.Sum."
            )
        return self._with(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        return self._with(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        self._popart.set("automaticLossScalingSettings.enabled", enabled)
        return self

    def setConvolutionDithering(self, enabled: bool) -> Self:
        self._popart._add("convolutionOptions", {"enableConvDithering": enabled})
        return self


class DistributedOptions(OptionValues):
    """This process's place among those that share a dataset."""

    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0)
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        require_type("process_id", process_id, int)
        if not 0 <= process_id < positive("num_processes", num_processes):
            raise BadValue(f"There is no process {process_id} among {num_processes}.")
        return self._with(
            distributed_process_id=process_id, num_distributed_processes=num_processes
        )

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        return self.configureProcessId(
            _from_environment(var_process_id, 0), _from_environment(var_num_processes, 1)
        )

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)


class TensorLocationSettings(OptionValues):
    """Where one kind of tensor is kept."""

    def minElementsForOffChip(self, min_elements: int) -> Self:
        require_type("min_elements", min_elements, int)
        return self._with(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        require_type("min_elements", min_elements, int)
        return self._with(minElementsForReplicatedTensorSharding=min_elements)

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._switch("onChip", use)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._switch("useReplicatedTensorSharding", use)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._switch("useIOTilesToLoad", use)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._switch("useIOTilesToStore", use)

    def _switch(self, name: str, use: bool) -> Self:
        require_type("use", use, bool)
        return self._with(**{name: int(use)})


class TensorLocationOptions(OptionValues):
    def numIOTiles(self, num_tiles: int) -> Self:
        require_type("num_tiles", num_tiles, int)
        is_allowed = num_tiles in range(32, 193, 2)
        require(is_allowed, "numIOTiles must be an even number between 32 and 192.")
        return self._with(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("accumulator", location)

    def _locate(self, tensors: str, location: TensorLocationSettings) -> Self:
        require_type("location", location, TensorLocationSettings)
        return self._with(**{f"location_{tensors}": location.toDict()})


def _deprecated(group: Any, method: str) -> Any:
    log_once(f"[Deprecated] {method}() has no effect, as in PopTorch 3.4. Remove the call.")
    return group


def _from_environment(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise BadValue(f"{variable} must be a number; got {os.environ[variable]!r}.") from None
