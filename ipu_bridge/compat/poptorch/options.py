"""`Options`: how a model is batched, placed and compiled."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from ipu_bridge.base.files import StrPath
from ipu_bridge.compat.poptorch import option_files, option_keywords
from ipu_bridge.compat.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from ipu_bridge.compat.poptorch.errors import BadValue, Misuse, require, require_type
from ipu_bridge.compat.poptorch.errors import ConfigFileError as ConfigFileError
from ipu_bridge.compat.poptorch.option_groups import (
    DistributedOptions,
    JitOptions,
    PopartOptions,
    PrecisionOptions,
    TensorLocationOptions,
    TrainingOptions,
    positive,
)
from ipu_bridge.compat.poptorch.option_groups import (
    TensorLocationSettings as TensorLocationSettings,
)
from ipu_bridge.compat.poptorch.option_values import OptionValues, described
from ipu_bridge.compat.poptorch.strategies import PipelinedExecution, Strategy

_GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")


class Options(OptionValues):
    """Each method sets an option and returns the object, so that calls can be chained."""

    def __init__(self) -> None:
        self._popart = PopartOptions()
        self._jit = JitOptions()
        self._precision = PrecisionOptions(self._popart)
        self._training = TrainingOptions(self._popart)
        self._distributed = DistributedOptions()
        self._tensor_locations = TensorLocationOptions()
        self._execution_strategy: Strategy = PipelinedExecution()
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        self._source_location_excludes: list[str] = []
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            anchored_tensors={},
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            auto_round_num_ipus=False,
            available_memory_proportion={},
            log_dir=".",
            max_repeat_logs=4,
        )
        if cache := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        self.from_json(os.environ.get("POPTORCH_DEFAULT_OPTIONS") or "{}")

    @property
    def Distributed(self) -> DistributedOptions:
        return self._distributed

    @property
    def Jit(self) -> JitOptions:
        return self._jit

    @property
    def Precision(self) -> PrecisionOptions:
        return self._precision

    @property
    def TensorLocations(self) -> TensorLocationOptions:
        return self._tensor_locations

    @property
    def Training(self) -> TrainingOptions:
        return self._training

    @property
    def _Popart(self) -> PopartOptions:
        return self._popart

    # Batches and outputs

    def deviceIterations(self, device_iterations: int) -> Self:
        return self._with(device_iterations=positive("device_iterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._with(replication_factor=positive("replication_factor", replication_factor))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """The replicas of a group get the same inputs."""
        if input_group_type == CommGroupType.All:
            raise BadValue("input_group_type cannot be All. Use one Consecutive group.")
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        if positive("input_group_size", input_group_size) > self.replication_factor:
            raise BadValue("input_group_size cannot be larger than replication_factor.")
        if self.replication_factor % input_group_size:
            raise BadValue("input_group_size must be a factor of replication_factor.")
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self._with(broadcast_buffers=broadcast_buffers)

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Self:
        return self._with_popart("updatableNamedBuffers", buffers)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        require_type("output_mode", output_mode, OutputMode)
        if output_mode == OutputMode.EveryN and (output_return_period or 0) < 1:
            raise Misuse("OutputMode.EveryN needs a positive output_return_period.")
        return self._with(
            output_mode=output_mode.value, output_return_period=output_return_period or 1
        )

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> Self:
        """Keep the tensor `long_name` in each call, for `getAnchoredTensor(short_name)`."""
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]
        return self

    def randomSeed(self, random_seed: int) -> Self:
        """Seed both torch and the device."""
        require_type("random_seed", random_seed, int)
        self.createOrSet(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    # The device

    def useIpuModel(self, use_model: bool) -> Self:
        return self._with(use_model=use_model)

    def useIpuId(self, ipu_id: int) -> Self:
        require_type("ipu_id", ipu_id, int)
        return self._with(ipu_id=ipu_id)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    def connectionType(self, connection_type: ConnectionType) -> Self:
        require_type("connection_type", connection_type, ConnectionType)
        return self._with(connection_type=connection_type.value)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        require_type("sync_pattern", sync_pattern, SyncPattern)
        return self._with(sync_pattern=sync_pattern.value)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    # Compiling

    def setExecutionStrategy(self, strategy: Strategy) -> Self:
        require_type("strategy", strategy, Strategy)
        self._execution_strategy = strategy
        return self

    def setAvailableMemoryProportion(
        self, available_memory_proportion: Mapping[str, float]
    ) -> Self:
        for key in available_memory_proportion:
            is_ipu = re.fullmatch(r"IPU\d+", str(key))
            require(is_ipu, f'Memory proportions look like {{"IPU0": 0.5}}. Invalid key: {key}')
        by_ipu = {int(k.removeprefix("IPU")): v for k, v in available_memory_proportion.items()}
        return self._with(available_memory_proportion=by_ipu)

    def enableExecutableCaching(self, path: StrPath | None) -> Self:
        if path is not None:
            self._popart.set("cachePath", path)
        return self._with_popart("enableEngineCaching", path is not None)

    def enableStableNorm(self, enabled: bool) -> Self:
        return self._with_popart("enableStableNorm", enabled)

    def enableSyntheticData(self, enabled: bool) -> Self:
        random_normal = 2
        return self._with_popart("syntheticDataMode", random_normal if enabled else 0)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        self._relax_optimizer_checks = relax
        return self

    # Logs and profiles

    def enableProfiling(self, profile_dir: StrPath | None = None) -> Self:
        report = {"autoReport.all": "true", "autoReport.directory": str(profile_dir or ".")}
        self._popart._add("engineOptions", {**report, "debug.allowOutOfMemory": "true"})
        return self

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        return self._with_popart("instrumentWithHardwareCycleCounter", log_cycle_count)

    def logDir(self, log_dir: str) -> Self:
        return self._with(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        return self._with(max_repeat_logs=2**64 - 1 if max_lines is None else max_lines)

    def modelName(self, name: str) -> Self:
        return self._with(model_name=name)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        self._show_compilation_progress_bar = show
        return self

    def disableModuleNamescope(self) -> Self:
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: Sequence[str]) -> Self:
        self._source_location_excludes = list(excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # All options at once

    def loadFromFile(self, filepath: StrPath) -> Self:
        """Apply a file with one call on each line, such as `deviceIterations(4)`."""
        option_files.apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Self:
        """Apply calls given as JSON, such as `{"Training.gradientAccumulation": 4}`."""
        option_files.apply_json(self, string)
        return self

    def clone(self) -> Self:
        """A copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        found = {**self._popart.options, **self._values}
        for group in (self._training, self._distributed, self._tensor_locations):
            found |= group.toDict()
        return found

    def _keywords(self, training: bool) -> dict[str, Any]:
        """Keywords for `Trainer` or `compile`, apart from those for batching and placement."""
        return option_keywords.keywords(self, training)

    def _with_popart(self, field: str, value: Any) -> Self:
        self._popart.set(field, value)
        return self

    def __repr__(self) -> str:
        return described(self, self._values | {name: getattr(self, name) for name in _GROUPS})
