"""Check `popart_options` and `engine_options`. This needs no SDK.

The usual form of both is flat: dotted names, and values that JSON can hold.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Literal, get_args, get_origin

from ipu_bridge.base.checks import flag, number, one_of, table, whole
from ipu_bridge.base.popart_fields import FIELDS, Unsigned
from ipu_bridge.errors import OptionError

KEYWORDS = ("popart_options", "engine_options")
# These run a compiler on the host, so they are never taken from a file.
NEVER_STORED = ("customCodelets", "customCodeletCompileFlags")
_LARGEST_FLOAT = 3.4e38
_MIN_IO_TILES = 32  # PopART also needs an even number
_TABLES = [name for name, kind in FIELDS.items() if get_origin(kind) is dict]
# What right results depend on, and what to do instead.
_OWNED = {
    name: way_out
    for way_out, names in {
        "Use replicas": "enableReplicatedGraphs replicatedGraphCount",
        "Use gradient_accumulation": "enableGradientAccumulation accumulationFactor",
        "Use num_ipus or split_at": "virtualGraphMode virtualGraphSplitRatios",
        "Use pipelining": "enablePipelining",
        "Use cache_dir": "enableEngineCaching cachePath enableVariablesCaching",
        "Use engine_options": "engineOptions",
        "Use state, or a Trainer, for tensors that change": "constantWeights",
        'Use device="offline" to compile without running': "compileEngine",
        "Use partials": "partialsTypeMatMuls convolutionOptions.partialsType "
        "matmulOptions.partialsType",
        "Start the processes with poprun": "enableDistributedReplicatedGraphs "
        "globalReplicationFactor globalReplicaOffset",
        "A step takes the mean gradient; change the optimizer's learning rate": (
            "accumulationAndReplicationReductionType "
            "meanAccumulationAndReplicationReductionStrategy"
        ),
        "Use loss_scale": "automaticLossScalingSettings.enabled",
        "Leave it out, since checkpoints read that state": "disableOptimizerStateTensorStreams",
        "Leave it out, since it would ignore the inputs": "syntheticDataMode",
        "Leave it out, since it would group other channels": "groupNormStridedChannelGrouping",
    }.items()
    for name in names.split()
}


def popart_options(option: str, given: Any) -> dict[str, Any]:
    found = {}
    for name, value in _flattened(option, table(option, given, '{"enableOutlining": False}')):
        field = next((t for t in _TABLES if name.startswith(f"{t}.")), name)
        if way_out := _OWNED.get(name) or _OWNED.get(field):
            raise OptionError(f"{option}: ipu_bridge sets {name!r} itself. {way_out}.")
        if field not in FIELDS:
            raise OptionError(f"{option}: PopART has no option {name!r}.{_suggestion(name)}")
        if name in _TABLES:
            raise OptionError(f"{option}: {name} must be a dict; got {value!r}.")
        kind = FIELDS[name] if name == field else get_args(FIELDS[field])[1]
        is_for_poplar = name != field and kind is str
        label = f"{option}: {name}"
        found[name] = _as_text(label, value) if is_for_poplar else _checked(label, kind, value)
    return found


def engine_options(option: str, given: Any) -> dict[str, str]:
    """Only Poplar knows their names, and it checks them when it compiles."""
    found = {}
    for name, value in _flattened(option, table(option, given, '{"autoReport.all": True}')):
        if name in FIELDS:
            raise OptionError(f"{option}: {name!r} belongs in popart_options.")
        found[name] = _as_text(f"{option}: {name}", value)
    return found


def overridden(options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """An executable's options, with the checked `KEYWORDS` of `given` taking precedence."""
    return {**options, **{key: {**options.get(key, {}), **given[key]} for key in KEYWORDS}}


def stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """An executable's options as a file holds them, checked."""
    popart = popart_options("popart_options", options.get("popart_options"))
    return {
        **options,
        "popart_options": {n: value for n, value in popart.items() if n not in NEVER_STORED},
        "engine_options": engine_options("engine_options", options.get("engine_options")),
    }


def for_session(options: Mapping[str, Any]) -> dict[str, Any]:
    """Both of `KEYWORDS` among an executable's options, as fields of `SessionOptions`."""
    engine = options.get("engine_options", {}).items()
    return {**options.get("popart_options", {}), **{f"engineOptions.{n}": v for n, v in engine}}


def check_for_state(fields: Mapping[str, Any]) -> None:
    """Only PopART's delaying of updates makes a graph read its state before replacing it."""
    ends_the_delay = {
        "delayVarUpdates": not fields.get("delayVarUpdates", True),
        "explicitRecomputation": fields.get("explicitRecomputation"),
        "enableExplicitMainLoops": fields.get("enableExplicitMainLoops"),
        "executionPhaseSettings.phases": fields.get("executionPhaseSettings.phases", 0) > 1,
        "batchSerializationSettings.factor": fields.get("batchSerializationSettings.factor", 0) > 1,
    }
    for name in filter(ends_the_delay.get, ends_the_delay):
        raise OptionError(
            f"popart_options: with {name}={fields[name]}, PopART may replace the state before it "
            "is read. Leave it out, or compile without state."
        )


def usable_io_tiles(fields: Mapping[str, Any], proposed: int) -> int:
    """The I/O tiles for overlapped transfers: the user's count, or 0 if `fields` rule them out."""
    count = fields.get("numIOTiles", proposed)
    needed = ("useHostCopyOps", "enableExplicitMainLoops", "enableOutlining")
    is_ruled_out = (
        count < _MIN_IO_TILES
        or count % 2
        or not all(fields.get(name, True) for name in needed)
        or fields.get("executionPhaseSettings.phases", 0) > 1
        or fields.get("batchSerializationSettings.factor", 0) > 1
    )
    return 0 if is_ruled_out else count


def _flattened(option: str, given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if not isinstance(name, str) or not name:
            raise OptionError(f"{option}: a name must be a string; got {name!r}.")
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", item) for inner, item in _flattened(option, value))
        else:
            yield name, value


def _suggestion(name: str) -> str:
    by_lower_case = {field.lower(): field for field in FIELDS}
    plain = name.lower().replace("_", "")
    close = [key for key in by_lower_case if key.startswith(f"{plain}.")]
    close = close or difflib.get_close_matches(plain, by_lower_case, n=2, cutoff=0.7)
    return f" Did you mean {' or '.join(by_lower_case[key] for key in close)}?" if close else ""


def _checked(label: str, kind: Any, value: Any) -> Any:
    if get_origin(kind) is Literal:
        if value == "NoRecompute" and "RecomputeAll" in get_args(kind):  # its name in Python
            value = "None"
        return one_of(label, value, get_args(kind))
    if get_origin(kind) is list:
        if not isinstance(value, list | tuple):
            raise OptionError(f"{label} must be a list; got {value!r}.")
        return [_checked(label, get_args(kind)[0], item) for item in value]
    if kind is bool:
        return flag(label, value)
    if kind is float:
        return number(label, value, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    if kind in (int, Unsigned):
        return whole(label, value, 0 if kind is Unsigned else -(2**63), 2**63 - 1)
    if not isinstance(value, str):
        raise OptionError(f"{label} must be a string; got {value!r}.")
    return value


def _as_text(label: str, value: Any) -> str:
    if not isinstance(value, str | Real):
        raise OptionError(f"{label} must be a string, a number, True or False; got {value!r}.")
    return str(value).lower() if isinstance(value, bool) else str(value)
