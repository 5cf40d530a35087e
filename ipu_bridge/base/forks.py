"""What a forked child does with the objects that it inherits.

A child has none of its parent's other threads. A lock that one of them held stays locked, and a
destructor that joins them waits for ever.
"""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_T = TypeVar("_T")
_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_never_freed: weakref.WeakSet[Any] = weakref.WeakSet()


def in_forked_child(owner: _T, action: Callable[[_T], None]) -> None:
    """Have each child call `action(owner)` first. The action must not refer to its owner."""
    _actions[owner] = action


def never_free_in_child(owner: object) -> None:
    """For the owner of native threads or of a device, which only the parent can give up."""
    _never_freed.add(owner)


def let_children_exit() -> None:
    """ONNX Runtime starts a telemetry thread when imported, for which a child would wait at exit.

    The thread is turned off. If it is too late for that, children skip the exit handlers of native
    libraries, which come after all of Python's own.
    """
    if "onnxruntime" not in sys.modules:
        os.environ.setdefault(_NO_TELEMETRY, "1")
    if os.environ.get(_NO_TELEMETRY) != "1" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))


def _after_fork() -> None:
    for owner in list(_never_freed):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a global would be freed at exit
    for owner, action in list(_actions.items()):
        action(owner)


os.register_at_fork(after_in_child=_after_fork)
