"""Draw the boxes that a detector finds in an image. Needs Pillow, but not Paddle.

    python examples/detect_objects.py MODEL IMAGE.jpg BOXES.png

The model is exported from PaddleDetection with its suppression, in Paddle's format or as ONNX:
PP-YOLOE, PicoDet or Faster R-CNN, say. It takes `image`, and `scale_factor` or `im_shape` too.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import ipu_bridge

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def detect(path: Path, image: Image.Image, size: int, standardize: bool) -> np.ndarray:
    """Rows of class, score, left, top, right and bottom, in the image's own pixels."""
    model = ipu_bridge.compile(path)
    shapes = {spec.name: spec.shape or () for spec in model.signature.inputs}
    if len(shapes.get("image", ())) != 4:
        raise ValueError(f"{path} must take a batch of images named 'image', but has {shapes}.")
    height, width = (side if isinstance(side, int) else size for side in shapes["image"][2:])
    pixels = np.asarray(image.resize((width, height)), np.float32) / 255
    if standardize:
        pixels = (pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION
    offered = {
        "image": pixels.transpose(2, 0, 1),
        "im_shape": [height, width],
        "scale_factor": [height / image.height, width / image.width],
    }
    inputs = {name: np.array([x], np.float32) for name, x in offered.items() if name in shapes}
    for result in model.run(inputs).values():
        if result.shape[1:] == (6,):
            return result
    raise ValueError(f"{path} returns no rows of class, score and box. Export it with NMS.")


def draw(image: Image.Image, label: int, caption: str, box: list[float]) -> None:
    colour = f"hsl({label * 47 % 360}, 90%, 35%)"
    (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
    corner, pen = (max(left, 0) + 2, max(top, 0)), ImageDraw.Draw(image)
    pen.rectangle((left, top, right, bottom), outline=colour, width=2)
    pen.rectangle(pen.textbbox(corner, caption), fill=colour)
    pen.text(corner, caption, fill="white")


def main(options: argparse.Namespace) -> None:
    image = ImageOps.exif_transpose(Image.open(options.image)).convert("RGB")
    names = (
        dict(enumerate(options.labels.read_text("utf-8").splitlines())) if options.labels else {}
    )
    found = detect(options.model, image, options.size, not options.unit_range)
    for label, score, *box in found.tolist():
        if label >= 0 and score >= options.threshold:  # some models mark "nothing" with class -1
            caption = f"{names.get(int(label), int(label))}: {score:.2f}"
            draw(image, int(label), caption, box)
            print(caption, [round(edge) for edge in box])
    image.save(options.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "image", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--labels", type=Path, help="a file with a class's name on each line")
    parser.add_argument("--threshold", type=float, default=0.5, help="the lowest score to draw")
    parser.add_argument("--size", type=int, default=640, help="for a model that takes any size")
    parser.add_argument(
        "--unit-range",
        action="store_true",
        help="give pixels in 0..1, as PP-YOLOE+ needs, and do not standardize them as for ImageNet",
    )
    try:
        main(parser.parse_args())
    except (ipu_bridge.Error, OSError, ValueError) as error:
        sys.exit(str(error))
