"""What the backend asks of Dynamo, torch's tracer, while a frame is being traced.

torch has no public way to do most of this, so it is kept in one place.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from ipu_bridge.errors import OptionError

if TYPE_CHECKING:
    from ipu_bridge.compat.torch_compile.traced import TracedGraph

USE_A_TRAINER = "The ipu_bridge backend is for inference; to train, use ipu_bridge.Trainer(module)."
_PATH_STEP = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)")
_UNSPOKEN_STEPS = ("self", "kwargs", "_modules", "_parameters", "_buffers")
_MOST_RESTARTS = 5
_log = logging.getLogger("ipu_bridge")


def trace_recurrent_layers() -> None:
    """By default Dynamo leaves a module with an LSTM, GRU or RNN to torch, without a word."""
    torch._dynamo.config.allow_rnn = True


def name_of(placeholder: Any) -> str:
    """The user's name for a graph's input: `L['kwargs']['input_ids']` is `input_ids`."""
    steps = ("".join(groups) for groups in _PATH_STEP.findall(_path_of(placeholder)))
    return ".".join(step for step in steps if step not in _UNSPOKEN_STEPS) or placeholder.name


def is_held_by_module(placeholder: Any) -> bool:
    """Whether an input is a buffer, or a tensor in another attribute of a module."""
    is_static = "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})
    return is_static or "._buffers[" in _path_of(placeholder)


def is_wrapped_number(placeholder: Any) -> bool:
    """Whether an input is a Python number that Dynamo passes as a tensor, only to unwrap it."""
    is_unwrapped = all(user.target == "item" for user in placeholder.users)
    return placeholder.meta["grapharg"].pass_arg_as_tensor and is_unwrapped


def _path_of(placeholder: Any) -> str:
    source = placeholder.meta["grapharg"].source
    if source is None:
        return ""
    return source.name() if callable(source.name) else source.name  # a method in older releases


def require_inference() -> None:
    """Refuse training mode, and make Dynamo trace again whenever a module's mode changes."""
    tracked = InstructionTranslator.current_tx().output.side_effects.id_to_variable.values()
    training = []
    for variable in list(tracked):
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source is not None:
            mode = AttrSource(variable.source, "training")
            install_guard(mode.make_guard(GuardBuilder.CONSTANT_MATCH))
            if variable.value.training:
                training.append(type(variable.value).__name__)
    if training:
        raise OptionError(
            f"The module {training[0]} is in training mode; call eval() on it. {USE_A_TRAINER}"
        )
    if torch.is_autocast_enabled("cpu"):
        raise OptionError('torch.autocast does not reach the device. Use the option "precision".')


def retrace_with_free_axes(
    graph: TracedGraph, example_inputs: Sequence[Any], axes: Sequence[int]
) -> None:
    """Start the trace again with these axes free, so that the graph runs at any bucket's size.

    Left alone, Dynamo fixes sizes in a first trace, and with `dynamic=True` takes sizes that happen
    to be equal for one. It always fixes the sizes 0 and 1.
    """
    if torch._guards.CompileContext.get().attempt >= _MOST_RESTARTS:
        return  # an input that is made anew for each attempt, as from NumPy, loses its marks
    has_marked = False
    for position in graph.data:
        tensor = example_inputs[position]
        for axis in {axis % tensor.ndim for axis in axes if -tensor.ndim <= axis < tensor.ndim}:
            is_marked = axis in getattr(tensor, "_dynamo_weak_dynamic_indices", ())
            if tensor.shape[axis] > 1 and not is_marked:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
                has_marked = True
    if has_marked:
        # Of the requests to restart, this is the one that Dynamo takes from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="ipu_bridge frees bucketed sizes")


def keep_tracing() -> None:
    """Keep Dynamo's limits above this frame's traces. At a limit, it runs the frame on the CPU."""
    traces = torch._guards.CompileContext.current_compile_id().frame_compile_id + 1
    for limit in ("recompile_limit", "accumulated_recompile_limit"):
        if getattr(torch._dynamo.config, limit) <= traces:
            setattr(torch._dynamo.config, limit, 2 * traces)
            _log.warning(
                "torch.compile has traced one function %d times. Its %s is raised to %d, so that "
                "calls stay on the device. TORCH_LOGS=recompiles shows what causes each trace.",
                traces,
                limit,
                2 * traces,
            )


def warn_of_break(graph_module: Any) -> None:
    cause = graph_module.compile_subgraph_reason
    if cause.graph_break:
        places = [f" at {frame.filename}:{frame.lineno}" for frame in cause.user_stack[-1:]]
        _log.warning(
            "torch.compile breaks the graph%s (%s). Each part is compiled alone, and what lies "
            "between runs in torch. fullgraph=True makes this an error.",
            "".join(places),
            cause.reason.strip().partition("\n")[0],
        )
