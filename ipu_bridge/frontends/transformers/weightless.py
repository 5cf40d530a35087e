"""From a config of transformers, or a model of it on the meta device, to a source for planning."""

from __future__ import annotations

import contextlib
import copy
import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import F32, I64
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.causes import cause_of
from ipu_bridge.frontends.torch.meta_source import MetaSource
from ipu_bridge.frontends.transformers.pretrained import read_config

MAX_LAYERS = 1024
_LARGEST_BUFFER = 2**26  # elements; a larger one is left absent
_INTEGER_INPUTS = ("ids", "mask", "labels", "positions", "position", "bbox")  # how their names end
_log = logging.getLogger("ipu_bridge")


def from_config(config: Any, example_inputs: Any, input_shapes: Any) -> MetaSource:
    """The model that a config or its file describes, in float32."""
    config = read_config(config) if isinstance(config, Path) else copy.deepcopy(config)
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise OptionError(f"The config has {layers} layers, and the limit is {MAX_LAYERS}.")
    if getattr(config, "quantization_config", None):
        _log.warning("The config's quantization_config is left out: the plan is for float weights.")
    kind = _model_class(config)
    try:
        with torch.device("meta"):
            model = kind._from_config(config, dtype=torch.float32)
    except Exception as error:  # each model checks its config in its own way
        raise OptionError(
            f"Cannot make {kind.__name__} from the config ({cause_of(error)})."
        ) from error
    return from_meta(model, example_inputs, input_shapes)


def from_meta(module: Any, example_inputs: Any, input_shapes: Any) -> MetaSource:
    """`module` is a model of transformers, or any module that may hold some."""
    if example_inputs is None and isinstance(module, transformers.PreTrainedModel):
        example_inputs, input_shapes = _examples(module, input_shapes), None
    return MetaSource(module, example_inputs, input_shapes, _computed_buffers(module))


def _model_class(config: Any) -> Any:
    """Without `architectures`, a model that generates text gets that head, and others get none."""
    if config.architectures:
        name = str(config.architectures[0])
        kind = getattr(transformers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise OptionError(
                f"The config's architectures names {name!r}, which is no model of transformers "
                f'{transformers.__version__}. Make the model under torch.device("meta"), and give '
                "that to ipu_bridge.plan."
            )
        return kind
    heads = [transformers.MODEL_MAPPING]
    if getattr(config, "is_encoder_decoder", False):
        heads.insert(0, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
        heads.insert(0, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING)
    elif type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # BERT has a causal one too
        heads.insert(0, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    for head in heads:
        if type(config) in head:
            found = head[type(config)]
            kind = found[0] if isinstance(found, tuple | list) else found
            _log.info("The config has no architectures, so %s is planned.", kind.__name__)
            return kind
    raise OptionError(
        f"Set architectures in the {type(config).__name__} to the model's class name."
    )


def _examples(model: Any, input_shapes: Any) -> dict[str, Any]:
    """Inputs of these shapes. Their names tell which are integers."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [model.main_input_name]
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in names:
        needed.append("decoder_input_ids")
    given = input_shapes if isinstance(input_shapes, Mapping) else {}
    unknown = [name for name in given if name not in names]
    if not given or unknown:
        shapes = {name: _usual_shape(model.config, name) for name in needed}
        flags = " ".join(f"--shape {n}={','.join(map(str, s))}" for n, s in shapes.items())
        fault = f"has no input {unknown[0]!r}" if unknown else "needs the shapes of its inputs"
        raise OptionError(
            f"{type(model).__name__} {fault}. Give them as in input_shapes={shapes} ({flags}), or "
            f"give example_inputs. Its forward takes {names}."
        )
    return {
        name: np.ones(as_shape(name, shape), I64 if name.endswith(_INTEGER_INPUTS) else F32)
        for name, shape in given.items()
    }


def _usual_shape(config: Any, name: str) -> tuple[int, ...]:
    if name == "pixel_values":
        side = getattr(config, "image_size", None)
        side = side if isinstance(side, int) else 224
        return 1, getattr(config, "num_channels", 3), side, side
    if name == "input_features":
        return 1, getattr(config, "num_mel_bins", 80), 3000
    return 1, 16000 if name == "input_values" else 128


def _computed_buffers(module: Any) -> dict[int, Any]:
    """The values of the meta buffers that no checkpoint holds, by `id`.

    Rotary frequencies, positions and masks decide what folds. transformers computes them again
    after loading, and is asked to do so here on a twin, which leaves the user's model alone.
    """
    if not isinstance(module, transformers.PreTrainedModel):
        return {key: x for part in module.children() for key, x in _computed_buffers(part).items()}
    own = dict(module.named_buffers(remove_duplicate=False))
    found: dict[int, Any] = {}
    # A model of the user's may need more than a config. Its buffers then stay absent.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            twin = type(module)(copy.deepcopy(module.config))
        with torch.device("cpu"):
            for key, data in _initialized(twin, twin, "").items():
                if key in own and own[key].is_meta and own[key].shape == data.shape:
                    found[id(own[key])] = data.to(own[key].dtype)
    return found


def _initialized(model: Any, part: Any, prefix: str) -> dict[str, Any]:
    """`model` is the innermost model of transformers around `part`."""
    model = part if isinstance(part, transformers.PreTrainedModel) else model
    buffers = {
        name: buffer
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False)
        if name in part._non_persistent_buffers_set and buffer.numel() <= _LARGEST_BUFFER
    }

    def initialized_over(fill: int) -> dict[str, Any]:
        part._buffers.update(
            {n: torch.full_like(x, fill, device="cpu") for n, x in buffers.items()}
        )
        model._init_weights(part)
        return {name: part._buffers[name] for name in buffers}

    found = {}
    if buffers:  # one that the model does not compute keeps the fill, or is random
        first, second = initialized_over(0), initialized_over(1)
        found = {prefix + name: x for name, x in first.items() if torch.equal(x, second[name])}
    for name, child in part.named_children():
        found |= _initialized(model, child, f"{prefix}{name}.")
    return found
