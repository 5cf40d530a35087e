"""`plan`: the estimates for a model, which need neither a device nor the model's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_bridge.api.compiling import source_for
from ipu_bridge.base.files import StrPath
from ipu_bridge.base.options import DEFAULT_TIMEOUT, options_for, with_option_keywords
from ipu_bridge.compiler.building import largest_report
from ipu_bridge.compiler.request import make_request
from ipu_bridge.errors import reporting_host_faults
from ipu_bridge.frontends.paddle.static_program import with_results
from ipu_bridge.frontends.preprocess import Preprocess
from ipu_bridge.inspection.optimizing import settle
from ipu_bridge.planner.report import Report


@with_option_keywords()
@reporting_host_faults
def plan(
    source: Any,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    constant_inputs: Mapping[str, Any] | None = None,
    initial_state: Mapping[str, Any] | None = None,
    preprocess: str | Preprocess | Mapping[str, str | Preprocess] | None = None,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    cache_dir: StrPath | None = None,
    dump: StrPath | None = None,
    **options: Any,
) -> Report:
    """Estimate whether a model fits, on how many IPUs, and how fast it runs.

    It takes the arguments of `compile`, and gives the report for the largest bucket. No device is
    opened, so `device`, `timeout` and `cache_dir` have no effect.

    Args:
        source: what `compile` takes, or a model without weights: a torch module on the meta
            device; a config of transformers, its config.json or a folder with one; or an ONNX
            model whose external data is missing.
        input_shapes: shapes by input name. For a config, or a model of transformers on the meta
            device, the names tell which inputs are integers.
    """
    source, options = with_results(source, options)
    checked = options_for(plan, options)
    opened = source_for(source, checked, example_inputs, input_shapes, preprocess, weightless=True)
    request = make_request(
        opened, checked, input_shapes, example_inputs, constant_inputs, initial_state, dump
    )
    return largest_report(opened, settle(opened, request))
