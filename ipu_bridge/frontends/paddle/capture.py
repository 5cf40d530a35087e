"""Capture a live `paddle.nn.Layer`: save it to a temporary folder, and check what was saved."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import paddle
from paddle.jit.dy2static.convert_call_func import convert_call

from ipu_bridge.base.dtypes import Array
from ipu_bridge.frontends.binding import Binding
from ipu_bridge.frontends.comparison import difference
from ipu_bridge.frontends.eager import Slot, as_array
from ipu_bridge.frontends.paddle import dropout, reader, stop_gradient
from ipu_bridge.frontends.paddle.eager_layer import EagerLayer, blamed, borrowed, static_methods
from ipu_bridge.frontends.paddle.location import ModelFiles
from ipu_bridge.frontends.paddle.traced_state import (
    held_in,
    noting_methods_not_in_place,
    overwritten_tensors,
    unused_in_branches,
)

# Of the largest value. Both runs use the same kernels; a dropped operation differs by far more.
_TOLERANCE = 1e-4
_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)
_USE_TENSOR_OPERATIONS = "Keep to Paddle's operations on tensors there, which to_static can follow."


def capture(
    eager: EagerLayer,
    binding: Binding,
    probes: Mapping[str, Array],
    expected: Sequence[Array],
    ends: Sequence[str],
    touched: Collection[str] = (),
) -> ir.Model:
    """Capture the layer, and compare the capture with what an eager run gave for `probes`.

    Those of `probes` that are not arguments are state. `touched` has the buffers that forward was
    seen to set. A capture for training is random, so it cannot be compared; make the other first.
    """
    layer, training = eager.model, eager.training
    state = [name for name in probes if name not in binding.examples]
    with (
        tempfile.TemporaryDirectory() as folder,
        borrowed(layer, training, eager.in_eval_mode),
        dropout.made_explicit(layer) if training else contextlib.nullcontext(),
        stop_gradient.made_explicit(layer) if training else contextlib.nullcontext(),
        paddle.set_grad_enabled(True) if training else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        prefix = Path(folder, "model")
        with (
            blamed(eager.label, "paddle.jit.save cannot export it", _USE_TENSOR_OPERATIONS),
            eager.restored(state),
        ):
            overwritten = _save(
                eager, binding, probes, [*state, *sorted(set(touched) - set(state))], prefix
            )
            results = paddle.jit.load(str(prefix))(*map(eager.tensor, probes.values()))
            captured = list(map(as_array, eager.flattened(results)))
            del captured[len(captured) - len(probes) :]
        if unseen := [key for key in overwritten if key not in touched and not training]:
            raise eager.refusal(
                f"its forward can update the buffers {unseen}, but does not for the examples",
                "Give example_inputs that take that branch, so that they become state.",
            )
        if not training and (fault := difference(captured, expected, _TOLERANCE, state)):
            raise eager.refusal(
                f"Paddle's export differs from the live layer: {fault}",
                "The export can drop in-place operations, and writes through a view or at a tensor "
                "index of -1; assign each result to a new name. Randomness differs too.",
            )
        program = next(p for p in (Path(f"{prefix}.json"), Path(f"{prefix}.pdmodel")) if p.exists())
        files = ModelFiles(program, Path(f"{prefix}.pdiparams"))
        return reader.read(files, () if state else ends, output_count=len(expected))


def _save(
    eager: EagerLayer,
    binding: Binding,
    examples: Mapping[str, Array],
    written: Sequence[str],
    prefix: Path,
) -> list[str]:
    """`written` begins with the state. Returns the buffers that the program can write to."""
    buffers = list(eager.model.named_buffers())
    specs = {n: paddle.static.InputSpec(a.shape, a.dtype.name, n) for n, a in examples.items()}
    layer = eager.model
    slots = eager.slots()
    held = [slots[key] for key in written if key in slots]
    args = None if held else _by_position(layer, binding, specs)
    if args is None:
        layer, args = _FromList(layer, binding, held), [list(specs.values())]
    overwritten: set[str] = set()
    unused: set[str] = set()

    def note_writes(*_: Any) -> None:
        if paddle.framework.in_pir_mode():
            program = paddle.static.default_main_program()
            overwritten.update(overwritten_tensors(program.global_block()))
            unused.update(unused_in_branches(program.global_block()))

    hooks = list(map(layer.register_forward_post_hook, (_copies, note_writes)))
    try:
        with noting_methods_not_in_place() as not_in_place:
            paddle.jit.save(layer, str(prefix), input_spec=args)
    finally:
        for hook in hooks:
            hook.remove()
    if dropped := sorted(unused & not_in_place):  # no comparison sees it in an untaken branch
        raise eager.refusal(
            f"its forward calls {dropped[0]}_ in a branch or loop, and the export drops that write",
            f"Assign the result, as in `y = y.{dropped[0]}(...)`. For a buffer, also give "
            "example_inputs that take that branch.",
        )
    return [key for key, buffer in buffers if buffer.name in overwritten]


def _by_position(layer: Any, binding: Binding, specs: Mapping[str, Any]) -> list[Any] | None:
    """The arguments as the export takes them, or None if it cannot call this layer itself."""
    if any(tree.kind != "tensor" for tree in binding.arguments.values()):
        return None
    parameters = inspect.signature(layer.forward).parameters.values()
    plain = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    args, kwargs = binding.call_with(specs)
    if len(args) > len(plain) or kwargs.keys() - {p.name for p in plain} or static_methods(layer):
        return None
    for parameter in plain[len(args) :]:  # those that are skipped get their defaults
        if kwargs:
            args.append(kwargs.pop(parameter.name, parameter.default))
    return args


class _FromList(paddle.nn.Layer):  # type: ignore[misc]
    """A layer that takes all its tensors as one list, and also returns its new state."""

    def __init__(self, layer: Any, binding: Binding, slots: Sequence[Slot]) -> None:
        super().__init__()
        self.layer, self.training = layer, layer.training
        self._binding, self._slots = binding, slots

    def forward(self, tensors: Any) -> Any:
        return self._call(tensors)

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def _call(self, tensors: Sequence[Any]) -> Any:
        """Only the user's code is rewritten for tracing, and not this."""
        names = self._binding.examples
        args, kwargs = self._binding.call_with(dict(zip(names, tensors, strict=False)))
        with held_in(self._slots, tensors[len(names) :]) as updates:
            results = convert_call(self.layer)(*args, **kwargs)
        return results, updates


def _copies(layer: Any, inputs: Any, results: Any) -> list[Any]:
    """Copies of the results, then of the inputs.

    The export drops a result that repeats another, and fails on an input that no result needs.
    """
    items = paddle.utils.flatten([results, inputs])
    return [paddle.assign(item) for item in items if isinstance(item, _TENSOR_TYPES)]
