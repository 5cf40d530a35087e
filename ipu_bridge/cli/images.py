"""Image files as a model's input."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.base.files import checked_size
from ipu_bridge.errors import FileError, OptionError, printable

if TYPE_CHECKING:
    from ipu_bridge.interface.signature import TensorSpec

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_images(paths: Sequence[Path], spec: TensorSpec) -> NDArray[Any]:
    """A row for each image, in the input's layout and resized to it."""
    if spec.dtype != np.uint8:
        raise OptionError(
            f"An image is bytes, but the input is {spec}. Say how to convert it, such as with "
            "--preprocess 0..1"
        )
    sizes = list((spec.shape or ())[1:])
    first = len(sizes) == 3 and sizes[0] in _MODES and sizes[2] not in _MODES
    channels = 1 if len(sizes) == 2 else sizes.pop(0 if first else -1) if sizes else None
    if len(sizes) != 2 or channels not in _MODES:
        raise OptionError(f"The input {spec} is not a batch of images with 1, 3 or 4 channels.")
    images = [_pixels(path, _MODES[int(channels)], *sizes) for path in paths]
    if len({image.shape for image in images}) > 1:
        raise OptionError("The images differ in size. Give one with --shape.")
    batch = np.stack(images)
    if len(spec.shape or ()) == 3:
        return batch
    batch = batch.reshape(*batch.shape[:3], -1)
    return batch.transpose(0, 3, 1, 2) if first else batch


def _pixels(path: Path, mode: str, height: Any, width: Any) -> NDArray[Any]:
    from PIL import Image, ImageOps

    checked_size(path, "the image")
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"Cannot read the image {path}: {error}") from None
    if image.mode.startswith(("I", "F")):  # a plain conversion would clip or truncate these
        has_16_bits = image.mode.startswith("I;16") or opened.format != "TIFF"
        image = Image.fromarray(_as_bytes(np.asarray(image), has_16_bits, path))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = tuple(
        n if isinstance(n, int) else own for n, own in zip((width, height), image.size, strict=True)
    )
    if size != image.size:
        print(f"Resizing {printable(str(path))} to {size[0]}x{size[1]}.", file=sys.stderr)
    return np.asarray(image.convert(mode).resize((size[0], size[1])))


def _as_bytes(pixels: NDArray[Any], has_16_bits: bool, path: Path) -> NDArray[np.uint8]:
    """Floats and wide integers do not say which value is white, so their range must show it."""
    is_float = pixels.dtype.kind == "f"
    if has_16_bits and not is_float:
        return (pixels >> 8).clip(0, 255).astype(np.uint8)
    low, high = pixels.min(), pixels.max()
    whites = (1, 255) if is_float else (255, 65535)
    white = next((white for white in whites if low >= 0 and high <= white), None)
    if white is None:
        raise FileError(
            f"The image {path} has {pixels.dtype} values from {low:g} to {high:g}. Scale them to "
            f"0..{whites[0]}, or give the input as an .npy."
        )
    print(f"Reading {printable(str(path))} with {white} as white.", file=sys.stderr)
    return np.rint(pixels * (255 / white)).astype(np.uint8)
