"""The faults of hardware that the driver tells apart, as Poplar's exceptions do."""

from ipu_bridge.errors import DeviceError


class TransientFault(DeviceError):
    """Loading the engine again resets the IPUs, and that clears the fault."""


class FatalFault(DeviceError):
    """The IPUs need an operator, who resets the partition or the machine."""
