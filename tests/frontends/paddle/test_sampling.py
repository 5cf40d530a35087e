import pytest

import ipu_bridge
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.program import Block, Operation, Program, tensor_type

ROI_ATTRS = {"pooled_height": 2, "pooled_width": 2, "spatial_scale": 1.0}


def convert_one(op_type, operands, attrs, **shapes):
    types = {name: tensor_type("float32", shape) for name, shape in shapes.items()}
    operation = Operation(op_type, operands, ["y"], attrs, "node")
    block = Block(list(filter(None, operands)), [operation], ["y"])
    return convert(Program(block, types, output_names=["y"]), {})


def test_a_flat_grid_that_paddle_recorded_as_a_volume_is_refused():
    shapes = {"theta": (2, 2, 3), "shape": (4,), "y": (2, -1, -1, -1, 3)}
    with pytest.raises(ipu_bridge.CompileError, match="out_shape as a list"):
        convert_one("affine_grid", ["theta", "shape"], {}, **shapes)


@pytest.mark.parametrize("op_type", ["roi_align", "roi_pool"])
def test_boxes_without_counts_need_a_single_image(op_type):
    node = op_type, ["x", "boxes", None], ROI_ATTRS
    convert_one(*node, x=(1, 2, 5, 5), boxes=(3, 4))
    with pytest.raises(ipu_bridge.CompileError, match="boxes_num"):
        convert_one(*node, x=(2, 2, 5, 5), boxes=(3, 4))
