"""What capturing a live Paddle layer and a live torch module have in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.base.options import as_shape
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import OptionError


def named_examples(
    forward: Callable[..., Any], example_inputs: Any, input_shapes: Any
) -> dict[str, NDArray[Any]]:
    """Copies of the examples by input name, in the order of `forward`'s parameters."""
    parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if example_inputs is None:
        if not input_shapes or not isinstance(input_shapes, Mapping):
            raise OptionError("A live model needs example_inputs, or input_shapes by name.")
        rng = np.random.default_rng(0)
        example_inputs = {
            name: rng.random(as_shape(name, shape), np.float32)
            for name, shape in input_shapes.items()
        }
    elif not isinstance(example_inputs, Mapping):
        tensors = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
        names += [f"input_{index}" for index in range(len(names), len(tensors))]
        example_inputs = dict(zip(names, tensors, strict=False))
    order = list(example_inputs)
    if set(order) <= set(names):  # otherwise the names are the user's own, for the first parameters
        order.sort(key=names.index)
    return {name: np.array(to_iarray(example_inputs[name]).numpy()) for name in order}


def split_arguments(
    forward: Callable[..., Any], examples: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Positional as far as possible; by keyword after a parameter that is left out."""
    parameters = inspect.signature(forward).parameters
    positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
    count = len(examples)
    if examples.keys() <= parameters.keys():
        count = sum(name == given for name, given in zip(positional, examples, strict=False))
    items = list(examples.items())
    return [value for _, value in items[:count]], dict(items[count:])


def last_line(error: Exception) -> str:
    """Frameworks wrap a cause in pages of advice."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "Error" in line] or lines[:1] or [""]
    return f"{type(error).__name__}: {causes[-1][:400].rstrip('.')}"
