"""Turn `Options` into our keywords: each option is passed on, logged as ignored, or refused."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from ipu_bridge.base.popart_fields import FIELDS
from ipu_bridge.base.popart_options import popart_options
from ipu_bridge.compat.poptorch import hardware
from ipu_bridge.compat.poptorch.enums import ConnectionType, SyncPattern
from ipu_bridge.compat.poptorch.errors import BadValue, Error
from ipu_bridge.compat.poptorch.logs import log_ignored, log_once
from ipu_bridge.compat.poptorch.option_groups import POPART_DEFAULTS
from ipu_bridge.errors import OptionError
from ipu_bridge.runtime.processes import processes

if TYPE_CHECKING:
    from ipu_bridge.compat.poptorch.options import Options

_TARGETS = {1: "mk1", 2: "mk2", 21: "c600"}
_SMALLEST_MEMORY_PROPORTION = 0.01
# PopART's fields that change no result, and that we set ourselves or that only PopTorch has.
_IGNORED_FIELDS = (
    "constantWeights",
    "disableOptimizerStateTensorStreams",
    "enableExplicitIR",
    "enableGradientAccumulation",
    "enablePipelining",
    "enableReplicatedGraphs",
    "enableVariablesCaching",
    "hardwareInstrumentations",
    "meanAccumulationAndReplicationReductionStrategy",
    "patterns",
    "patterns_level",
    "saveInitializersToFile",
    "virtualGraphMode",
    "virtualGraphSplitRatios",
)


def keywords(options: Options, training: bool) -> dict[str, Any]:
    _refuse_what_changes_results(options, training)
    _log_what_is_ignored(options)
    fields = {  # each helper below takes out the fields that it answers for
        name: value
        for name, value in options._Popart.options.items()
        if name not in POPART_DEFAULTS or value != POPART_DEFAULTS[name]
    }
    found = _device(options) | _memory(options) | _cache(fields) | _partials(fields)
    if training:
        found |= _training(options, fields)
    if engine := fields.pop("engineOptions", None):
        found["engine_options"] = dict(engine)
    if passed_on := _passed_on(fields):
        found["popart_options"] = passed_on
    if (engine or passed_on) and not hardware.has_sdk():
        names = ", ".join([*passed_on, *(engine or {})])
        log_once(f"The simulator ignores the options for PopART and Poplar: {names}.")
    return found


def _refuse_what_changes_results(options: Options, training: bool) -> None:
    if options._Popart.options.get("groupNormStridedChannelGrouping"):
        raise Error(
            "ipu_bridge does not support groupNormStridedChannelGrouping, which groups other "
            "channels than torch does. Leave it out."
        )
    if not training:
        return
    if options._Popart.options.get("automaticLossScalingSettings.enabled"):
        raise Error(
            "ipu_bridge does not support setAutomaticLossScaling. Give an optimizer of "
            "poptorch.optim a loss_scaling."
        )
    wanted = options.Distributed.numProcesses
    if wanted > 1 and wanted != processes().size:
        raise Error(
            f"Options.Distributed has {wanted} processes, but gradients would be shared among "
            f"{processes().size}. Start them with poprun, or call Distributed.disable()."
        )


def _log_what_is_ignored(options: Options) -> None:
    is_set = {
        "useIpuId": options.exists("ipu_id"),
        "syncPattern": options.sync_pattern != SyncPattern.Full,
        "logDir": options.log_dir != ".",
        "modelName": options.exists("model_name"),
        "TensorLocations.numIOTiles": options.TensorLocations.exists("numIOTiles"),
    }
    for name in filter(is_set.get, is_set):
        log_ignored(f"Options.{name}")
    if "POPTORCH_EXPORT_PROTO_FILE" in os.environ:
        log_ignored("POPTORCH_EXPORT_PROTO_FILE")
    for tensors in ("activation", "weight", "optimizer", "accumulator"):
        for setting, value in _location(options, tensors).items():
            is_default = value == (1 if setting == "onChip" else 0)
            if not is_default and (tensors, setting) != ("optimizer", "onChip"):
                log_ignored(f"{setting} in the {tensors} location")


def _location(options: Options, tensors: str) -> Mapping[str, int]:
    return options.TensorLocations.toDict().get(f"location_{tensors}", {})


def _device(options: Options) -> dict[str, Any]:
    """Without the SDK, the simulator stands in for its IPU Model and its offline target."""
    found = {}
    if options.connection_type == ConnectionType.Never:
        found["device"] = "offline" if hardware.has_sdk() else "simulator"
    elif options.toDict().get("use_model", hardware.environment_asks_for_model()):
        found["device"] = "ipu_model" if hardware.has_sdk() else "simulator"
    if options.exists("ipu_version"):
        if options.ipu_version not in _TARGETS:
            raise BadValue(f"ipu_version must be 1, 2 or 21; got {options.ipu_version!r}.")
        found["target"] = _TARGETS[options.ipu_version]
    return found


def _memory(options: Options) -> dict[str, Any]:
    shares = set(options.available_memory_proportion.values())
    if len(shares) > 1:
        log_once("ipu_bridge gives every IPU the smallest of the available memory proportions.")
    if not shares:
        return {}
    return {"available_memory_proportion": max(min(shares), _SMALLEST_MEMORY_PROPORTION)}


def _cache(fields: dict[str, Any]) -> dict[str, Any]:
    path = fields.pop("cachePath", "session_cache")  # PopART's default
    return {"cache_dir": os.fspath(path)} if fields.pop("enableEngineCaching", False) else {}


def _partials(fields: dict[str, Any]) -> dict[str, Any]:
    """We have one type for both products and convolutions. If they differ, it is the wider."""
    for_products = fields.pop("partialsTypeMatMuls", "float")
    products, convolutions = (
        dict(fields.pop(name, {})) for name in ("matmulOptions", "convolutionOptions")
    )
    kinds = {products.pop("partialsType", for_products), convolutions.pop("partialsType", "float")}
    fields.update(matmulOptions=products, convolutionOptions=convolutions)
    if len(kinds) > 1:
        log_once("ipu_bridge keeps partials in float32 unless setPartialsType makes all half.")
    return {"partials": "half"} if kinds == {"half"} else {}


def _training(options: Options, fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if options.exists("random_seed"):
        found["seed"] = options.random_seed % 2**64
    if fields.pop("enableStochasticRounding", False):
        found["stochastic_rounding"] = True
    if not _location(options, "optimizer").get("onChip", True):
        found["offload_optimizer_state"] = True
    return found


def _passed_on(fields: dict[str, Any]) -> dict[str, Any]:
    for name in _IGNORED_FIELDS:
        if fields.pop(name, None) is not None:
            log_ignored(f"PopART's {name}")
    if fields.pop("syntheticDataMode", 0):
        log_once(
            "ipu_bridge makes no synthetic data: it uses the inputs, and timings include them."
        )
    for name in (
        "automaticLossScalingSettings.enabled",  # in training these two are off, or were refused
        "groupNormStridedChannelGrouping",
        "updatableNamedBuffers",  # any buffer can be updated
    ):
        fields.pop(name, None)
    given = {name: _in_our_form(FIELDS.get(name), value) for name, value in fields.items()}
    try:
        return popart_options("Options._Popart", given)
    except OptionError as error:
        raise BadValue(str(error)) from None


def _in_our_form(kind: Any, value: Any) -> Any:
    """PopTorch takes an enumeration's member by its number, and a list of numbers as strings."""
    if get_origin(kind) is Literal and isinstance(value, int):
        return dict(enumerate(get_args(kind))).get(value, value)
    if get_origin(kind) is list and isinstance(value, list | tuple | set):
        has_numbers = get_args(kind) == (int,)
        return [int(x) if has_numbers and str(x).isdecimal() else x for x in value]
    return value
