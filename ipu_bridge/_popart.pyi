"""The PopART driver, which exists only if the Poplar SDK was enabled during the build.

Whatever the SDK throws arrives as `ipu_bridge.DeviceError`, or as `OptionError` if Poplar refuses
an option. Long calls release the GIL.
"""

from ipu_bridge._native import IArray

class Device:
    ipus: int
    tiles: int
    architecture: str
    def detach(self) -> None: ...

def list_devices(ipus: int) -> list[Device]:
    """Those of this size, free or not."""

def try_acquire(ipus: int) -> Device | None: ...
def try_acquire_assigned(ipus_per_replica: int) -> Device | None:
    """The device that poprun set aside for this process."""

def start_popdist() -> None:
    """Registers and initialises PopDist's default backend. It may be called once."""

def stop_popdist() -> None: ...
def create_offline_device(options: dict[str, str]) -> Device: ...
def create_ipu_model(options: dict[str, str]) -> Device: ...

class Settings:
    batches_per_step: int
    replicas: int
    sharded: bool
    pipelining: bool
    constant_weights: bool
    overlap: bool
    tied_gather: bool
    partials: str
    cache_path: str
    options: dict[str, list[str]]  # fields of SessionOptions by dotted name, with values as text
    accumulation: int
    recompute: bool
    global_replicas: int
    replica_offset: int

class OptimizerSettings:
    mode: str  # "SGD", the name of an AdamMode, "RMSProp" or "CenteredRMSProp"
    values: dict[str, tuple[float, bool]]  # by PopART's keys: each value, and whether it is fixed
    by_weight: dict[str, dict[str, tuple[float, bool]]]
    max_gradient_norm: float | None
    decoupled_decay: bool
    tensorflow_variant: bool

class Session:
    def __init__(
        self,
        model: bytes,
        anchors: list[str],
        device: Device,
        settings: Settings,
        optimizer: OptimizerSettings | None,
        /,
    ) -> None:
        """Compiles the ONNX model. With an optimizer it trains; the first anchor is the loss.

        The device need not be attached.
        """

    def load(self, device: Device) -> None:
        """Put the engine on an attached device. `write_weights` must follow, even with none."""

    def has_tensor(self, name: str) -> bool:
        """False for an input or a variable that PopART has pruned."""

    def run(self, inputs: dict[str, IArray], outputs: dict[str, IArray]) -> None:
        """Each buffer holds all the micro-batches of a step."""

    def read_weights(self, weights: dict[str, IArray]) -> None: ...
    def write_weights(self, weights: dict[str, IArray]) -> None: ...
    def set_optimizer(self, optimizer: OptimizerSettings) -> None: ...
    def set_seed(self, seed: int) -> None: ...
