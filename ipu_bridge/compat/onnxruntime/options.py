"""ONNX Runtime's settings. Those that tune its speed are accepted, and have no effect."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from ipu_bridge.compat.missing import Adapter, not_provided
from ipu_bridge.errors import OptionError

# The beginnings of the keys that concern only threads, memory and graph rewriting.
_TUNING_ENTRIES = (
    "disable_synchronize_execution_providers",
    "memory.",
    "optimization.disable_specified_optimizers",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)
_NUMERIC_ENTRIES = ("session.set_denormal_as_zero", "optimization.enable_gelu_approximation")


class _Settings(Adapter):
    """It has only the attributes that its class declares, so that none is set in vain."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise not_provided(type(self).__name__, name)
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        is_default = key in _NUMERIC_ENTRIES and value == "0"
        if not (is_default or key.startswith(_TUNING_ENTRIES)):
            raise _entry_refusal(key)
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise OptionError(f"The configuration entry {key!r} is not set.")
        return self._entries[key]


class RunOptions(_Settings):
    only_execute_path_to_fetches = False
    terminate = False

    add_run_config_entry = _Settings._add_entry
    get_run_config_entry = _Settings._entry


class SessionOptions(_Settings):
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    execution_order = ort.ExecutionOrder.DEFAULT
    graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    intra_op_num_threads = 0
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    add_session_config_entry = _Settings._add_entry
    get_session_config_entry = _Settings._entry

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}
        self._initializers: dict[str, ort.OrtValue] = {}

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_initializer(self, name: str, value: ort.OrtValue) -> None:
        self._initializers[name] = value


def checked_session_options(given: Any, weights: Collection[str]) -> SessionOptions:
    """What must be honoured of our options or ONNX Runtime's own. What cannot be is refused."""
    if not isinstance(given, SessionOptions | ort.SessionOptions):
        raise OptionError(f"sess_options must be SessionOptions; got {type(given).__name__}.")
    if given.enable_profiling:
        raise OptionError("enable_profiling is not supported. See session.model.report().")
    if given.optimized_model_filepath:
        raise OptionError("optimized_model_filepath is not supported. See session.model.save().")
    if isinstance(given, SessionOptions):
        return given
    for key in _NUMERIC_ENTRIES:
        value = "0"
        with contextlib.suppress(RuntimeError):  # it is not set
            value = given.get_session_config_entry(key)
        if value != "0":
            raise _entry_refusal(key)
    if weights and _replaces_weights(given, weights):
        raise OptionError(
            "These SessionOptions replace weights, which cannot be read back from them. Use "
            "add_initializer of ipu_bridge.compat.onnxruntime.SessionOptions."
        )
    return SessionOptions()


def _entry_refusal(key: str) -> OptionError:
    return OptionError(f"The configuration entry {key!r} may change results, and is not supported.")


def _replaces_weights(options: ort.SessionOptions, names: Collection[str]) -> bool:
    """They have no getter, so they are tried on a model that returns markers of those names."""
    marker = np.array([[[-77]]], np.int16)
    markers = [numpy_helper.from_array(marker, name) for name in names]
    outputs = [helper.make_tensor_value_info(m.name, m.data_type, m.dims) for m in markers]
    graph = helper.make_graph([], "markers", [], outputs, markers)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    try:
        session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return not all(np.array_equal(found, marker) for found in session.run(None, {}))
    except Exception:  # a replacement does not fit its marker; the errors share no other base
        return True
