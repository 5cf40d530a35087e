"""Where PopART keeps a compiled engine.

PopART's own key has the names, types and shapes of tensors, but not their values, though constants
are compiled in. It leaves out many options too. So each graph gets a folder of its own, which is
named after all of these.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from ipu_bridge.errors import FileError
from ipu_bridge.runtime.devices import Device


def engine_folder(
    device: Device, model: ir.Model, has_variables: bool, settings: Mapping[str, Any]
) -> str:
    """Empty if there is no cache. `has_variables` says that the initializers are not constants."""
    root = (
        device.cache_dir or os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR")
    )
    if not root or device.kind == "ipu_model":
        return ""
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    _add_graph(digest, model.graph, has_variables)
    folder = Path(root, digest.hexdigest())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot use {root} as the engine cache: {error.strerror}.") from None
    return str(folder)


def _add_graph(digest: xxhash.xxh3_128, graph: ir.Graph, has_variables: bool = False) -> None:
    def add(*parts: object) -> None:
        digest.update(repr(parts).encode())

    def add_tensor(tensor: ir.TensorProtocol) -> None:
        add(tensor.dtype, tensor.shape.numpy())
        digest.update(np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data)

    add([(v.name, v.dtype, str(v.shape)) for v in graph.inputs], [v.name for v in graph.outputs])
    for name, value in sorted(graph.initializers.items()):
        add(name, value.dtype, str(value.shape))
        if not has_variables and value.const_value is not None:
            add_tensor(value.const_value)
    for node in graph:
        names = [[v and v.name for v in values] for values in (node.inputs, node.outputs)]
        add(node.domain, node.op_type, names)
        for name, attribute in sorted(node.attributes.items()):
            add(name)
            if attribute.type == ir.AttributeType.TENSOR:
                add_tensor(attribute.as_tensor())
            elif attribute.type == ir.AttributeType.GRAPH:
                _add_graph(digest, attribute.as_graph())
            else:  # as PopART reads it, so that a graph from a file has the same key
                digest.update(ir.serde.serialize_attribute(attribute).SerializeToString())
