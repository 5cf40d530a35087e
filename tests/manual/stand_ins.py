"""Tiny models with known answers, for the example programs that take a model of the user's."""

import onnx
from PIL import Image

_HEADER = '<ir_version: 10, opset_import: ["": 20]>'
# Two boxes in the model's own pixels, of which the second has too low a score.
_DETECTOR = """
detector (float[1, 3, 32, 32] image, float[1, 2] scale_factor) => (float[2, 6] found)
<float[2, 2] labels = {3, 0.75, 1, 0.25}, float[2, 4] boxes = {4, 4, 24, 24, 0, 0, 8, 8},
 int64[4] sides = {1, 0, 1, 0}> {
    scales = Gather<axis=1>(scale_factor, sides)
    scaled = Div(boxes, scales)
    found = Concat<axis=1>(labels, scaled)
}"""
# Its steps read a, a, blank, a, b, provided that the picture is white.
_RECOGNISER = """
recogniser (float[1, 3, 48, width] x) => (float[1, 5, 4] scores)
<float[1, 5, 4] steps = {0,1,0,0, 0,1,0,0, 1,0,0,0, 0,1,0,0, 0,0,1,0}> {
    darkest = ReduceMin<keepdims=0>(x)
    scores = Mul(steps, darkest)
}"""


def write(folder):
    for name, text in {"detector": _DETECTOR, "recogniser": _RECOGNISER}.items():
        onnx.save(onnx.parser.parse_model(_HEADER + text), folder / f"{name}.onnx")
    Image.new("RGB", (64, 32), "white").save(folder / "picture.png")
    (folder / "characters.txt").write_text("a\nb\n")
