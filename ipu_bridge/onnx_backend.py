"""The standard `onnx.backend` interface: every model is lowered, verified and run.

PopART needs shapes, axes and the like as constants. Where a model takes one as an input, it is
compiled for the value given, and again when that changes. All other inputs stay run-time inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ipu_bridge.api.compiling import compile
from ipu_bridge.api.model import Model
from ipu_bridge.errors import CompileError, DeviceError, InputError
from ipu_bridge.interface.arguments import in_order
from ipu_bridge.interface.signature import TensorSpec

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_DEVICES = {"CPU": "simulator", "IPU": "ipu"}


class PreparedModel(BackendRep):
    def __init__(self, source: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._source, self._options = source, options
        weights = {tensor.name for tensor in source.graph.initializer}
        self._names = [value.name for value in source.graph.input if value.name not in weights]
        self._latest: tuple[dict[str, Any], Model] | None = None

    @property
    def constant_inputs(self) -> dict[str, Any]:
        """The inputs that the latest run had to bind when compiling, with their values."""
        return dict(self._latest[0]) if self._latest else {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        feeds = self._by_name(inputs)
        bound, model = self._latest or ({}, None)
        if not all(np.array_equal(feeds[name], value) for name, value in bound.items()):
            model = None
        # Binding an input keeps its node on the device, so that is tried before the host is.
        options = {**self._options, "host_fallback": False}
        while True:
            try:
                if model is None:
                    bound = {name: np.array(feeds[name]) for name in bound}
                    model = compile(self._source, constant_inputs=bound, **options)
                results = model.run({n: x for n, x in feeds.items() if n not in bound})
                break
            except CompileError as error:
                needed = {name for problem in error.problems for name in problem.needs_constant}
                if not needed - bound.keys():
                    if options["host_fallback"] or not self._options.get("host_fallback", True):
                        raise
                    options["host_fallback"] = True
                bound, model = dict.fromkeys([*bound, *needed]), None
        self._latest = (bound, model)
        names = [value.name for value in self._source.graph.output]
        return namedtupledict("Outputs", names)(*(results[name] for name in names))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        specs = [TensorSpec(name, None, None) for name in self._names]
        try:
            return dict(zip(self._names, in_order(specs, inputs), strict=True))
        except InputError:
            given = list(inputs) if isinstance(inputs, Mapping) else "too few or too many"
            raise InputError(f"Got {given} inputs; the model takes {self._names}.") from None


class IpuBackend(Backend):
    """ONNX names only "CPU" and "CUDA". "CPU" is the simulator here, and "IPU" real hardware."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] in _DEVICES

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Keywords go to `ipu_bridge.compile`, but for the tolerances that ONNX's runner adds."""
        if not cls.supports_device(device):
            raise DeviceError(f"The device must be 'CPU' (the simulator) or 'IPU'; got {device!r}.")
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return PreparedModel(model, {**options, "device": _DEVICES[device.partition(":")[0]]})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        feeds = {name: np.asarray(tensor) for name, tensor in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], "node", declared, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible = IpuBackend.is_compatible
prepare = IpuBackend.prepare
run_model = IpuBackend.run_model
run_node = IpuBackend.run_node
supports_device = IpuBackend.supports_device
