"""What the Poplar SDK offers on this machine, through the driver if that was built."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, NamedTuple

from ipu_bridge.errors import DeviceError, OptionError

if TYPE_CHECKING:
    from typing import Any

_DRIVER = "ipu_bridge._popart"
_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


class Poprun(NamedTuple):
    """What Graphcore's launcher tells each process."""

    local_replicas: int
    total_replicas: int
    replica_offset: int
    ipus_per_replica: int


def driver() -> Any:
    """The module that `_popart.pyi` describes."""
    try:
        return importlib.import_module(_DRIVER)
    except ModuleNotFoundError:
        cause = (
            "the PopART driver was not built; enable the Poplar SDK and install ipu_bridge again"
        )
    except ImportError as error:
        cause = f"the PopART driver does not load ({error}); source the SDK's enable script"
    raise DeviceError(cause)


def wants_ipu_model() -> bool:
    setting = os.environ.get("POPLAR_IPUMODEL", "")
    if setting.strip().lower() not in _TRUTH:
        raise OptionError(f"POPLAR_IPUMODEL must be 1, 0, true or false; got {setting!r}.")
    return _TRUTH[setting.strip().lower()]


def poprun() -> Poprun | None:
    if "POPDIST_NUM_TOTAL_REPLICAS" not in os.environ:
        return None
    names = (
        "NUM_LOCAL_REPLICAS",
        "NUM_TOTAL_REPLICAS",
        "REPLICA_INDEX_OFFSET",
        "NUM_IPUS_PER_REPLICA",
    )
    try:
        return Poprun(*(int(os.environ[f"POPDIST_{name}"]) for name in names))
    except (KeyError, ValueError) as error:
        raise DeviceError(f"poprun's settings are incomplete: {error}.") from None
