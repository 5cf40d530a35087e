"""Import the Python files and modules that `--operators` names."""

from __future__ import annotations

import importlib
import importlib.util
import sys

from ipu_bridge.base.files import as_path, checked_size
from ipu_bridge.base.user_rules import user_traceback
from ipu_bridge.errors import OptionError


def load(given: str) -> None:
    """Importing is all it takes, since `ipu_bridge.operator` declares a rule as it runs."""
    is_file = given.endswith(".py")
    if is_file:
        checked_size(as_path(given), "the operators")
    try:
        if is_file:
            _import_file(given)
        else:
            importlib.import_module(given)
    except Exception as error:  # the user's own code runs here
        raise OptionError(
            f"--operators: cannot import {given}.\n{user_traceback(error)}"
        ) from error


def _import_file(given: str) -> None:
    # The prefix keeps a file such as operator.py from hiding Python's module of that name.
    name = f"_ipu_bridge_operators_{as_path(given).stem}"
    spec = importlib.util.spec_from_file_location(name, given)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
