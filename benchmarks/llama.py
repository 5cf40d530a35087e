"""A small seeded Llama, in opset 23's Attention, RMSNormalization and RotaryEmbedding."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from harness import Case
from onnx import TensorProto, helper, numpy_helper

LAYERS, WIDTH, INNER, VOCABULARY = 4, 256, 688, 1000
HEADS, KEY_HEADS, HEAD_SIZE = 8, 2, 32
BATCH, TOKENS = 1, 128


class _Llama:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        angles = np.outer(np.arange(TOKENS), 1e4 ** -np.arange(0, 1, 2 / HEAD_SIZE))
        angles = np.tile(angles, (BATCH, 1, 1)).astype(np.float32)
        self.cos, self.sin = self.constant(np.cos(angles)), self.constant(np.sin(angles))

    def constant(self, data: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(data), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int, mean: float = 0, deviation: float = 1) -> str:
        return self.constant(self.random.normal(mean, deviation, shape).astype(np.float32))

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("MatMul", x, self.weight(inputs, outputs, deviation=inputs**-0.5))

    def norm(self, x: str) -> str:
        scale = self.weight(WIDTH, mean=1, deviation=0.1)
        return self.op("RMSNormalization", x, scale, epsilon=1e-6)

    def heads(self, x: str, count: int) -> str:
        shape = self.constant([BATCH, TOKENS, count, HEAD_SIZE])
        split = self.op("Reshape", self.linear(x, WIDTH, count * HEAD_SIZE), shape)
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def attention(self, x: str) -> str:
        queries = self.op("RotaryEmbedding", self.heads(x, HEADS), self.cos, self.sin)
        keys = self.op("RotaryEmbedding", self.heads(x, KEY_HEADS), self.cos, self.sin)
        mixed = self.op("Attention", queries, keys, self.heads(x, KEY_HEADS), is_causal=1)
        by_token = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        joined = self.op("Reshape", by_token, self.constant([BATCH, TOKENS, WIDTH]))
        return self.linear(joined, WIDTH, WIDTH)

    def feed_forward(self, x: str) -> str:
        gate = self.linear(x, WIDTH, INNER)
        swish = self.op("Mul", gate, self.op("Sigmoid", gate))
        return self.linear(self.op("Mul", swish, self.linear(x, WIDTH, INNER)), INNER, WIDTH)

    def logits(self, tokens: str) -> str:
        x = self.op("Gather", self.weight(VOCABULARY, WIDTH), tokens)
        for _ in range(LAYERS):
            x = self.op("Add", x, self.attention(self.norm(x)))
            x = self.op("Add", x, self.feed_forward(self.norm(x)))
        return self.linear(self.norm(x), WIDTH, VOCABULARY)


def llama_case(folder: Path) -> Case:
    """Write the model and its inputs into `folder`."""
    llama, shape = _Llama(), [BATCH, TOKENS]
    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, shape)
    result = llama.logits(tokens.name)
    logits = helper.make_tensor_value_info(result, TensorProto.FLOAT, [*shape, VOCABULARY])
    graph = helper.make_graph(llama.nodes, "llama", [tokens], [logits], llama.constants)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", input_ids=llama.random.integers(VOCABULARY, size=shape))
    return Case("llama", folder / "model.onnx", "onnx", {tokens.name: shape}, folder / "inputs.npz")
