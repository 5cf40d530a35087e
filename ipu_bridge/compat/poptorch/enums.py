"""PopTorch's enumerations, with its values, since programs store and compare them."""

from enum import Enum, IntEnum


class AutoStage(IntEnum):
    """How blocks become pipeline stages when no stages are listed."""

    SameAsIpu = 0
    AutoIncrement = 1


class CommGroupType(IntEnum):
    """Which replicas form a group."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class ConnectionType(IntEnum):
    """When a model takes its IPUs."""

    Always = 0
    OnDemand = 1
    Never = 2


class DataLoaderMode(IntEnum):
    """Whether batches are loaded ahead of their use."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class HalfFloatCastingBehavior(IntEnum):
    """No longer has an effect: mixed types are promoted as in torch."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class Liveness(IntEnum):
    """When tensors leave the chip between phases."""

    AlwaysLive = 0
    OffChipAfterFwd = 1
    OffChipAfterFwdNoOverlap = 2
    OffChipAfterEachPhase = 3


class MatMulSerializationMode(Enum):
    """The axis along which a product is computed in parts."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class MeanReductionStrategy(IntEnum):
    """When the sum of gradients is divided to give their mean."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class MultiConvPlanType(IntEnum):
    """Whether independent convolutions run side by side."""

    Parallel = 0
    Serial = 1


class OutputMode(IntEnum):
    """Which micro-batches' outputs a call returns."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class OverlapMode(Enum):
    """The loop in which transfers overlap with computing."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"


class ReductionType(IntEnum):
    """How the gradients of micro-batches and replicas are combined."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class SharingStrategy(IntEnum):
    """How a dataset reaches the process that loads it."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class SyncPattern(IntEnum):
    """Which IPUs wait for each other."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class VariableRetrievalMode(IntEnum):
    """Which replicas' copies of a weight are read."""

    OnePerGroup = 0
    AllReplicas = 2
