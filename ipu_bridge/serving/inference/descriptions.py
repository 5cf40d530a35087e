"""What a server says of itself and its models. The keys are those of JSON and gRPC alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ipu_bridge import __version__
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.inference.tensors import datatype_of
from ipu_bridge.serving.limits import MAX_STEPS_PER_REQUEST

_VERSION = "1"
_IMAGE_CHANNELS = (1, 3)


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return {"name": "ipu_bridge", "version": __version__, "extensions": extensions}


def model_metadata(endpoint: Endpoint) -> dict[str, Any]:
    return {
        "name": endpoint.name,
        "versions": [_VERSION],
        "platform": _platform(endpoint),
        "inputs": [_tensor_metadata(spec) for spec in endpoint.inputs.values()],
        "outputs": [_tensor_metadata(spec) for spec in endpoint.outputs.values()],
        # For our own client: names of dimensions, and ranks that are not known.
        "ipu_bridge": {
            "signature": endpoint.model.signature.to_json(),
            "outputs_are_exact": endpoint.outputs_are_exact,
            "batch_size": endpoint.batching.batch_size,
            "batches_per_step": endpoint.batching.micro_batches,
        },
    }


def model_config(endpoint: Endpoint) -> dict[str, Any]:
    """Triton's form, in which `dims` leave out the batch axis if `max_batch_size` is not 0."""
    most = max_batch_size(endpoint)
    inputs, outputs = (
        [_tensor_config(spec, most > 0) for spec in specs.values()]
        for specs in (endpoint.inputs, endpoint.outputs)
    )
    return {
        "name": endpoint.name,
        "platform": _platform(endpoint),
        "backend": "ipu_bridge",
        "max_batch_size": most,
        "input": [x | {"format": _image_format(x["dims"]), "optional": False} for x in inputs],
        "output": outputs,
    }


def repository_index(endpoints: Iterable[Endpoint], only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": x.name, "version": _VERSION, "state": "READY" if x.is_ready else "UNAVAILABLE"}
        for x in endpoints
        if x.is_ready or not only_ready
    ]


def max_batch_size(endpoint: Endpoint) -> int:
    """The most rows of a request, or 0 unless every input and output starts with a batch axis."""
    batching, inputs = endpoint.batching, list(endpoint.inputs.values())
    specs = [*inputs, *endpoint.outputs.values()]
    if not inputs or not all(x.shape and x.has_free_batch and x.batch_axis == 0 for x in specs):
        return 0
    if batching.step_rows:
        return min(batching.step_rows * MAX_STEPS_PER_REQUEST, 2**31 - 1)
    names = {x.shape[0] for x in inputs if x.shape}
    if sum(isinstance(name, str) and name.isidentifier() for name in names) > 1:
        return 0  # the first axes are different dimensions
    buckets = [d.sizes[-1] for d in batching.dimensions if any(axis == 0 for _, axis in d.axes)]
    return min(buckets, default=MAX_STEPS_PER_REQUEST) * batching.micro_batches


def _platform(endpoint: Endpoint) -> str:
    return f"ipu_bridge_{endpoint.model.device.kind}"


def _sizes(spec: TensorSpec) -> list[int]:
    """The protocol cannot say that a rank is unknown, so that is one free dimension."""
    return [-1] if spec.shape is None else [n if isinstance(n, int) else -1 for n in spec.shape]


def _tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": datatype_of(spec), "shape": _sizes(spec)}


def _tensor_config(spec: TensorSpec, is_batched: bool) -> dict[str, Any]:
    return {
        "name": spec.name,
        "data_type": f"TYPE_{datatype_of(spec) or 'INVALID'}",
        "dims": _sizes(spec)[1:] if is_batched else _sizes(spec),
    }


def _image_format(dims: list[int]) -> str:
    """Triton's image client needs one. It is given where only one end can be the channels."""
    if len(dims) != 3 or (dims[0] in _IMAGE_CHANNELS) == (dims[2] in _IMAGE_CHANNELS):
        return "FORMAT_NONE"
    return "FORMAT_NCHW" if dims[0] in _IMAGE_CHANNELS else "FORMAT_NHWC"
