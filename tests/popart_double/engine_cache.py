"""PopART's engine cache. Its key has no tensor's values, and only some of the options."""

import hashlib
from pathlib import Path

import onnx

HASHED_OPTIONS = ("replicatedGraphCount", "accumulationFactor", "enablePipelining", "engineOptions")


def entry(proto, flow, device, options, is_training):
    """The file for this session, or None without a cache."""
    if not options["enableEngineCaching"]:
        return None
    bare = onnx.GraphProto.FromString(proto.graph.SerializeToString())
    constants = [node.attribute[0].t for node in bare.node if node.op_type == "Constant"]
    for tensor in constants:
        tensor.ClearField("name")  # PopART names it after the node's output
    for tensor in (*bare.initializer, *constants):
        tensor.ClearField("raw_data")
    nodes = [(n.op_type, list(n.input), list(n.output), str(n.attribute)) for n in bare.node]
    tensors = sorted(map(str, (*bare.initializer, *(v.type for v in bare.input))))
    hashed = [options[name] for name in HASHED_OPTIONS]
    key = repr((nodes, tensors, flow, device.ipus, device.architecture, hashed, is_training))
    return Path(options["cachePath"], f"{hashlib.sha256(key.encode()).hexdigest()}.popef")


def restored(path, proto, has_variables):
    """The model that was compiled. Only variables take their values from the new one."""
    cached = onnx.load_from_string(path.read_bytes())
    if has_variables:
        del cached.graph.initializer[:]
        cached.graph.initializer.extend(proto.graph.initializer)
    return cached
