"""The backend of `torch.compile(module, backend="ipu_bridge")`, for inference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ipu_bridge.compat.torch_compile import dynamo
from ipu_bridge.compat.torch_compile.options import BackendOptions
from ipu_bridge.compat.torch_compile.runner import CompiledGraph, GraphRunner, compiled_graphs
from ipu_bridge.compat.torch_compile.traced import TracedGraph
from ipu_bridge.errors import Error

__all__ = ["CompiledGraph", "backend", "compiled_graphs"]

# torch imports this package when it is asked for the backend, and before it traces anything.
dynamo.trace_recurrent_layers()


def backend(
    graph_module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What torch calls with each graph that it traces. Compiling waits for the graph's call."""
    dynamo.keep_tracing()
    try:
        checked = BackendOptions.of(options, mode)
        dynamo.require_inference()
        graph = TracedGraph(graph_module)
    except Error as error:
        return _raising(error)
    dynamo.retrace_with_free_axes(graph, example_inputs, checked.free_axes)
    dynamo.warn_of_break(graph_module)
    return GraphRunner(graph, checked).run


def _raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error that the backend raises, but lets one from a call through."""

    def refuse(*arguments: Any) -> NoReturn:
        raise error.with_traceback(None)

    return refuse
