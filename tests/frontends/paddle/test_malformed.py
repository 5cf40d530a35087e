"""A crash in a rule is our bug unless the operation is malformed."""

import numpy as np
import pytest

from ipu_bridge.errors import CompileError, InternalError
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.program import Block, Operation, Program, TensorType
from ipu_bridge.frontends.paddle.registry import RULES

WINDOW = {"strides": [1, 1], "paddings": [0, 0], "dilations": [1, 1], "kernel_sizes": [2, 2]}


def converted(op_type, inputs, attributes, shape=(1, 2, 4, 4), result="y"):
    operation = Operation(op_type, inputs, [result], attributes, "layer")
    types = {"x": TensorType(np.dtype(np.float32), shape)}
    return convert(Program(Block(["x"], [operation], ["y"]), types, output_names=["y"]), {})


def test_a_bug_in_a_rule_is_ours(monkeypatch):
    def buggy(g, x, *, strides, paddings, dilations, kernel_sizes):
        return strides[2]

    monkeypatch.setitem(RULES, "unfold", buggy)
    with pytest.raises(InternalError, match="buggy failed on unfold 'layer'") as caught:
        converted("unfold", ["x"], WINDOW)
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "more", "cause"),
    [
        ("unfold", ["x", "x"], WINDOW, {}, "2 operand"),
        ("unfold", [None], WINDOW, {}, "x cannot be omitted"),
        ("unfold", ["z"], WINDOW, {}, "nothing produces 'z'"),
        ("unfold", ["x"], {}, {}, "missing .*kernel_sizes"),
        ("unfold", ["x"], WINDOW | {"strides": 1.5}, {}, "strides cannot be 1.5"),
        ("unfold", ["x"], WINDOW | {"dilations": [1]}, {}, r"dilations \[1\]"),
        ("pixel_unshuffle", ["x"], {"downscale_factor": 2}, {"shape": (4, 4)}, "needs rank 4"),
        ("transpose", ["x"], {"perm": [2, 1, 0]}, {"shape": (4, 4)}, "perm"),
        ("segment_pool", ["x", "x"], {"pooltype": "MEDIAN"}, {}, "pooltype='MEDIAN'"),
        ("cast", ["x"], {"dtype": "real"}, {}, "dtype 'real'"),
        ("relu", ["x"], {}, {"result": ["y", "z"]}, "not a list of 2"),
    ],
)
def test_a_malformed_operation_is_the_programs_fault(op_type, inputs, attributes, more, cause):
    with pytest.raises(CompileError, match=f"{op_type} 'layer': .*{cause}"):
        converted(op_type, inputs, attributes, **more)
