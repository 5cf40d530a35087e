"""Run an exported graph with the SDK's own `popart` module, for those who cannot build the driver.

    ipu-bridge compile model.onnx --shape x=1,3,224,224 -o lowered.onnx   # anywhere
    python3.8 stock_popart.py lowered.onnx inputs.npz outputs.npz         # with the SDK enabled

It needs only the SDK and NumPy, and must not import onnx: popart refuses to load after it. Its
calls were checked against PopART 3.4's bindings, but it has not been run with a real SDK.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import popart

TILES = {"ipu1": 1216, "ipu2": 1472, "ipu21": 1472}


def acquire(ipus: int, architecture: str) -> popart.DeviceInfo:
    manager = popart.DeviceManager()
    if not manager.enumerateDevices():
        print("No IPU was found, so Poplar's IPU Model is used.", file=sys.stderr)
        options = {"numIPUs": ipus, "tilesPerIPU": TILES[architecture], "ipuVersion": architecture}
        return manager.createIpuModelDevice(options)
    device = manager.tryAcquireAvailableDevice(ipus)
    if device is None:
        sys.exit(f"No device of {ipus} IPU(s) is free.")
    return device


def as_streamed(name: str, array: np.ndarray, builder: popart.Builder) -> np.ndarray:
    """The lowered graph takes int32 for int64, and float16 if it is in half precision."""
    shape = tuple(builder.getTensorShape(name))
    if array.shape != shape:
        sys.exit(f"The input {name!r} must have shape {shape}; got {array.shape}.")
    element = np.dtype(builder.getTensorDtypeString(name))
    if element == np.float16:
        array = np.where(np.isinf(array), array, np.clip(array, -65504, 65504))
    converted = array.astype(element, order="C")
    if element.kind != "f" and not np.array_equal(converted, array):
        sys.exit(f"The input {name!r} has values that do not fit {element}.")
    return converted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--ipus", type=int, default=1, help="as in `ipu-bridge report`")
    parser.add_argument("--architecture", choices=TILES, default="ipu2", help="of the IPU Model")
    arguments = parser.parse_args()

    builder, given = popart.Builder(str(arguments.model)), np.load(arguments.inputs)
    if set(given) != set(builder.getInputTensorIds()):
        sys.exit(f"The model takes {builder.getInputTensorIds()}; got {list(given)}.")
    inputs = {name: as_streamed(name, given[name], builder) for name in given}
    anchors = {name: popart.AnchorReturnType("All") for name in builder.getOutputTensorIds()}
    options = popart.SessionOptions()
    options.enableStableNorm = True
    if arguments.ipus > 1:
        options.virtualGraphMode = popart.VirtualGraphMode.Manual
    session = popart.InferenceSession(
        fnModel=str(arguments.model),
        dataFlow=popart.DataFlow(1, anchors),
        deviceInfo=acquire(1 << (arguments.ipus - 1).bit_length(), arguments.architecture),
        userOptions=options,
    )
    session.prepareDevice()
    outputs = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, outputs))
    np.savez(arguments.outputs, **outputs)


if __name__ == "__main__":
    main()
