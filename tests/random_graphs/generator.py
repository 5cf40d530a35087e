"""Random ONNX models with their inputs. A seed always gives the same one."""

import copy
import functools

import numpy as np
import onnx
from onnx import numpy_helper

from tests.random_graphs import operators, patterns, training_steps
from tests.random_graphs.draft import F32, ORT_REFUSALS, Draft
from tests.support import normal, one_node, onnx_runtime

MIN_NODES, MAX_NODES = 3, 25
_STEPS = operators.STEPS + patterns.STEPS


@functools.cache
def opsets():
    """From 7 to the newest that ONNX Runtime loads."""
    for newest in range(onnx.defs.onnx_opset_version(), 7, -1):
        try:
            onnx_runtime(*one_node("Identity", normal(1), opset=newest))
        except ORT_REFUSALS:
            continue
        return range(7, newest + 1)
    raise AssertionError("ONNX Runtime loads no opset")


def with_constant_inputs(model, feeds):
    """The same computation, left wholly to constant folding."""
    folded = copy.deepcopy(model)
    del folded.graph.input[:]
    folded.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in feeds.items())
    return folded, {}


def generate(seed):
    """A model and its feeds."""
    g = Draft(seed, opsets()[seed % len(opsets())])
    wanted = g.between(MIN_NODES, MAX_NODES)
    g.input(g.numbers(g.shape()))
    while len(g.nodes) < wanted:
        g.attempt(g.one_of(*_STEPS), MAX_NODES)

    read = {name for node in g.nodes for name in node.input}
    # A few results are left dead, and a few that are read are returned too, which stops fusions.
    outputs = [v for v in g.results[:-1] if g.chance(0.07 if v.name in read else 0.95)]
    outputs.append(g.results[-1])
    outputs += [g.one_of(*given) for given in (g.inputs, g.weights) if given and g.chance(0.15)]
    infos = [v.info() for v in dict.fromkeys(g.random.sample(outputs, len(outputs)))]
    return g.model(g.nodes, g.inputs, infos, g.constants), {v.name: v.data for v in g.inputs}


def generate_for_training(seed):
    """A model whose output is "loss", a random sum of some of its results, and its feeds."""
    g = Draft(seed, opsets()[seed % len(opsets())])
    wanted = g.between(MIN_NODES, MAX_NODES)
    g.attempt(training_steps.weighted_input, MAX_NODES)
    while len(g.nodes) < wanted:
        step = g.one_of(*training_steps.STEPS if g.chance(0.3) else _STEPS)
        g.attempt(training_steps.if_differentiable(step), MAX_NODES)

    read = {name for node in g.nodes for name in node.input}
    terms = [v for v in g.results[:-1] if g.chance(0.05 if v.name in read else 0.7)]
    # This weight always gets a gradient, and a model in which none does is refused.
    terms += [g.results[-1], g.const(g.numbers((2, 2)), F32)]
    nodes, sums = list(g.nodes), []
    for term in (v for v in terms if v.data.size):
        name, mix = term.name, g.input(g.numbers(term.shape) / np.float32(term.data.size))
        lines = [
            f"{name}_real = Cast<to = 1>({name})",
            f"{name}_mixed = Mul({name}_real, {mix.name})",
            f"{name}_sum = ReduceSum<keepdims = 0>({name}_mixed)",
        ]
        nodes += map(onnx.parser.parse_node, lines)
        sums.append(f"{name}_sum")
    nodes.append(onnx.helper.make_node("Sum", sums, ["loss"]))
    loss = onnx.helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, [])
    return g.model(nodes, g.inputs, [loss], g.constants), {v.name: v.data for v in g.inputs}
