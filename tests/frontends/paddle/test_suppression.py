"""Suppression runs on the host without Paddle, and the cut advised instead can be followed."""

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
        Operation(op_type, ["boxes", "scores"], ["found", "indices"], attrs, "suppression"),
    ]
    types = {name: tensor_type("float32", shape) for name, shape in shapes.items()}
    return Program(Block(["a", "b"], operations, ["found"]), types, output_names=["found"])


@pytest.mark.parametrize(
    ("op_type", "boxes", "scores", "attrs", "cause"),
    [
        (
            "multiclass_nms3",
            (2, 5, 4),
            (2, 3, 5),
            {"nms_top_k": 4, "keep_top_k": 3},
            "depends on the data",
        ),
        ("multiclass_nms3", (2, 5, 8), (2, 3, 5), {}, "polygons"),
        ("multiclass_nms3", (5, 3, 4), (5, 3), {}, "rois_num"),
        ("matrix_nms", (2, 5, 4), (2, 3, 5), {"use_gaussian": True}, "depends on the data"),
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


@pytest.mark.uses_host
@pytest.mark.parametrize("op_type", ["multiclass_nms3", "matrix_nms"])
def test_one_file_serves_any_batch_and_any_number_of_boxes(op_type):
    attrs = {"score_threshold": 0.1, "background_label": -1}
    program = detector(op_type, (-1, -1, 4), (-1, 1, -1), **attrs)
    model = ipu_bridge.compile(to_proto(convert(program, {})))
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 7]]])
    scores = np.float32([[[0.5, 0.75, 0.25]]])
    rows = [[0, 0.75, 0, 0, 2, 2], [0, 0.25, 5, 5, 6, 7]]
    for batch in (1, 3):
        feeds = {"a": boxes.repeat(batch, 0), "b": scores.repeat(batch, 0)}
        assert model.run(feeds)["found"].tolist() == rows * batch
    assert model.run({"a": boxes[:, 2:], "b": scores[..., 2:]})["found"].tolist() == rows[1:]
    assert model.run({"a": boxes, "b": -scores})["found"].shape == (0, 6)
