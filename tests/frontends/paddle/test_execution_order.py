"""Legacy branches share their bodies; converting them must not take exponential time."""

import numpy as np
import pytest

from ipu_bridge import CompileError
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.legacy_control_flow import Branches
from ipu_bridge.frontends.paddle.program import MAX_NESTING, Block, Operation, Program, TensorType


def nested(depth, selects):
    """Each level selects twice from one body. With `selects` 1, only the first is read."""
    operations = [Operation("relu", ["x"], ["y"], {}, "relu")]
    for _ in range(depth):
        body, operations = Block([], operations, []), []
        branches = Branches(operations)
        branches.conditional("if", "c", ["y"], body)
        for result in "ab":
            branches.select(result, "c", "x", "y", result)
            operations.append(Operation("relu", [result], [result], {}, "relu"))
        operations.append(Operation("add", ["a", "ab"[selects - 1]], ["y"], {}, "add"))
    types = {name: TensorType(np.dtype("float32"), (2,)) for name in "xyab"}
    types["c"] = TensorType(np.dtype("bool"), ())
    return Program(Block(["x", "c"], operations, ["y"]), types, output_names=["y"])


def test_bodies_that_nothing_reads_cost_nothing():
    graph = convert(nested(MAX_NESTING, 1), {}).graph
    assert sum(node.op_type == "If" for node in graph.all_nodes()) == MAX_NESTING


def test_exponentially_many_operations_are_refused():
    with pytest.raises(CompileError, match="limit of 200,000 operations"):
        convert(nested(MAX_NESTING, 2), {})
