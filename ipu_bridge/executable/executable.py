"""A lowered graph together with what the host needs to call it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.base.options import Options
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.interface.signature import Signature
from ipu_bridge.planner.report import Report


@dataclass(frozen=True)
class Executable:
    """The graph's inputs and outputs are, in order, those of the signature that are not empty."""

    model: ir.Model
    signature: Signature
    options: Options
    layers: tuple[Layer, ...]
    report: Report
