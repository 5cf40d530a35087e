"""Tell what a path holds: the one model in a folder, or a file of a format that we do not read."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ipu_bridge.base.files import checked_size
from ipu_bridge.errors import FileError
from ipu_bridge.frontends.paddle.location import holds_program, programs_by_content, programs_in

MODEL_SUFFIXES = (".onnx", ".tmdl", ".ipub")
_HEAD_BYTES = 512
_MOST_FILES_NAMED = 20


class Format(NamedTuple):
    name: str
    way_out: str  # for a user who gave it as a model


_GIVE_A_MODEL = "Give an ONNX, Paddle or TinyMaix model."
_FROM_TORCH = "Load it in PyTorch, and give the module to ipu_bridge.compile or export it to ONNX."
_TO_ONNX = "Convert it to ONNX."
_TORCH = Format("a PyTorch file", _FROM_TORCH)
_ZIP = Format("a ZIP archive", "Unpack it, and give the model inside.")
_TEXT = Format("a text file", _GIVE_A_MODEL)


def _compressed(tool: str) -> Format:
    return Format(f"a file compressed with {tool}", "Decompress it first.")


def _onnx_as_text(form: str) -> Format:
    way_out = f"Make it binary: onnx.save(onnx.load(PATH, format={form!r}), 'model.onnx')."
    return Format("ONNX in text form", way_out)


# Patterns for a file's first bytes. The first that matches counts.
_BY_HEAD = {
    rb"PK\x03\x04": _ZIP,
    rb"\x1f\x8b": _compressed("gzip"),
    rb"BZh[1-9]": _compressed("bzip2"),
    rb"\xfd7zXZ": _compressed("xz"),
    rb"\x28\xb5\x2f\xfd": _compressed("zstd"),
    rb"7z\xbc\xaf": _compressed("7-Zip"),
    rb".{257}ustar(\x0000|  \x00)": Format("a tar archive", _ZIP.way_out),
    rb'.{4}\x00{4}\{\s*"': Format(
        "a safetensors file, which has weights but no graph",
        "Load them into the torch or Paddle model, and give that to ipu_bridge.compile.",
    ),
    rb"\x80[\x02-\x05].{0,9}\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,  # its magic number, before 1.6
    rb"\x80[\x02-\x05]": Format(
        "a Python pickle",
        "Load it in its framework, and give the model to ipu_bridge.compile or export it to ONNX.",
    ),
    rb"\x93NUMPY": Format("a NumPy array", _GIVE_A_MODEL),
    rb"\x89HDF": Format("an HDF5 file, as Keras writes", _TO_ONNX),
    rb"GGUF": Format("a GGUF file", "Export the model that it was made from to ONNX."),
    rb".{4}TFL3": Format("a TensorFlow Lite model", _TO_ONNX),
    rb".{4}ORTM": Format("in ONNX Runtime's own format", "Give the .onnx that it was made from."),
    rb"MAIX": Format("a TinyMaix model", "Rename it to end in .tmdl."),
    rb"\x89PNG|\xff\xd8\xff": Format("an image", _GIVE_A_MODEL),
    rb"(\xef\xbb\xbf)?\s*<\s*ir_version\s*:": _onnx_as_text("onnxtxt"),
    rb"(\xef\xbb\xbf)?\s*ir_version\s*:": _onnx_as_text("textproto"),
    rb'(\xef\xbb\xbf)?\s*\{\s*"ir_?[vV]ersion"': _onnx_as_text("json"),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": Format(
        "a web page", "Download the file itself, and not the page that shows it."
    ),
    rb"[^\x00-\x08\x0e-\x1f]+\Z": _TEXT,
}
# Patterns for the name of a member of a ZIP archive.
_BY_MEMBER = {
    r"weights\.bin": Format("an .ipub file", "Rename it so, and open it with ipu_bridge.load."),
    r"[^/]+/(data\.pkl|archive_format)": _TORCH,
    r"model\.weights\.h5": Format("a Keras model", _TO_ONNX),
    r"[^/]+\.npy": Format("an archive of NumPy arrays", _GIVE_A_MODEL),
}


def model_path(path: Path, suffixes: Collection[str] = MODEL_SUFFIXES) -> Path:
    """The one model in a folder, or any other path as it is.

    A Paddle model is a folder's own model, whatever has been converted from it beside it.
    """
    try:
        if not path.is_dir():
            return path
        files = sorted(p for p in path.iterdir() if not p.name.startswith(".") and p.is_file())
        others = [file for file in files if file.suffix.lower() in suffixes]
        programs = programs_in(path) if ".onnx" in suffixes else []
        if ".onnx" in suffixes and not programs + others:
            programs = programs_by_content(path)
    except OSError as error:
        raise FileError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    if len(programs) == 1 or len(programs + others) == 1:
        return (programs + others)[0]
    if programs or others:
        names = ", ".join(file.name for file in (programs + others)[:_MOST_FILES_NAMED])
        raise FileError(f"The folder {path} holds several models: {names}. Give the path of one.")
    message = f"The folder {path} holds no {', '.join(suffixes)} file"
    message += ", and no Paddle program." if ".onnx" in suffixes else "."
    for file in files[:_MOST_FILES_NAMED]:
        if (found := format_of(file)) and found.way_out != _GIVE_A_MODEL:
            raise FileError(f"{message} {file.name} is {found.name}. {found.way_out}")
    raise FileError(message)


def holds_model(folder: Path) -> bool:
    """Whether the folder has at least one file that `model_path` would consider."""
    has_own = any(path.suffix.lower() in MODEL_SUFFIXES for path in folder.iterdir())
    return has_own or bool(programs_in(folder) or programs_by_content(folder))


def refuse_other_formats(path: Path, expected: str) -> None:
    """Name a file that is plainly not of the `expected` kind. Its suffix does not count."""
    checked_size(path, "the model")
    found = format_of(path)
    is_json = path.suffix == ".json" or holds_program(path)  # Paddle 3's programs are text
    if found and not (found is _TEXT and is_json):
        raise FileError(f"{path} is not {expected}: it is {found.name}. {found.way_out}")


def format_of(path: Path) -> Format | None:
    """None for binary ONNX and Paddle files, which have no signature, and for unknown ones."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    found = next((f for pattern, f in _BY_HEAD.items() if re.match(pattern, head, re.S)), None)
    return _zip_format(path) if found is _ZIP else found


def _zip_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return Format("a damaged ZIP archive", "Copy or download it again.")
    for pattern, found in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return found
    return _ZIP
