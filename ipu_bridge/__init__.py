"""Run, train and serve ONNX, Paddle and PyTorch models on Graphcore IPUs or a simulator.

`compile` makes a model to call, `Generator` generates text, `Trainer` trains, `plan` estimates
memory and speed, and `connect` calls a server. `ipu_bridge.compat` runs programs written for ONNX
Runtime, Paddle Inference or PopTorch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ipu_bridge.base import forks as _forks
from ipu_bridge.base import logs as _logs
from ipu_bridge.errors import (
    CompileError,
    DeviceError,
    Error,
    FileError,
    InputError,
    InternalError,
    OptionError,
    RemoteError,
    TrainingError,
)

if TYPE_CHECKING:
    from ipu_bridge.api.compiling import compile, load
    from ipu_bridge.api.model import Model
    from ipu_bridge.api.planning import plan
    from ipu_bridge.autodiff.optimizers import LAMB, SGD, Adam, AdamW, RMSprop
    from ipu_bridge.frontends.preprocess import Preprocess
    from ipu_bridge.generation.generator import Generator
    from ipu_bridge.lowering.user_operators import operator
    from ipu_bridge.serving.client import connect
    from ipu_bridge.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "CompileError",
    "DeviceError",
    "Error",
    "FileError",
    "Generator",
    "InputError",
    "InternalError",
    "Model",
    "OptionError",
    "Preprocess",
    "RMSprop",
    "RemoteError",
    "Trainer",
    "TrainingError",
    "compile",
    "connect",
    "load",
    "operator",
    "plan",
]

# Loaded on first use: onnx and its companions take a second, which `--help` should not pay.
_HOMES = {
    **dict.fromkeys(["SGD", "Adam", "AdamW", "RMSprop", "LAMB"], "autodiff.optimizers"),
    **dict.fromkeys(["compile", "load"], "api.compiling"),
    "Generator": "generation.generator",
    "Model": "api.model",
    "Preprocess": "frontends.preprocess",
    "Trainer": "training.trainer",
    "connect": "serving.client",
    "operator": "lowering.user_operators",
    "plan": "api.planning",
}

_forks.let_children_exit()
_logs.escape_logged_names()


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
