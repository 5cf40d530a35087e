"""The outputs that a request asks for: tensors, or their highest-scoring classes."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping

import numpy as np

from ipu_bridge.base.dtypes import BOOL, Array
from ipu_bridge.errors import InputError
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.inference.descriptions import max_batch_size
from ipu_bridge.serving.inference.parameters import check_parameters, class_count
from ipu_bridge.serving.inference.tensors import about, spec_for
from ipu_bridge.serving.limits import JSON_VALUE_BYTES

Wanted = Mapping[str, int]  # for each output, how many classes; 0 for the tensor itself
CLASS_BYTES = 128  # what one "score:index" takes, as a Python string and then in the message


def requested(endpoint: Endpoint, entries: Iterable[tuple[str, Mapping[str, object]]]) -> Wanted:
    """Each entry is a name and its parameters. To name no output is to ask for all."""
    wanted: dict[str, int] = {}
    for name, parameters in entries:
        spec_for("output", name, endpoint.outputs, wanted)
        with about(f"The output {name!r}"):
            check_parameters(parameters)
            wanted[name] = class_count(parameters)
    return wanted or dict.fromkeys(endpoint.outputs, 0)


def answer_bytes(
    endpoint: Endpoint, results: Mapping[str, Array], wanted: Wanted, as_json: Container[str] = ()
) -> int:
    """What the answer will take, to check against the limit before `selected` makes any of it."""
    size = 0
    for name, classes in wanted.items():
        array = results[name]
        if classes:
            *rows, scores = _scores_shape(endpoint, array)
            size += math.prod(rows) * min(classes, scores) * CLASS_BYTES
        else:
            size += array.size * JSON_VALUE_BYTES if name in as_json else array.nbytes
    return size


def selected(endpoint: Endpoint, results: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    """The answer's tensors. Classes are arrays of `str`. Any thread may call it."""
    tensors = {}
    for name, classes in wanted.items():
        array = results[name]
        if classes and array.dtype == BOOL:
            raise InputError(f"The output {name!r} is BOOL, so it has no scores to classify by.")
        if classes:
            array = _top_classes(array.reshape(_scores_shape(endpoint, array)), classes)
        tensors[name] = array
    return tensors


def _scores_shape(endpoint: Endpoint, array: Array) -> tuple[int, ...]:
    """As in Triton, all the axes but the batch axis, if the model has one, are one list."""
    if array.ndim and max_batch_size(endpoint):
        return len(array), math.prod(array.shape[1:])
    return (array.size,)


def _top_classes(scores: Array, count: int) -> Array:
    """The highest along the last axis, as "score:index". Ties keep their order; NaN is last."""
    is_integer = scores.dtype.kind in "iu"
    if not is_integer:
        scores = scores.astype(np.promote_types(scores.dtype, np.float32), copy=False)
    # Minus would wrap the least integer round; inverting the bits reverses every integer's order.
    indices = np.argsort(~scores if is_integer else -scores, kind="stable")[..., :count]
    best = np.take_along_axis(scores, indices, -1)
    form = "{}:{}" if is_integer else "{:f}:{}"
    texts = list(map(form.format, best.ravel().tolist(), indices.ravel().tolist()))
    return np.array(texts, object).reshape(indices.shape)
