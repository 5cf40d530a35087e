"""Spare the simulator the padding of chunks that hold one token each, as most do.

An IPU would be reloaded at each change of graph. The simulator holds both, with the same weights.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.first_position import first_position_only
from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import Variant
from ipu_bridge.interface.rows import Step
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.loading import load_variant
from ipu_bridge.runtime.session import Session


def load_step(session: Session, variant: Variant, device: Device) -> Step:
    """The variant's inputs are those of `Chunks`."""
    whole = load_variant(session, variant, shares_constants=True)
    (segment,) = variant.device_segments
    tokens = segment.streamed_inputs[0]
    if device.kind != "simulator" or dims(tokens)[1] == 1:
        return whole

    @functools.cache
    @rare_collections()
    def single() -> Step:
        if (model := first_position_only(segment.model, tokens, axis=1)) is None:
            return whole
        narrow = replace(variant, segments=(replace(segment, model=model),))
        return load_variant(session, narrow, shares_constants=True)

    def step(inputs: Sequence[IArray]) -> list[Array]:
        _, _, lasts = inputs
        return (whole if lasts.numpy().any() else single())(inputs)

    return step
