"""Read one line of text with a PP-OCR recognition model. Needs Pillow, but not Paddle.

    python examples/read_text.py MODEL_FOLDER CHARACTERS.txt LINE.png

The folder holds a v3 or later model, such as ch_PP-OCRv4_rec_infer. The character list is the one
that it was trained with (ppocr_keys_v1.txt for that model).
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import ipu_bridge

HEIGHT = 48


def pixels(path: Path) -> np.ndarray:
    """One BGR image in -1..1, as the model was trained on."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    width = max(HEIGHT, round(image.width * HEIGHT / image.height))
    bgr = np.asarray(image.resize((width, HEIGHT)), np.float32)[..., 2::-1]
    return (bgr / 127.5 - 1).transpose(2, 0, 1)[None]


def read(folder: Path, characters: Path, image: Path) -> str:
    alphabet = ["", *characters.read_text("utf-8-sig").removesuffix("\n").split("\n"), " "]
    scores = ipu_bridge.compile(folder, precision="fp16")(pixels(image))[0]
    if scores.shape[1:] != (len(alphabet),):
        raise ValueError(f"The model's scores {scores.shape} do not fit {characters}.")
    # CTC: a character lasts for several steps, and class 0 separates real repeats.
    return "".join(alphabet[index] for index, _ in itertools.groupby(scores.argmax(-1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "characters", "image"):
        parser.add_argument(name, type=Path)
    try:
        print(read(**vars(parser.parse_args())))
    except (ipu_bridge.Error, OSError, ValueError) as error:
        sys.exit(str(error))
