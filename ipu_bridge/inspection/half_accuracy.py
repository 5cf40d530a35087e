"""Compare a half-precision model with float32 on the user's examples, while it is compiled."""

from __future__ import annotations

import logging

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.quiet import quietly
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import Error
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.errors import output_errors
from ipu_bridge.inspection.layer_outputs import simulated_deviations, simulated_outputs
from ipu_bridge.inspection.trials import Trial, trial_of

_log = logging.getLogger("ipu_bridge")
_progress = logging.getLogger("ipu_bridge.progress")


def warn_if_half_drifts(source: Source, request: Request) -> None:
    """Does nothing unless the precision is "fp16" and the examples are real values."""
    examples = request.examples
    if (
        request.options.precision != "fp16"
        or not examples.keys() >= request.declared.keys()
        or all(map(_is_only_a_shape, examples.values()))
    ):
        return
    _progress.debug("comparing with float32")
    try:
        with quietly():
            unrounded = request.with_options(weights="float")  # their error is not half's
            message = _drift(trial_of(source, unrounded, "The comparison"))
    except (Error, MemoryError) as error:  # such as made-up indices, which do for a shape
        _log.info("Half precision could not be compared with float32 on the examples: %s", error)
        return
    if message:
        _log.warning("%s", message)


def _is_only_a_shape(example: Array) -> bool:
    return not example.any() or bool((example == 1).all())


def _drift(trial: Trial) -> str | None:
    tolerance, samples = trial.request.options.tolerance, trial.samples
    half, full = trial.variant(), trial.in_float32()
    errors = output_errors(simulated_outputs(half, samples), simulated_outputs(full, samples))
    if (worst := max(errors, default=0)) <= tolerance:
        return None
    output = half.signature.outputs[errors.index(worst)].name
    layers = simulated_deviations(half, full, samples)
    first = next((layer for layer, found in layers.items() if found.error > tolerance), None)
    cause = f" The first layer that drifts is {first.op_type} {first.name!r}." if first else ""
    return (
        f"In half precision, the output {output!r} has an error of {worst:.2g} on example_inputs, "
        f'where the tolerance is {tolerance:g}.{cause} precision="auto" finds the layers to keep '
        "in float32."
    )
