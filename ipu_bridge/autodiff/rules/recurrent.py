"""Gradients of LSTM, GRU and RNN, by unrolling through time.

Every hidden state is in Y, so the gates of all steps are recomputed at once; an LSTM's are
shared with the forward pass. Only what truly depends on the next step is inside the loop.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.autodiff.registry import Forward, Gradients, gradient
from ipu_bridge.autodiff.rules.products import swapped
from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims


class _Layer:
    """What the three rules share of a layer. Each tensor has the shape [steps * batch, width]."""

    def __init__(self, g: Builder, n: Forward, size: int) -> None:
        self.g, self.n, self.size = g, n, size
        self.steps, self.batch, features = dims(n.x)
        weights, recurrence = n.inputs[1:3]
        bias, _, hidden, cell = (*n.inputs[3:], *[None] * 4)[:4]
        self.x, self.y = g.reshape(n.x, [-1, features]), g.reshape(n.y, [-1, size])
        self.weights = g.reshape(weights, [-1, features])
        self.recurrence = g.reshape(recurrence, [-1, size])
        width = dims(self.recurrence)[0]
        bias = g.reshape(bias, [-1]) if bias else g.full([2 * width], 0, F32)
        self.input_bias, self.recurrent_bias = g.split(bias, [width, width], 0)
        self.first_cell = self.state(cell)
        self.previous = self.shifted(self.state(hidden), self.y)
        self.from_input = g.op("Gemm", self.x, self.weights, self.input_bias, transB=1)
        self.from_state = g.op(
            "Gemm", self.previous, self.recurrence, self.recurrent_bias, transB=1
        )
        self._from_y = self.by_step(g.reshape(n.dy, [-1, size])) if n.dy else None

    def state(self, given: ir.Value | None) -> ir.Value:
        shape = [self.batch, self.size]
        return self.g.reshape(given, shape) if given else self.g.full(shape, 0, F32)

    def shifted(self, first: ir.Value, states: ir.Value) -> ir.Value:
        """The state before each step."""
        return self.g.concat([first, self.g.slice(states, {0: slice(-self.batch)})], 0)

    def by_step(self, rows: ir.Value) -> list[ir.Value]:
        return self.g.split(rows, [self.batch] * self.steps, 0)

    def gates(self, rows: ir.Value) -> list[ir.Value]:
        return self.g.split(rows, [self.size] * (dims(rows)[1] // self.size), 1)

    def arriving(self, step: int, from_next: ir.Value) -> ir.Value:
        """The gradient of the hidden state after this step."""
        return self.g.add(from_next, self._from_y[step]) if self._from_y else from_next

    def gradients(
        self,
        d_input: ir.Value,
        d_state: ir.Value,
        d_recurrence: ir.Value | None,
        *initial: ir.Value,
    ) -> Gradients:
        """The operands' gradients, given those of `from_input`, `from_state` and initial states."""
        g = self.g
        found: Sequence[ir.Value | None] = (
            g.op("Gemm", d_input, self.weights),
            g.op("Gemm", swapped(g, d_input), self.x),
            d_recurrence or g.op("Gemm", swapped(g, d_state), self.previous),
            g.concat([g.reduce("ReduceSum", rows, [0]) for rows in (d_input, d_state)], 0),
            None,
            *initial,
        )
        pairs = zip(found, self.n.inputs, strict=False)
        return [g.reshape(d, dims(value)) if d and value else None for d, value in pairs]


def _sigmoid_slope(g: Builder, y: ir.Value) -> ir.Value:
    return g.mul(y, g.sub(1, y))


def _tanh_slope(g: Builder, y: ir.Value) -> ir.Value:
    return g.sub(1, g.mul(y, y))


@gradient("RNN")
def rnn(g: Builder, n: Forward, *, hidden_size: int) -> Gradients:
    layer, sums = _Layer(g, n, hidden_size), []
    slopes, dh = layer.by_step(_tanh_slope(g, layer.y)), layer.state(n.gradients[1])
    for step in reversed(range(layer.steps)):
        sums.append(g.mul(layer.arriving(step, dh), slopes[step]))
        dh = g.op("Gemm", sums[-1], layer.recurrence)
    joined = g.concat(sums[::-1], 0)
    return layer.gradients(joined, joined, None, dh)


@gradient("LSTM")
def lstm(g: Builder, n: Forward, *, hidden_size: int) -> Gradients:
    layer = _Layer(g, n, hidden_size)
    input_gate, output_gate, forget_gate, candidate, cells = (
        gradient_operators.emit(
            g, "LstmHistory", n.inputs, dims(layer.y), steps=[layer.steps], field=[field]
        )
        for field in range(5)
    )
    forget_gates, tanh_cell = layer.by_step(forget_gate), g.op("Tanh", cells)
    to_cell = layer.by_step(g.mul(output_gate, _tanh_slope(g, tanh_cell)))
    slopes = [
        g.mul(candidate, _sigmoid_slope(g, input_gate)),
        g.mul(tanh_cell, _sigmoid_slope(g, output_gate)),
        g.mul(layer.shifted(layer.first_cell, cells), _sigmoid_slope(g, forget_gate)),
        g.mul(input_gate, _tanh_slope(g, candidate)),
    ]
    to_gates, sums = layer.by_step(g.concat(slopes, 1)), []
    dh, dc = map(layer.state, n.gradients[1:])
    for step in reversed(range(layer.steps)):
        dh = layer.arriving(step, dh)
        dc = g.add(dc, g.mul(dh, to_cell[step]))
        sums.append(g.mul(g.concat([dc, dh, dc, dc], 1), to_gates[step]))
        dh, dc = g.op("Gemm", sums[-1], layer.recurrence), g.mul(dc, forget_gates[step])
    joined = g.concat(sums[::-1], 0)
    return layer.gradients(joined, joined, None, dh, dc)


@gradient("GRU")
def gru(g: Builder, n: Forward, *, hidden_size: int, linear_before_reset: int = 0) -> Gradients:
    layer, sizes = _Layer(g, n, hidden_size), [2 * hidden_size, hidden_size]
    inputs, states = layer.gates(layer.from_input), layer.gates(layer.from_state)
    update, reset = (g.op("Sigmoid", g.add(inputs[i], states[i])) for i in (0, 1))
    for_gates, for_candidate = g.split(layer.recurrence, sizes, 0)
    gated = states[2] if linear_before_reset else layer.previous  # what the reset gate multiplies
    recalled = share = g.mul(reset, gated)
    if not linear_before_reset:
        bias = g.split(layer.recurrent_bias, sizes, 0)[1]
        share = g.op("Gemm", recalled, for_candidate, bias, transB=1)
    candidate = g.op("Tanh", g.add(inputs[2], share))
    to_update = layer.by_step(g.mul(g.sub(layer.previous, candidate), _sigmoid_slope(g, update)))
    to_candidate = layer.by_step(g.mul(g.sub(1, update), _tanh_slope(g, candidate)))
    to_reset = layer.by_step(g.mul(gated, _sigmoid_slope(g, reset)))
    updates, resets = layer.by_step(update), layer.by_step(reset)
    dh, gate_sums, candidate_sums = layer.state(n.gradients[1]), [], []
    for step in reversed(range(layer.steps)):
        dh = layer.arriving(step, dh)
        d_sum = g.mul(dh, to_candidate[step])
        d_recalled = d_sum if linear_before_reset else g.op("Gemm", d_sum, for_candidate)
        d_gated = g.mul(d_recalled, resets[step])
        gate_sums.append(
            g.concat([g.mul(dh, to_update[step]), g.mul(d_recalled, to_reset[step])], 1)
        )
        candidate_sums.append(d_sum)
        through = g.op("Gemm", d_gated, for_candidate) if linear_before_reset else d_gated
        dh = g.op("Gemm", gate_sums[-1], for_gates, g.add(g.mul(dh, updates[step]), through))
    d_gates, d_candidate = g.concat(gate_sums[::-1], 0), g.concat(candidate_sums[::-1], 0)
    d_input = g.concat([d_gates, d_candidate], 1)
    if linear_before_reset:
        return layer.gradients(d_input, g.concat([d_gates, g.mul(d_candidate, reset)], 1), None, dh)
    pairs = ((d_gates, layer.previous), (d_candidate, recalled))
    d_recurrence = g.concat([g.op("Gemm", swapped(g, d), read) for d, read in pairs], 0)
    return layer.gradients(d_input, d_input, d_recurrence, dh)
