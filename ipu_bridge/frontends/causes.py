"""Say in one line why a framework, or the user's code under it, failed."""

from __future__ import annotations

import re
import sysconfig
import traceback
from pathlib import Path

_MOST_CHARACTERS = 400
_MACHINERY = {"ipu_bridge", "onnx_ir", "onnxscript", "numpy", "paddle", "torch"}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Paddle's export replaces an error by a report, which quotes the user's frames and then the error.
_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_QUOTED_ERROR = re.compile(r"^\s*(\w*(?:Error|Exception|NotMet)\w*): ?(.*)", re.M | re.S)


def cause_of(error: BaseException) -> str:
    """The first error of a chain and the user's line, without the pages of advice around them."""
    frames: list[tuple[str, int | None]] = []
    while True:
        frames += [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        if not isinstance(error.__cause__, Exception):
            break
        error = error.__cause__
    kind, text = type(error).__name__, _COLOUR.sub("", str(error)).strip()
    if text.startswith("In transformed code") and (quoted := _QUOTED_ERROR.search(text)):
        frames += [(file, int(line)) for file, line in _QUOTED_FRAME.findall(text)]
        kind, text = quoted.groups()
    text = text.rpartition("Error Message Summary:")[2].strip("-\n ")
    paragraph = " ".join(re.split(r"\n\s*\n", text)[0].split())[:_MOST_CHARACTERS].rstrip(".")
    cause = f"{kind}: {paragraph}" if paragraph else kind
    own = [(Path(file), line) for file, line in frames if _is_the_users(Path(file))]
    return f"{cause}; at {own[-1][0].name}:{own[-1][1]}" if own else cause


def _is_the_users(file: Path) -> bool:
    if not file.is_file() or file.is_relative_to(Path(__file__).parents[1]):
        return False
    if "site-packages" in file.parts:
        return file.parts[file.parts.index("site-packages") + 1] not in _MACHINERY
    return not file.is_relative_to(sysconfig.get_path("stdlib"))
