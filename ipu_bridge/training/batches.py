"""From what a user passes to `step` to the tensors that the device takes."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge._native import IArray
from ipu_bridge.autodiff.losses import CROSS_ENTROPY, Loss
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import InputError
from ipu_bridge.executable.executable import Variant
from ipu_bridge.interface.arguments import in_order
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.convention import Convention
from ipu_bridge.interface.rows import joined_shape, resized
from ipu_bridge.interface.signature import Shapes, TensorSpec

_CLASSES_LAST = "cross_entropy takes the classes from the last axis, where torch takes axis 1."
_log = logging.getLogger("ipu_bridge")


def warn_of_class_axis(logits: ir.Value) -> None:
    """If all axes after the batch are of one size, the labels' shape cannot show a mix-up."""
    sizes = list(logits.shape or ())[1:]
    if len(sizes) > 1 and len(set(sizes)) == 1:
        _log.warning(
            "The logits have the shape %s, and %s If yours are on axis 1, return "
            "logits.movedim(1, -1).",
            logits.shape,
            _CLASSES_LAST,
        )


def warn_of_padded_loss(loss: ir.Value) -> None:
    """Padding can be left out only of a loss that still has the padded axis."""
    if loss.shape is not None and all(size == 1 for size in loss.shape):
        _log.warning(
            "The model reduces its loss itself, so the zeros that buckets add count as data. "
            'Give pad_values that its loss ignores, such as {"labels": -100}.'
        )


def split_batch(batch: Any, loss: Loss) -> tuple[Any, Any]:
    """A loader's item, as inputs and labels: the labels come last, or under "labels"."""
    if not loss.has_labels:
        return batch, None
    if isinstance(batch, Mapping):
        return {name: x for name, x in batch.items() if name != "labels"}, batch.get("labels")
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError('A batch must be (inputs..., labels), or a dict with "labels".')
    return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]


def model_inputs(specs: Sequence[TensorSpec], convention: Convention, given: Any) -> list[IArray]:
    flat = convention.flattened_batch([spec.name for spec in specs], given)
    return list(map(TensorSpec.checked, specs, in_order(specs, flat)))


def inputs_and_labels(
    specs: Sequence[TensorSpec], loss: Loss, given: Any, labels: Any
) -> tuple[Any, Any]:
    """The arguments of `step`, whose labels come either apart or in a batch with the inputs."""
    if labels is None and _holds_labels(specs, given):
        return split_batch(given, loss)
    return given, labels


def _holds_labels(specs: Sequence[TensorSpec], given: Any) -> bool:
    if isinstance(given, Mapping):
        return "labels" in given and all(spec.name != "labels" for spec in specs)
    if not isinstance(given, tuple | list) or len(given) < 2:
        return False
    is_nested = any(isinstance(item, Mapping | tuple | list) for item in given[:-1])
    return is_nested or len(given) > len(specs)


def loss_inputs(
    labels: Any, loss: Loss, variant: Variant, batching: Batching, call: Shapes
) -> list[IArray]:
    """What the loss takes for a call of these shapes: labels padded to the bucket, and a mask."""
    count, found = batching.micro_batches, []
    values = variant.device_segments[0].streamed_inputs
    wanted = iter(values[sum(not spec.is_empty for spec in variant.signature.inputs) :])

    def unpadded(shape: Dims, axes: Container[int]) -> Dims:
        cuts = [cut for cut in variant.cuts if cut.axis in axes]
        return batching.unpadded_shape(call, 0, shape, cuts) if cuts else shape

    if loss.has_labels:
        value = next(wanted)
        real = unpadded(dims(value), range(rank(value)))
        if classes := marks.CLASSES.get(value):
            classes = unpadded((*dims(value), classes), [rank(value)])[-1]
        array = _checked_labels(labels, loss, joined_shape(real, count), classes)
        fill = loss.ignore_index if classes else 0
        found.append(resized(array.astype(dtype(value)), real, dims(value), count, fill))
    elif labels is not None:
        raise InputError(f"The loss is the model's own {loss.name!r}, so it takes no labels.")
    for mask in wanted:
        real = unpadded(
            dims(mask), [rank(mask) - 1] if loss.name == CROSS_ENTROPY else range(rank(mask))
        )
        found.append(resized(np.ones(joined_shape(real, count), bool), real, dims(mask), count))
    return list(map(IArray, found))


def _checked_labels(given: Any, loss: Loss, shape: Dims, classes: int | None) -> Array:
    """Axes of size 1 may differ from `shape`, as in Paddle's [batch, 1]."""
    if given is None:
        raise InputError(f"The loss {loss.name!r} needs labels.")
    is_plain = isinstance(given, list | tuple | int | float)
    labels = _from_python(given) if is_plain else to_iarray(given).numpy()
    if labels.size != math.prod(shape) or labels.squeeze().shape != tuple(
        n for n in shape if n != 1
    ):
        hint = f" {_CLASSES_LAST}" if classes and labels.ndim == len(shape) > 1 else ""
        raise InputError(f"The labels must have shape {shape}; got {labels.shape}.{hint}")
    if classes:
        if labels.dtype.kind not in "iu":
            raise InputError(f"Labels for cross_entropy must be class numbers; got {labels.dtype}.")
        wrong = ((labels < 0) | (labels >= classes)) & (labels != loss.ignore_index)
        if wrong.any():
            raise InputError(
                f"The label {labels[wrong][0]} is neither one of the {classes} classes nor "
                f"ignore_index ({loss.ignore_index})."
            )
    elif loss.name.startswith("binary") and (wrong := (labels < 0) | (labels > 1)).any():
        raise InputError(f"Labels for {loss.name} must be from 0 to 1; got {labels[wrong][0]}.")
    return labels.reshape(shape)


def _from_python(given: Any) -> Array:
    with contextlib.suppress(ValueError):  # rows of different lengths
        if (labels := np.asarray(given)).dtype.kind in "biuf":
            return labels
    raise InputError("The labels must be numbers, in rows of one length.")
