import numpy as np
import paddle

from . import LEGACY, case, floats

BOXES = np.sort(floats(3, 30, 2, 2, low=0, high=1), axis=2).reshape(3, 30, 4)
BOXES[:, :3] = BOXES[:, 3:6][..., [2, 1, 0, 3]]  # inverted
SCORES = floats(3, 4, 30, low=0, high=1).round(1)  # with ties
SCORES[1] = 0  # an image with nothing in it
DEFAULTS = {
    "score_threshold": 0.2,
    "nms_top_k": -1,
    "keep_top_k": -1,
    "nms_threshold": 0.3,
    "normalized": True,
    "nms_eta": 1.0,
    "background_label": -1,
}


def multiclass(boxes, scores, **changes):
    attrs = DEFAULTS | changes
    if not LEGACY:
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, *attrs.values())
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
    dtypes = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    results = {slot: helper.create_variable_for_type_inference(d) for slot, d in dtypes.items()}
    inputs = {"BBoxes": boxes, "Scores": scores}
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=results, attrs=attrs)
    return list(results.values())


for name, changes in {
    "all": {},
    "limited": {"nms_top_k": 7, "keep_top_k": 9, "background_label": 1},
    "generous": {"nms_top_k": 1000, "keep_top_k": 100, "nms_threshold": 0.6},
    "none": {"score_threshold": 2.0, "keep_top_k": 5},
}.items():
    case(name, lambda b, s, c=changes: multiclass(b, s, **c), BOXES, SCORES, refused=True)
