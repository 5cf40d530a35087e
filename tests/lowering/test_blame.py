"""A crash is our bug unless the model has a malformed node."""

import traceback

import numpy as np
import onnx_ir as ir
import pytest

import ipu_bridge
from ipu_bridge.base.options import Options
from ipu_bridge.errors import CompileError, InternalError
from ipu_bridge.lowering import pipeline
from ipu_bridge.lowering.registry import RULES, Rule
from ipu_bridge.lowering.specialize import specialize
from tests.random_graphs.generator import generate
from tests.support import Const, normal, one_node, parse

X = normal(1, 2, 4, 4)
BRANCHING = """g (float[2] x, bool c) => (y) {
    r = Neg(x)
    [choice] y = If(c) <
        then_branch = a () => (float[2] t) { [inner] t = Relu(r) },
        else_branch = b () => (float[2] e) { e = Add(r, w) } > }"""


def buggy(g, *inputs, then_branch=None, else_branch=None):
    return {}["oops"]


def internal_error(model):
    with pytest.raises(InternalError) as caught:
        ipu_bridge.compile(model)
    assert not isinstance(caught.value, CompileError)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "buggy"
    return str(caught.value)


@pytest.mark.parametrize(("op_type", "node"), [("Neg", "r"), ("Relu", "inner"), ("If", "choice")])
def test_a_bug_in_a_rule_is_ours(monkeypatch, op_type, node):
    monkeypatch.setitem(RULES, ("", op_type), [Rule(buggy, 1)])
    message = internal_error(parse(BRANCHING, w=[1.0, 2.0]))
    assert f"test_blame.buggy failed on {op_type} {node!r} (KeyError: 'oops')" in message


def test_a_bug_in_a_pass_is_ours(monkeypatch):
    monkeypatch.setattr(pipeline, "legalize", buggy)
    assert "The pass legalize failed" in internal_error(parse(BRANCHING, w=[1.0, 2.0]))


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs", "cause"),
    [
        ("MatMul", [X], {}, "input size 1"),
        ("Relu", [X, X], {}, "input size 2"),
        ("Mul", [X], {}, "input size 1"),  # its rule accepts this, and a later pass crashes
        ("Less", [None, X], {}, "input 0"),
        ("MaxPool", [X], {}, "kernel_shape"),
        ("Transpose", [X], {"perm": 1.5}, "perm"),
        ("DepthToSpace", [X[0]], {"blocksize": 2}, "4-dimensional"),
        ("InstanceNormalization", [normal(2)] * 3, {}, "at least rank 2"),
        ("CumSum", [X, Const([0, 1])], {}, "2 elements"),
        ("GlobalLpPool", [X], {"p": 0}, "p is 0"),
    ],
)
def test_a_malformed_node_is_the_models_fault(op_type, operands, attrs, cause):
    with pytest.raises(CompileError, match=f"{op_type} 'node': .*{cause}") as caught:
        ipu_bridge.compile(one_node(op_type, *operands, **attrs)[0])
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    ("node", "cause"),
    [("com.microsoft.FusedMatMul(x)", "1 operand"), ("ai.graphcore.Subsample<strides=2>(x)", "2")],
)
def test_an_operator_without_a_schema_is_compared_with_its_rule(node, cause):
    with pytest.raises(CompileError, match=f"malformed: .*{cause}"):
        ipu_bridge.compile(parse(f"g (float[2,2] x) => (y) {{ y = {node} }}"))


@pytest.mark.parametrize("seed", range(20))
def test_valid_nodes_are_not_called_malformed(seed):
    model, feeds = generate(seed)
    shapes = {name: np.shape(data) for name, data in feeds.items()}
    _, _, outputs, _ = specialize(ir.from_proto(model), shapes, {}, Options(), None, strict=True)
    assert [port.name for port in outputs] == [value.name for value in model.graph.output]
