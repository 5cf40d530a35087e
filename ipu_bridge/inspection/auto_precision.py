"""Find few layers whose staying in float32 brings half precision within a tolerance.

Every candidate is compiled and run on the simulator, so what is returned has been measured. The
search first keeps what leaves half's range, then what adds the most error, and then gives back
whatever it can.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import HALF_MAX
from ipu_bridge.base.quiet import quietly
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.values import operands, origins
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.executable import Variant
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.errors import Deviation, largest, output_errors
from ipu_bridge.inspection.layer_outputs import (
    LayerOutputs,
    Samples,
    simulated_deviations,
    simulated_outputs,
)
from ipu_bridge.inspection.trials import trial_of
from ipu_bridge.runtime.simulator.session import SimulatorSession

MAX_PRUNING_TRIALS = 48
_HEADROOM = 2  # other inputs will be somewhat larger than the sample
_log = logging.getLogger("ipu_bridge")
_progress = logging.getLogger("ipu_bridge.progress")


def settle_precision(source: Source, request: Request) -> Request:
    """Replace "auto" by "fp16" with the layers that the examples show to need float32."""
    options = request.options
    if options.precision != "auto":
        return request
    if not source.has_weights:
        raise OptionError(
            'precision="auto" runs the model to choose, and this one has no weights. Plan it with '
            'precision="fp16" or "fp32".'
        )
    unrounded = request.with_options(weights="float")  # their error is not half precision's
    trial = trial_of(source, unrounded, 'precision="auto"')

    def half_with(kept: Sequence[str]) -> dict[str, Any]:
        return {"precision": "fp16", "keep_fp32": (*options.keep_fp32, *kept)}

    with quietly():
        full = trial.in_float32()
        kept = _layers_to_keep(
            full, lambda names: trial.variant(**half_with(names)), trial.samples, options.tolerance
        )
    _log.info("Keeping %d of %d layers in float32: %s", len(kept), len(full.layers), kept)
    return request.with_options(**half_with(kept))


def _layers_to_keep(
    full: Variant,
    in_half: Callable[[Sequence[str]], Variant],
    samples: Samples,
    tolerance: float,
) -> list[str]:
    """`full` is the model in float32; `in_half` compiles it with these layers kept."""
    expected = simulated_outputs(full, samples)

    def passes(kept: Sequence[str]) -> bool:
        _progress.debug("trying %d layers in float32", len(kept))
        errors = output_errors(simulated_outputs(in_half(kept), samples), expected)
        return max(errors, default=0) <= tolerance

    if passes([]):
        return []
    needed = _out_of_range(full.device_nodes, _magnitudes(full, samples))
    if needed and passes(needed):
        return _pruned(needed, [], passes)
    deviations = simulated_deviations(in_half(needed), full, samples)
    ranked = [name for name in _by_added_error(full, deviations) if name not in needed]
    count = 2
    while count < len(ranked) and not passes(needed + ranked[:count]):
        count *= 2
    return _pruned(ranked[:count], needed, passes)


def _every_value(full: Variant) -> Variant:
    """Treat every value as a layer, since one inside a decomposed layer can overflow too."""
    named = {layer.value for layer in full.layers}
    inner = [
        Layer(*origins(node)[0], "", "float32", value.name or "")
        for node in full.device_nodes
        for value in node.outputs
        # A norm's unread statistics are never computed.
        if value.uses() and value.name not in named and value.dtype == ir.DataType.FLOAT
    ]
    masks = {layer.name for layer in full.layers if layer.is_mask}
    inner = [layer._replace(is_mask=layer.name in masks) for layer in inner]
    return replace(full, layers=(*full.layers, *inner))


def _magnitudes(full: Variant, samples: Samples) -> dict[str, float]:
    """The largest magnitude of each float value but masks, by its name."""
    exposed = LayerOutputs(_every_value(full), SimulatorSession())
    found: dict[str, float] = {}
    for sample in samples:
        for layer, data in exposed.run(sample)[1].items():
            if data.dtype.kind == "f" and not layer.is_mask:
                found[layer.value] = max(found.get(layer.value, 0), largest(data))
    return found


def _names(nodes: Iterable[ir.Node | None]) -> list[str]:
    return list(dict.fromkeys(origins(node)[0].name for node in nodes if node is not None))


def _out_of_range(nodes: Iterable[ir.Node], magnitudes: Mapping[str, float]) -> list[str]:
    """The layers that write or read a value near the end of half precision's range."""
    return _names(
        toucher
        for node in nodes
        for value in node.outputs
        if magnitudes.get(value.name or "", 0) * _HEADROOM > HALF_MAX
        for toucher in (node, *value.consumers())
    )


def _by_added_error(full: Variant, deviations: Mapping[Layer, Deviation]) -> list[str]:
    """Layers by the error that they add, each with those whose rounding it may only expose."""
    by_tensor = {layer.tensor: min(found.error, 1e6) for layer, found in deviations.items()}
    measured = {
        layer.value: by_tensor[layer.tensor] for layer in full.layers if layer.tensor in by_tensor
    }
    errors: dict[ir.Value, float] = {}
    added: dict[ir.Node, float] = {}
    for node in full.device_nodes:
        inherited = max(errors.get(value, 0.0) for value in operands(node))
        errors.update((value, measured.get(value.name or "", inherited)) for value in node.outputs)
        added[node] = max(errors[value] for value in node.outputs) - inherited
    worst_first = sorted(added, key=lambda node: -added[node])
    return _names(n for node in worst_first for n in (node, *node.predecessors()))


def _pruned(
    optional: list[str], fixed: list[str], passes: Callable[[Sequence[str]], bool]
) -> list[str]:
    """Drop ever smaller runs of names, from the least suspect end, while the model still passes."""
    trials, size = 0, max(1, len(optional) // 2)
    while size:
        for start in reversed(range(0, len(optional), size)):
            fewer = optional[:start] + optional[start + size :]
            trials += 1
            if trials <= MAX_PRUNING_TRIALS and passes(fixed + fewer):
                optional = fewer
        size //= 2
    return fixed + optional
