"""LSTM, GRU and RNN.

PopART's own operators run forwards over every step with the default activations. Direction and
sequence lengths are arranged around them; any other variation is unrolled step by step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.values import constant, dims, dtype
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import MAX_NODES, Context, rule
from ipu_bridge.lowering.rules.indexing import reverse_within, take_along
from ipu_bridge.lowering.rules.layout import stack, unstack

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_NODES_PER_STEP = 25  # at most, roughly

# Each activation's parameters, with their defaults.
_ACTIVATIONS: Mapping[str, Mapping[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


class _Activation(NamedTuple):
    name: str
    parameters: Mapping[str, float]

    def __call__(self, g: Context, x: ir.Value) -> ir.Value:
        if self.name == "Affine":
            return g.add(g.mul(x, self.parameters["alpha"]), self.parameters["beta"])
        if self.name == "ScaledTanh":
            return g.mul(g.op("Tanh", g.mul(x, self.parameters["beta"])), self.parameters["alpha"])
        return g.op(self.name, x, **self.parameters)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Pair activations with their parameters.

    Only an activation that has an alpha or a beta takes the next one from the list.
    """
    spelling = {name.lower(): name for name in _ACTIVATIONS}
    given, found = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for written in names:
        name = spelling.get(written.lower())
        if name is None:
            raise Refusal(f"its activation {written!r} is not one of {', '.join(_ACTIVATIONS)}")
        defaults = _ACTIVATIONS[name].items()
        found.append(_Activation(name, {key: next(given[key], value) for key, value in defaults}))
    return found


@dataclass
class _Cell:
    """One direction of a layer. Its tensors keep ONNX's leading axis, of size 1."""

    g: Context
    weights: ir.Value
    recurrence: ir.Value
    bias: ir.Value | None
    peepholes: ir.Value | None
    activations: Sequence[_Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    @property
    def size(self) -> int:
        return dims(self.recurrence)[-1]

    @functools.cached_property
    def matrix(self) -> ir.Value:
        return self.g.reshape(self.recurrence, [-1, self.size])

    @functools.cached_property
    def biases(self) -> Sequence[ir.Value | None]:
        """The bias of the input and the bias of the recurrence."""
        return unstack(self.g, self.g.reshape(self.bias, [2, -1]), 0) if self.bias else [None] * 2

    @functools.cached_property
    def peephole_rows(self) -> list[ir.Value]:
        g = self.g
        return unstack(g, g.reshape(self.peepholes, [3, self.size]), 0) if self.peepholes else []

    @functools.cached_property
    def gru_matrices(self) -> list[ir.Value]:
        """The recurrence weights of a GRU's two gates, and those of its candidate state."""
        return self.g.split(self.matrix, [2 * self.size, self.size], 0)

    def project(self, x: ir.Value) -> list[ir.Value]:
        """The input's share of the gates at each step, from one product for all steps."""
        g, (steps, batch, features) = self.g, dims(x)
        bias, recurrent_bias = self.biases
        if bias and not self.linear_before_reset:
            bias = g.add(bias, recurrent_bias)
        rows, weights = g.reshape(x, [-1, features]), g.reshape(self.weights, [-1, features])
        return g.split(g.op("Gemm", rows, weights, bias, transB=1), [batch] * steps, 0)

    def activate(self, which: int, x: ir.Value) -> ir.Value:
        clipped = x if self.clip is None else self.g.op("Clip", x, -self.clip, self.clip)
        return self.activations[which](self.g, clipped)

    def rnn(self, projected: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        return [self.activate(0, self.g.op("Gemm", hidden, self.matrix, projected, transB=1))]

    def gru(self, projected: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        g, sizes = self.g, [2 * self.size, self.size]
        gates, candidate = g.split(projected, sizes, 1)
        if self.linear_before_reset:
            recurrent = g.op("Gemm", hidden, self.matrix, self.biases[1], transB=1)
            for_gates, for_candidate = g.split(recurrent, sizes, 1)
            update, reset = g.split(self.activate(0, g.add(gates, for_gates)), [self.size] * 2, 1)
            candidate = g.add(candidate, g.mul(reset, for_candidate))
        else:
            for_gates, for_candidate = self.gru_matrices
            gates = g.op("Gemm", hidden, for_gates, gates, transB=1)
            update, reset = g.split(self.activate(0, gates), [self.size] * 2, 1)
            candidate = g.op("Gemm", g.mul(reset, hidden), for_candidate, candidate, transB=1)
        return [g.add(g.mul(g.sub(1, update), self.activate(1, candidate)), g.mul(update, hidden))]

    def lstm(self, projected: ir.Value, hidden: ir.Value, memory: ir.Value) -> list[ir.Value]:
        g = self.g
        sums = g.split(g.op("Gemm", hidden, self.matrix, projected, transB=1), [self.size] * 4, 1)

        def gate(index: int, seen: ir.Value) -> ir.Value:
            if self.peepholes is None:
                return self.activate(0, sums[index])
            return self.activate(0, g.add(sums[index], g.mul(self.peephole_rows[index], seen)))

        admit = gate(0, memory)
        keep = g.sub(1, admit) if self.input_forget else gate(2, memory)
        memory = g.add(g.mul(keep, memory), g.mul(admit, self.activate(1, sums[3])))
        # As in ONNX Runtime, `clip` bounds the gates' inputs but not the memory.
        return [g.mul(gate(1, memory), self.activations[2](g, memory)), memory]


class _Kind(NamedTuple):
    gates: int
    states: int
    activations: list[str]
    step: Callable[..., list[ir.Value]]


_KINDS = {
    "RNN": _Kind(1, 1, ["Tanh"], _Cell.rnn),
    "GRU": _Kind(3, 1, ["Sigmoid", "Tanh"], _Cell.gru),
    "LSTM": _Kind(4, 2, ["Sigmoid", "Tanh", "Tanh"], _Cell.lstm),
}


@rule(*_KINDS)
def recurrent(
    g: Context,
    x: ir.Value,
    weights: ir.Value,
    recurrence: ir.Value,
    bias: ir.Value | None = None,
    lengths: ir.Value | None = None,
    hidden: ir.Value | None = None,
    memory: ir.Value | None = None,
    peepholes: ir.Value | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[ir.Value | None, ...]:
    if direction not in _BACKWARDS:
        raise Refusal(f"its direction {direction!r} is not one of {', '.join(_BACKWARDS)}")
    kind, count = _KINDS[_layer_type(g)], len(_BACKWARDS[direction])
    initial = [hidden, memory][: kind.states]
    if layout:
        x, initial = g.move_axis(x, 0, 1), [s and g.move_axis(s, 0, 1) for s in initial]
    (steps, batch, features), size = dims(x), hidden_size or dims(recurrence)[-1]
    _need_shape("W", weights, count, kind.gates * size, features)
    _need_shape("R", recurrence, count, kind.gates * size, size)
    _need_shape("sequence_lens", lengths, batch)
    for state in initial:
        _need_shape("initial state", state, count, batch, size)
    lengths, each = _unless_full(lengths, steps), len(kind.activations)
    names = activations or kind.activations * count
    if len(names) < each * count:
        raise Refusal(f"it has {len(names)} activations and needs {each * count}")
    functions = _activations(names, activation_alpha, activation_beta)

    passes = []
    for index, backwards in enumerate(_BACKWARDS[direction]):
        own = {0: slice(index, index + 1)}
        cell = _Cell(
            g,
            g.slice(weights, own),
            g.slice(recurrence, own),
            bias and g.slice(bias, own),
            peepholes and g.slice(peepholes, own),
            functions[index * each : (index + 1) * each],
            clip,
            input_forget,
            linear_before_reset,
        )
        states = [state and g.slice(state, own) for state in initial]
        y, *finals = _forward(cell, _reversed(g, x, lengths) if backwards else x, states, lengths)
        passes.append([_reversed(g, y, lengths) if y and backwards and g.wants(0) else y, *finals])

    results: list[ir.Value | None] = [None] * (1 + kind.states)
    for index in filter(g.wants, range(len(results))):
        joined = g.concat([value for outputs in passes if (value := outputs[index])], -3)
        results[index] = g.move_axis(joined, -2, 0) if layout else joined
    return tuple(results)


def _layer_type(g: Context) -> str:
    """ONNX Runtime's quantised LSTM is lowered here too, once its weights are floats."""
    return "LSTM" if g.node.op_type == "DynamicQuantizeLSTM" else g.node.op_type


def _need_shape(name: str, value: ir.Value | None, *shape: int) -> None:
    if value is not None and dims(value) != shape:
        raise Refusal(f"its {name} has shape {dims(value)}, not {shape}")


def _unless_full(lengths: ir.Value | None, steps: int) -> ir.Value | None:
    known = constant(lengths)
    if known is not None and ((known < 0) | (known > steps)).any():
        raise Refusal(f"its sequence_lens {known.tolist()} do not fit {steps} steps")
    return None if known is not None and (known == steps).all() else lengths


def _reversed(g: Context, x: ir.Value, lengths: ir.Value | None) -> ir.Value:
    """Each row's real steps in reverse. `x` is an input, or a direction's Y."""
    if lengths is None:
        return g.slice(x, {0: slice(None, None, -1)})
    rows = g.reshape(x, [dims(x)[0], *dims(x)[-2:]])
    return g.reshape(reverse_within(g, rows, lengths, 0), dims(x))


def _forward(
    cell: _Cell, x: ir.Value, initial: Sequence[ir.Value | None], lengths: ir.Value | None
) -> Sequence[ir.Value | None]:
    """Y and the final states of one direction, in ONNX's shapes; None for some unwanted ones."""
    g, op_type, (steps, batch, _) = cell.g, _layer_type(cell.g), dims(x)
    state_shape = [1, batch, cell.size]
    if steps * batch == 0:
        shapes = [[steps, *state_shape], *[state_shape] * len(initial)]
        return [g.full(shape, 0, dtype(x)) for shape in shapes]
    # PopART's LSTM returns only the last step's cell state, but a short row ends earlier.
    needs_memories = lengths is not None and g.wants(2)
    standard = [each.name for each in cell.activations] == _KINDS[op_type].activations
    varied = cell.peepholes or cell.input_forget or cell.clip is not None
    if standard and not varied and not needs_memories:
        attrs = {"linear_before_reset": 1} if cell.linear_before_reset else {}
        operands = (x, cell.weights, cell.recurrence, cell.bias, None, *initial)
        y, *finals = g.multi(op_type, *operands, hidden_size=cell.size, **attrs)
        histories = [y]
    else:
        states = _unrolled(cell, x, initial)
        finals = [g.reshape(column[-1], state_shape) for column in states]
        histories = [
            g.reshape(stack(g, column, 0), [steps, *state_shape])
            for column in states[: 1 + needs_memories]
        ]
    if lengths is None:
        return [histories[0], *finals]
    lengths = g.reshape(lengths, [1, 1, batch, 1])
    real = g.op("Less", np.arange(steps, dtype=dtype(lengths)).reshape(-1, 1, 1, 1), lengths)
    histories = [g.where(real, history, 0) for history in histories]
    # A row without steps gets the index -1, which selects zeros, as in ONNX Runtime.
    last = g.sub(lengths, 1)
    return histories[0], *(
        g.reshape(take_along(g, history, last, 0, (1, *state_shape)), state_shape)
        if g.wants(1 + index)
        else None
        for index, history in enumerate(histories)
    )


def _unrolled(
    cell: _Cell, x: ir.Value, initial: Sequence[ir.Value | None]
) -> list[Sequence[ir.Value]]:
    """Compute the layer step by step, and return every state after every step."""
    g, (steps, batch, _) = cell.g, dims(x)
    if steps * _NODES_PER_STEP > MAX_NODES:
        raise Unsupported(
            f"PopART has no operator for this variant, and {steps:,} steps are too many to unroll",
            "Run the sequence in shorter pieces, passing the states on.",
        )
    shape, step, rows = [batch, cell.size], _KINDS[_layer_type(g)].step, []
    states = [g.reshape(s, shape) if s else g.full(shape, 0, dtype(x)) for s in initial]
    for projected in cell.project(x):
        states = step(cell, projected, *states)
        rows.append(states)
    return list(zip(*rows, strict=True))
