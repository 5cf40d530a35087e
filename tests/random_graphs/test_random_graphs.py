"""Random graphs against ONNX Runtime. `pytest -m slow tests/random_graphs` runs 5,000."""

import functools

import onnx
import pytest

import ipu_bridge
from tests.random_graphs.generator import (
    MAX_NODES,
    MIN_NODES,
    generate,
    opsets,
    with_constant_inputs,
)
from tests.support import assert_matches, lowered_ops, onnx_runtime

QUICK, ALL = 200, 5000
sample = functools.cache(generate)


def check(model, feeds):
    print(onnx.printer.to_text(model))  # pytest shows it with a failure
    assert_matches(model, feeds)
    assert_matches(*with_constant_inputs(model, feeds))


@pytest.mark.parametrize("seed", range(QUICK))
def test_sample(seed):
    check(*sample(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ALL))
def test_many(seed):
    check(*generate(seed))


def test_a_seed_gives_one_graph():
    assert generate(1)[0] == sample(1)[0] != sample(2)[0]


def test_the_sample_is_varied():
    """The generator drops what ONNX Runtime refuses, which must not quietly narrow it."""
    models = [sample(seed)[0] for seed in range(QUICK)]
    graphs = [model.graph for model in models]
    assert {model.opset_import[0].version for model in models} == set(opsets())
    assert all(MIN_NODES <= len(graph.node) <= MAX_NODES for graph in graphs)
    op_types = {node.op_type for graph in graphs for node in graph.node}
    assert len(op_types) >= 110
    assert op_types >= {"Pad", "Resize", "Conv", "MaxPool", "Gemm", "LayerNormalization", "Gather"}

    results = [y for seed in range(QUICK) for y in onnx_runtime(*sample(seed))]
    assert {y.dtype.name for y in results} >= {"float32", "int32", "int64", "bool"}
    assert any(y.ndim == 0 for y in results) and any(y.size == 0 for y in results)
    for others in ("input", "initializer"):
        assert any(
            {v.name for v in graph.output} & {v.name for v in getattr(graph, others)}
            for graph in graphs
        )


@pytest.mark.parametrize(
    ("gate", "fused"),
    [("Erf", "GeluErf"), ("Tanh", "Gelu"), ("Sigmoid", "Swish"), ("Sqrt", "GroupNormalization")],
)
def test_the_sample_both_hits_and_misses_a_fusion(gate, fused):
    outcomes = set()
    for model, _ in map(sample, range(QUICK)):
        op_types = {node.op_type for node in model.graph.node}
        if gate in op_types and not any(
            name.endswith(("Normalization", "Gelu")) for name in op_types
        ):
            outcomes.add(fused in lowered_ops(ipu_bridge.compile(model)))
    assert outcomes == {True, False}
