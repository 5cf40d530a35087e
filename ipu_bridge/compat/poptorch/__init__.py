"""PopTorch's interface: `from ipu_bridge.compat import poptorch`. See docs/poptorch.md."""

from __future__ import annotations

from typing import NoReturn

from ipu_bridge.compat.missing import not_provided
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
from ipu_bridge.compat.poptorch.logs import logger, setLogLevel
from ipu_bridge.compat.poptorch.option_groups import TensorLocationSettings
from ipu_bridge.compat.poptorch.options import Options

__version__ = "3.4.0+ipu_bridge"


def __getattr__(name: str) -> NoReturn:
    raise not_provided("poptorch", name)
