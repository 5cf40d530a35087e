"""Our options, as they reach an adapter from a program or from the environment."""

from __future__ import annotations

import fnmatch
import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

from ipu_bridge.api.compiling import compile
from ipu_bridge.errors import OptionError

VARIABLE = "IPU_BRIDGE_OPTIONS"
KEYWORDS = frozenset(inspect.signature(compile).parameters) - {"source"}


def checked(options: Any, where: str) -> dict[str, Any]:
    """A copy of the options, if each is a keyword of `compile`."""
    if not isinstance(options, Mapping):
        raise OptionError(f"{where} must hold options by name; got {options!r}.")
    for name in options.keys() - KEYWORDS:
        raise OptionError(f"{where}: {name!r} is not an argument of ipu_bridge.compile.")
    return dict(options)


def from_environment(path: str) -> dict[str, Any]:
    """The options for every model, and over them those whose pattern matches this model's path."""
    try:
        given = json.loads(os.environ.get(VARIABLE) or "{}")
    except ValueError as error:
        raise OptionError(f"{VARIABLE} is not JSON: {error}.") from None
    by_pattern = given.pop("models", {}) if isinstance(given, dict) else {}
    options = checked(given, VARIABLE)
    if not isinstance(by_pattern, dict):
        raise OptionError(f'{VARIABLE}: "models" must be like {{"*det*": {{"batch_size": 1}}}}.')
    for pattern, own in by_pattern.items():
        more = checked(own, f"{VARIABLE}, for {pattern!r}")
        if fnmatch.fnmatch(path, pattern) or fnmatch.fnmatch(path, f"*/{pattern}"):
            options |= more
    return options
