"""Models of one operator of ONNX Runtime's domain, which must run wholly on the device."""

import numpy as np
import pytest
from onnx import helper

import ipu_bridge
from tests.support import assert_matches, one_node


def levels(element, *shape, seed=0):
    limits = np.iinfo(element)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max, shape, element, endpoint=True)


def node_model(op_type, *operands, results=("y",), **attrs):
    """A model and its feeds. An empty name in `results` leaves that result out."""
    model, feeds = one_node(op_type, *operands, domain="com.microsoft", outputs=0)
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attrs.items())
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.node[0].output.extend(results)
    for name in filter(None, results):
        model.graph.output.add(name=name)
    return model, feeds


def check(op_type, *operands, tolerance=1e-5, **node):
    return assert_matches(
        *node_model(op_type, *operands, **node), tolerance=tolerance, host_fallback=False
    )


def refused(message, op_type, *operands, **node):
    model, _ = node_model(op_type, *operands, **node)
    with pytest.raises(ipu_bridge.CompileError, match=message):
        ipu_bridge.compile(model, host_fallback=False)
