"""The enumerations of PopART that programs pass to `Options._Popart.set`."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, get_args

from ipu_bridge.base.popart_fields import FIELDS
from ipu_bridge.errors import NotProvided


def _enumeration(name: str, field: str, none: str = "Off") -> Any:
    """`none` is Python's name for the member that PopART's C++ calls None."""
    members = [none if member == "None" else member for member in get_args(FIELDS[field])]
    return IntEnum(name, members, start=0, module=__name__)


AccumulateOuterFragmentSchedule = _enumeration(
    "AccumulateOuterFragmentSchedule", "accumulateOuterFragmentSettings.schedule"
)
BatchSerializationBatchSchedule = _enumeration(
    "BatchSerializationBatchSchedule", "batchSerializationSettings.batchSchedule"
)
MergeVarUpdateType = _enumeration("MergeVarUpdateType", "mergeVarUpdate")
RecomputationType = _enumeration("RecomputationType", "autoRecomputation", none="NoRecompute")
SubgraphCopyingStrategy = _enumeration("SubgraphCopyingStrategy", "subgraphCopyingStrategy")
SyntheticDataMode = _enumeration("SyntheticDataMode", "syntheticDataMode")
VirtualGraphMode = _enumeration("VirtualGraphMode", "virtualGraphMode")


def __getattr__(name: str) -> Any:
    raise NotProvided(
        f"ipu_bridge does not provide popart.{name}, only the enumerations that PopTorch programs "
        "use; see docs/poptorch.md."
    )
