"""The cut that is advised for each form of suppression can be followed."""

import ast
import re

import numpy as np
import pytest
from onnx_ir import to_proto

import ipu_bridge
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.program import Block, Operation, Program, tensor_type


def detector(op_type, boxes, scores, **attrs):
    shapes = {"a": boxes, "b": scores, "boxes": boxes, "scores": scores, "found": (-1, 6)}
    operations = [
        Operation("relu", ["a"], ["boxes"], {}, "first"),
        Operation("relu", ["b"], ["scores"], {}, "second"),
        Operation(op_type, ["boxes", "scores", None], ["found"], attrs, "suppression"),
    ]
    types = {name: tensor_type("float32", shape) for name, shape in shapes.items()}
    return Program(Block(["a", "b"], operations, ["found"]), types, output_names=["found"])


@pytest.mark.parametrize(
    ("op_type", "boxes", "scores", "attrs", "cause"),
    [
        ("multiclass_nms3", (2, 5, 4), (2, 3, 5), {"nms_top_k": 4, "keep_top_k": 3}, "static"),
        ("multiclass_nms3", (2, 5, 8), (2, 3, 5), {}, "polygons"),
        ("multiclass_nms3", (5, 3, 4), (5, 3), {}, "each class"),
        ("multiclass_nms3", (2, 5, 4), (2, 3, 5), {"normalized": False}, "whole pixels"),
        ("multiclass_nms3", (2, 5, 4), (2, 3, 5), {"nms_eta": 0.9, "nms_threshold": 0.7}, "adapts"),
        ("matrix_nms", (2, 5, 4), (2, 3, 5), {"use_gaussian": True}, "this form"),
    ],
)
def test_the_advised_cut_is_the_operands(op_type, boxes, scores, attrs, cause):
    program = detector(op_type, boxes, scores, **attrs)
    with pytest.raises(ipu_bridge.CompileError, match=cause) as caught:
        ipu_bridge.compile(to_proto(convert(program, {})))
    (problem,) = caught.value.problems
    cut = ast.literal_eval(re.search(r"outputs=(\[.*\])", problem.way_out)[1])
    assert sorted(cut) == ["boxes", "scores"]
    feeds = {"a": np.ones(boxes, np.float32), "b": np.ones(scores, np.float32)}
    assert list(ipu_bridge.compile(to_proto(convert(program, {}, cut))).run(feeds)) == cut
