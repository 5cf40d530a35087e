"""Read the variables of an exported graph, which PopART updates in place, as state."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.operators import GRAPHCORE
from ipu_bridge.dialect.rewrite import is_used
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.source import Carried


def lift_variables(model: ir.Model) -> dict[str, Carried]:
    """Make each initializer that a CopyVarUpdate overwrites an input, with an output to feed it."""
    graph = model.graph
    state: dict[str, Carried] = {}
    if GRAPHCORE not in model.opset_imports:
        return state
    for node in [n for n in graph if (n.domain, n.op_type) == (GRAPHCORE, "CopyVarUpdate")]:
        variable, update = (*node.inputs, None, None)[:2]
        if not (variable and update and variable.const_value is not None):
            cause = "it must be the one update of an initializer"
            raise CompileError([Problem(node.name or "", node.op_type, cause, "Use state=.")])
        name = variable.name or ""
        copy = ir.node("Identity", [update], name=node.name)
        copy.outputs[0].name = f"{name}/next"
        state[name] = Carried(f"{name}/next", variable.const_value.numpy())
        graph.insert_before(node, copy)
        for result in (value for value in node.outputs if is_used(value)):
            graph.insert_before(node, alias := ir.node("Identity", [update]))
            result.replace_all_uses_with(alias.outputs[0], replace_graph_outputs=True)
            alias.outputs[0].name = result.name
        graph.remove(node, safe=True)
        del graph.initializers[name]
        variable.const_value = None
        graph.inputs.append(variable)
        graph.outputs.append(copy.outputs[0])
    return state
