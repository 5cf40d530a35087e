"""Recognise and open the sources that have no weights: meta modules and configs of transformers."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.files import as_path
from ipu_bridge.dialect.absent import USE_PLAN
from ipu_bridge.errors import Error, FileError, OptionError
from ipu_bridge.frontends.contents import holds_model
from ipu_bridge.frontends.live import is_a, is_torch_model
from ipu_bridge.frontends.source import Source

MAX_CONFIG_BYTES = 2**24


def config_file(given: Any) -> Path | None:
    """The config of transformers that a path names, or that a folder without a model holds."""
    if not isinstance(given, str | os.PathLike):
        return None
    path = as_path(given)
    with contextlib.suppress(OSError, ValueError, RecursionError):
        file = path / "config.json" if path.is_dir() else path
        if file.suffix == ".json" and file.is_file() and file.stat().st_size <= MAX_CONFIG_BYTES:
            text = file.read_bytes()
            content = json.loads(text) if b'"model_type"' in text else None
            if isinstance(content, dict) and "model_type" in content:
                return file if file is path or not holds_model(path) else None
    return None


def open_weightless(
    given: Any, example_inputs: Any, input_shapes: Any, is_allowed: bool
) -> Source | None:
    """None for a source of any other kind."""
    if is_torch_model(given):
        key = _first_meta_tensor(given)
        if key is not None and not is_allowed:
            raise OptionError(
                f"The module's {key!r} is on the meta device, so it has no values. Load the "
                f"weights into memory first. {USE_PLAN}"
            )
        return None if key is None else _from_meta(given, example_inputs, input_shapes)
    file = config_file(given)
    if file is None and not is_a(given, "transformers.configuration_utils", "PretrainedConfig"):
        return None
    if not is_allowed:
        raise (FileError if file else OptionError)(
            f"{file or type(given).__name__} is a config of transformers, which has no weights. "
            f"Load the model with transformers, and give that. {USE_PLAN}"
        )
    return _from_config(file or given, example_inputs, input_shapes)


@rare_collections()
def _from_config(config: Any, example_inputs: Any, input_shapes: Any) -> Source:
    try:
        from ipu_bridge.frontends.transformers.weightless import from_config
    except ImportError as error:
        raise Error(
            f"Planning from a config needs transformers and torch ({error}). Install "
            "ipu-bridge[transformers]."
        ) from None
    return from_config(config, example_inputs, input_shapes)


def _first_meta_tensor(model: Any) -> str | None:
    if is_a(model, "torch.nn", "Module"):
        tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    else:
        tensors = itertools.chain(model.state_dict.items(), model.constants.items())
    return next((key for key, tensor in tensors if getattr(tensor, "is_meta", False)), None)


def _from_meta(module: Any, example_inputs: Any, input_shapes: Any) -> Source:
    if not is_a(module, "torch.nn", "Module"):
        raise OptionError("The program was exported on the meta device. Give the module itself.")
    if "transformers.modeling_utils" in sys.modules:
        from ipu_bridge.frontends.transformers.weightless import from_meta

        return from_meta(module, example_inputs, input_shapes)
    from ipu_bridge.frontends.torch.meta_source import MetaSource

    return MetaSource(module, example_inputs, input_shapes)
