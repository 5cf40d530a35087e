"""From what a user passes to `step` to the tensors that the device takes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge._native import IArray
from ipu_bridge.autodiff.losses import Loss
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.batching import joined_shape


def split_batch(batch: Any, loss: Loss) -> tuple[Any, Any]:
    """A loader's item, as inputs and labels: the labels come last, or under "labels"."""
    if not loss.has_labels:
        return batch, None
    if isinstance(batch, Mapping):
        return {name: x for name, x in batch.items() if name != "labels"}, batch.get("labels")
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError('A batch must be (inputs..., labels), or a dict with "labels".')
    return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]


def model_inputs(specs: Sequence[TensorSpec], given: Any) -> list[IArray]:
    takes = f"The model takes {', '.join(map(str, specs))}."
    if isinstance(given, Mapping):
        if given.keys() != {spec.name for spec in specs}:
            raise InputError(f"Got the inputs {list(given)}. {takes}")
        given = [given[spec.name] for spec in specs]
    tensors = given if isinstance(given, tuple | list) else [given]
    if len(tensors) != len(specs):
        raise InputError(f"Got {len(tensors)} inputs. {takes}")
    return list(map(TensorSpec.checked, specs, tensors))


def checked_labels(given: Any, loss: Loss, wanted: ir.Value, count: int) -> Array:
    """For `count` micro-batches. Axes of size 1 may differ, as in Paddle's [batch, 1]."""
    if given is None:
        raise InputError(f"The loss {loss.name!r} needs labels.")
    is_plain = isinstance(given, list | tuple | int | float)
    labels = _from_python(given) if is_plain else to_iarray(given).numpy()
    shape = joined_shape(dims(wanted), count)
    if labels.size != math.prod(shape) or labels.squeeze().shape != tuple(
        n for n in shape if n != 1
    ):
        raise InputError(f"The labels must have shape {shape}; got {labels.shape}.")
    if classes := marks.CLASSES.get(wanted):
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
    return labels.reshape(shape).astype(dtype(wanted))


def _from_python(given: Any) -> Array:
    with contextlib.suppress(ValueError):  # rows of different lengths
        if (labels := np.asarray(given)).dtype.kind in "biuf":
            return labels
    raise InputError("The labels must be numbers, in rows of one length.")
