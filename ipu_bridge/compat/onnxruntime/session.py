"""`InferenceSession`, over a compiled model."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import OrtValue

from ipu_bridge.api.compiling import compile
from ipu_bridge.api.model import Model
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.compat import settings
from ipu_bridge.compat.missing import Adapter
from ipu_bridge.compat.onnxruntime.binding import IOBinding
from ipu_bridge.compat.onnxruntime.description import (
    ModelMetadata,
    NodeArg,
    compiled_port,
    describe,
)
from ipu_bridge.compat.onnxruntime.options import SessionOptions, checked_session_options
from ipu_bridge.compat.onnxruntime.providers import CPU, IPU, get_available_providers, options_among
from ipu_bridge.errors import (
    DeviceError,
    InputError,
    NotCopyable,
    OptionError,
    reporting_host_faults,
)
from ipu_bridge.frontends import contents
from ipu_bridge.frontends.onnx import reader
from ipu_bridge.interface.signature import TensorSpec

# ONNX Runtime's own keywords, none of which changes a result.
_TUNING_KEYWORDS = ("disabled_optimizers", "enable_fallback")


class InferenceSession(Adapter):
    """Further keywords are those of `ipu_bridge.compile`. `model` is what that returned."""

    @reporting_host_faults
    def __init__(
        self,
        path_or_bytes: StrPath | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        ours = {name: value for name, value in options.items() if name not in _TUNING_KEYWORDS}
        self._keywords = settings.checked(ours, "InferenceSession")
        self._source, proto, path = _read(path_or_bytes)
        self._environment = settings.from_environment(path)
        self._session_options = SessionOptions() if sess_options is None else sess_options
        honoured = checked_session_options(self._session_options, self._source.graph.initializers)
        _override(self._source.graph, honoured)
        self._description = describe(proto, honoured._sizes)
        self._lock = threading.Lock()
        self._compile(self._environment | options_among(providers, provider_options))

    def _compile(self, options: Mapping[str, Any]) -> None:
        given = {**options, **self._keywords}
        self.model = compile(self._source, **given)
        self._options = given
        self._overriding: dict[frozenset[str], Model] = {}  # by the initializers that are fed

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs of these names, or all. Inputs are arrays, lists or OrtValues."""
        if run_options is not None and run_options.terminate:
            raise DeviceError("The run was not started, since RunOptions.terminate is set.")
        if not isinstance(input_feed, Mapping):
            raise InputError(f"input_feed must be a dict; got {type(input_feed).__name__}.")
        known = [spec.name for spec in self.model.signature.outputs]
        names = output_names or known
        for name in names:
            if name not in known:
                raise InputError(f"Unknown output {name!r}. The model's outputs are {known}.")
        model = self._model_for(frozenset(input_feed.keys() & self._description.overridable.keys()))
        specs = {spec.name: spec for spec in model.signature.inputs}
        results = model.run({name: _tensor(x, specs.get(name)) for name, x in input_feed.items()})
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        results = self.run(output_names, input_dict_ort_values, run_options)
        return [OrtValue.ortvalue_from_numpy(result) for result in results]

    def __reduce__(self) -> NoReturn:
        raise NotCopyable("An InferenceSession cannot be pickled or copied. Create another one.")

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(lambda names, inputs: self.run(names, inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return [compiled_port(x, self._description.inputs) for x in self.model.signature.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [compiled_port(y, self._description.outputs) for y in self.model.signature.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.overridable.values())

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> Any:
        return self._session_options

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {IPU: dict(self._options), CPU: {}}

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles again, if there are options for the IPU's provider."""
        if options := options_among(providers, provider_options):
            self._compile(self._environment | options)

    def disable_fallback(self) -> None:
        """A failed run is never repeated on another provider, so there is nothing to disable."""

    def _model_for(self, overridden: frozenset[str]) -> Model:
        """Initializers are compiled in, so each set of them that is fed needs its own model."""
        if not overridden:
            return self.model
        if self._options.get("state"):
            raise InputError(f"With state=, the initializer {min(overridden)!r} cannot be fed.")
        with self._lock:
            if overridden not in self._overriding:
                ports = [self._description.overridable[name] for name in sorted(overridden)]
                source = _with_inputs(self._source, ports)
                self._overriding[overridden] = compile(source, **self._options)
            return self._overriding[overridden]


def _read(given: Any) -> tuple[ir.Model, onnx.ModelProto, str]:
    """The model, the protobuf that has what reading leaves out, and the path if there is one."""
    if isinstance(given, bytes):
        return reader.from_bytes(given), onnx.ModelProto.FromString(given), ""
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"InferenceSession takes a path or bytes; got {type(given).__name__}.")
    path = as_path(given)
    contents.refuse_other_formats(path, "an ONNX model")
    return reader.from_file(path), onnx.ModelProto.FromString(path.read_bytes()), path.as_posix()


def _override(graph: ir.Graph, options: SessionOptions) -> None:
    for value in graph.inputs:
        if value.shape is not None and options._sizes:
            sizes = (options._sizes.get(str(dim), dim) for dim in value.shape)
            value.shape = ir.Shape(sizes)
    for name, given in options._initializers.items():
        if name not in graph.initializers:  # one SessionOptions may serve several models
            continue
        weight, tensor = graph.initializers[name], ir.Tensor(np.array(given.numpy()), name=name)
        stored = weight.const_value
        if stored is not None and (stored.dtype, stored.shape) != (tensor.dtype, tensor.shape):
            kind = f"{stored.dtype.numpy()} {stored.shape}"
            raise OptionError(f"add_initializer: the weight {name!r} must be {kind}.")
        weight.const_value = tensor


def _with_inputs(source: ir.Model, ports: Collection[NodeArg]) -> ir.Model:
    model = source.clone()
    for port in ports:
        value = model.graph.initializers.pop(port.name)
        value.const_value, value.shape = None, ir.Shape(port.shape)
        model.graph.inputs.append(value)
    return model


def _tensor(given: Any, spec: TensorSpec | None) -> Any:
    """A list takes the input's dtype, as in ONNX Runtime. An array must have it already."""
    if isinstance(given, OrtValue):
        return given.numpy()
    if not isinstance(given, list) or spec is None or spec.dtype is None:
        return given
    try:
        return np.asarray(given, spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot use this list as the input {spec}: {error}") from None
