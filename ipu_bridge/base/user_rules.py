"""The rules that users have declared with `ipu_bridge.operator`, and how their faults are shown."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

PADDLE = "paddle"  # the domain of operators in Paddle programs
_PACKAGE = Path(__file__).parents[1]

# By domain and operator, and then by the first opset that each is for.
USER_RULES: dict[tuple[str, str], dict[int, Callable[..., Any]]] = {}


def find_user_rule(domain: str, op_type: str, opset: int = 1) -> Callable[..., Any] | None:
    versions = USER_RULES.get((domain, op_type), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]


def user_traceback(error: BaseException) -> str:
    """The error as Python prints it, with only the frames of the user's own code."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE) and "importlib" not in frame.filename
    ]
    heading = ["Traceback (most recent call last):\n"] if frames else []
    lines = [*heading, *traceback.format_list(frames), *traceback.format_exception_only(error)]
    return "".join(lines).rstrip()
