"""The fused operator behind SimpleRNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.layout import stack

# ONNX's operator, and where Paddle has each of ONNX's gates.
_CELLS = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}


@rule("rnn")
def recurrent(
    g: Emitter,
    x: ir.Value,
    states: Sequence[ir.Value],
    weights: Sequence[ir.Value],
    lengths: ir.Value | None,
    dropout_state: ir.Value | None = None,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int,
    is_bidirec: bool,
    input_size: int = 0,
    dropout_prob: float = 0.0,
    seed: int = 0,
) -> tuple[ir.Value, None, list[ir.Value]]:
    """`weights` holds an input and a hidden matrix for each layer and direction, then biases."""
    (op_type, gates), directions = _CELLS[mode], 1 + is_bidirec
    attrs: dict[str, Any] = {"hidden_size": hidden_size}
    attrs["direction"] = "bidirectional" if is_bidirec else "forward"
    attrs["linear_before_reset"] = 1 if mode == "GRU" else None
    attrs["activations"] = ["Relu"] * directions if mode == "RNN_RELU" else None
    if len(weights) != 4 * num_layers * directions:
        raise Refusal(f"it has {len(weights)} weights, not four for each layer and direction")

    def packed(first: int) -> ir.Value:
        chosen = weights[first : first + 2 * directions : 2]
        parts = g.multi("Split", len(gates), stack(g, chosen), axis=1, num_outputs=len(gates))
        return g.op("Concat", *(parts[gate] for gate in gates), axis=1)

    finals, lengths = [], lengths and g.cast(lengths, I32)
    for layer in range(num_layers):
        first, rows = 2 * layer * directions, ([layer * directions], [(layer + 1) * directions])
        biases = (packed(len(weights) // 2 + first + side) for side in (0, 1))
        parameters = packed(first), packed(first + 1), g.op("Concat", *biases, axis=1)
        initial = [g.op("Slice", state, *rows, [0]) for state in states]
        if layer and dropout_prob:
            x = g.op("Dropout", x, np.float32(dropout_prob))
        y, *last = g.multi(op_type, 1 + len(states), x, *parameters, lengths, *initial, **attrs)
        x = g.reshape(g.transpose(y, [0, 2, 1, 3]), [0, 0, -1])
        if lengths:  # an empty sequence keeps its state, which ONNX leaves open
            is_empty = g.unsqueeze(g.op("Equal", lengths, 0), [1])
            last = [g.op("Where", is_empty, *pair) for pair in zip(initial, last, strict=True)]
        finals.append(last)
    return x, None, [g.op("Concat", *column, axis=0) for column in zip(*finals, strict=True)]


legacy("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*")
