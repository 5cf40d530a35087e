"""Gradients by finite differences of ONNX Runtime on the source model."""

import copy

import numpy as np
from onnx import numpy_helper

from tests.support import onnx_runtime


def initial_weights(model, names):
    return {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names}


def first_output_with(model, feeds, weights):
    """In float64, with these values in place of the model's initializers."""
    changed = copy.deepcopy(model)
    for tensor in changed.graph.initializer:
        if tensor.name in weights:
            element = numpy_helper.to_array(tensor).dtype
            data = np.asarray(weights[tensor.name], element)
            tensor.CopyFrom(numpy_helper.from_array(data, tensor.name))
    return np.float64(onnx_runtime(changed, feeds)[0])


def one_sided_slopes(loss, weights, directions, step):
    """The slopes of `loss(weights)` along `directions`, just before and just after `weights`."""
    before, at, after = (
        loss({name: weights[name] + distance * move for name, move in directions.items()})
        for distance in (-step, 0, step)
    )
    return (at - before) / step, (after - at) / step
