"""PopTorch's interface: `from ipu_bridge.compat import poptorch`. See docs/poptorch.md."""

from __future__ import annotations

from typing import Any

from ipu_bridge.compat.poptorch import optim, profiling, testing, unsupported
from ipu_bridge.compat.poptorch.blocks import (
    BeginBlock,
    Block,
    BlockFunction,
    module_repr,
    removeBlocks,
)
from ipu_bridge.compat.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from ipu_bridge.compat.poptorch.errors import (
    ConfigFileError,
    Error,
    RecoverableError,
    UnrecoverableError,
    createPoptorchError,
)
from ipu_bridge.compat.poptorch.executor import PoplarExecutor, inferenceModel, load, trainingModel
from ipu_bridge.compat.poptorch.hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from ipu_bridge.compat.poptorch.hooks import registerPostCompileHook, registerPreCompileHook
from ipu_bridge.compat.poptorch.loading import AsynchronousDataAccessor, DataLoader
from ipu_bridge.compat.poptorch.logs import logger, setLogLevel
from ipu_bridge.compat.poptorch.ops import (
    MultiConv,
    NameScope,
    ipu_print_tensor,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ipu_bridge.compat.poptorch.ops_control import cond, dynamic_slice, dynamic_update, for_loop
from ipu_bridge.compat.poptorch.option_groups import TensorLocationSettings
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from ipu_bridge.compat.poptorch.structures import ICustomArgParser, registerCustomArgParser
from ipu_bridge.compat.poptorch.tracing import identity_loss, isRunningOnIpu

__version__ = "3.4.0+ipu_bridge"


def __getattr__(name: str) -> Any:
    return unsupported.stand_in(name)
