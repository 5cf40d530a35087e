"""Load a variant in a session, as a function of tensors that have the host's dtypes."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.doubles import lost_in_float32
from ipu_bridge.base.dtypes import F64, Array, Dims, DType
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import HostSegment, RowSegment, Segment, Variant
from ipu_bridge.executable.ports import to_device
from ipu_bridge.interface.rows import Step, joined_shape
from ipu_bridge.interface.staging import Staged
from ipu_bridge.runtime.chain import SegmentStep, by_rows, chained
from ipu_bridge.runtime.host import HostStep
from ipu_bridge.runtime.indices import with_index_checks
from ipu_bridge.runtime.session import Session

_log = logging.getLogger("ipu_bridge")


def load_variant(session: Session, variant: Variant, shares_constants: bool = False) -> Step:
    """The result takes inputs that have already been checked against the signature."""
    steps = load_segments(session, variant, shares_constants)
    return chained(variant, steps) if variant.uses_host else steps[0]


@rare_collections()
def load_segments(session: Session, variant: Variant, shares_constants: bool) -> list[SegmentStep]:
    steps: list[SegmentStep] = []
    for segment in variant.segments:
        if isinstance(segment, HostSegment):
            steps.append(HostStep(segment))
        elif isinstance(segment, RowSegment):
            shares = shares_constants or len(segment.variants) > 1
            steps.append(
                by_rows(segment, [load_variant(session, v, shares) for v in segment.variants])
            )
        else:
            steps.append(_on_device(session, segment, shares_constants))
    return steps


def _on_device(session: Session, segment: Segment, shares_constants: bool) -> Step:
    step = with_index_checks(segment, session.load(segment, shares_constants))
    on_host = [spec.dtype for spec in (*segment.ports.inputs, *segment.ports.outputs)]
    on_device = list(map(dtype, (*segment.streamed_inputs, *segment.streamed_outputs)))
    if on_host == on_device:
        return step
    conversions = _Conversions(segment)
    return Staged(conversions.to_device, step, conversions.to_host, conversions.host_bytes)


class _Conversions:
    """Converts a step's tensors on their way. Empty ports stay on the host."""

    def __init__(self, segment: Segment) -> None:
        self._outputs, self._count = segment.ports.outputs, segment.micro_batches
        ports = [s for s in (*segment.ports.inputs, *self._outputs) if not s.is_empty]
        values = (*segment.streamed_inputs, *segment.streamed_outputs)
        self.host_bytes = self._count * sum(
            math.prod(dims(value)) * cast(DType, spec.dtype).itemsize
            for spec, value in zip(ports, values, strict=False)
            if spec.dtype != dtype(value)
        )
        streamed = [(i, s.name) for i, s in enumerate(segment.ports.inputs) if not s.is_empty]
        self._feeds = list(zip(streamed, map(dtype, segment.streamed_inputs), strict=True))
        self._doubles = [i for i, spec in enumerate(self._outputs) if spec.dtype == F64]
        self._warned_of: set[str | int] = set()  # inputs by name, and outputs by position

    def to_device(self, inputs: Sequence[IArray]) -> list[IArray]:
        feeds = []
        for (position, name), element in self._feeds:
            feeds.append(to_device(inputs[position], name, element))
            if name not in self._warned_of and (loss := _loss(inputs[position], feeds[-1])):
                self._warned_of.add(name)
                _log.warning("The input %r %s.", name, loss)
        return feeds

    def to_host(self, from_device: list[Array]) -> list[Array]:
        results = iter(from_device)
        outputs = [
            np.empty(joined_shape(cast(Dims, spec.shape), self._count), spec.dtype)
            if spec.is_empty
            else IArray(next(results)).astype(cast(DType, spec.dtype)).numpy()
            for spec in self._outputs
        ]
        for index in self._doubles:
            if index not in self._warned_of and not np.isfinite(outputs[index]).all():
                self._warned_of.add(index)
                _log.warning(
                    "The float64 output %r is not finite. The device computes it in float32, which "
                    "overflows past 3.4e38; if that is the cause, compute it on the host.",
                    self._outputs[index].name,
                )
        outputs += results  # a training step's gradients, which are no ports of its graph
        return outputs


def _loss(given: IArray, converted: IArray) -> str | None:
    """What an input lost on its way to the device, beyond ordinary rounding."""
    if converted.saturated:
        return "has values beyond half precision; they became ±65504"
    if given.dtype == F64 and (lost := lost_in_float32(given.numpy())):
        return (
            f"is float64, which the device lacks; even float32 changes it by up to {lost:.3g}. "
            "Subtract any large offset on the host"
        )
    return None
