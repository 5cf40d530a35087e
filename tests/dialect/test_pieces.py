"""A graph that is cut into pieces computes what the whole graph does."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.base.dtypes import BOOL, F32, I32
from ipu_bridge.dialect import standard
from ipu_bridge.dialect.pieces import SessionChain
from tests.released.checkpoints import RUNS
from tests.released.executables import CASES
from tests.support import assert_close, normal


def cut_every(monkeypatch, nodes):
    monkeypatch.setattr(standard, "_MOST_NODES_UNCUT", 0)
    monkeypatch.setattr(standard, "_NODES_PER_PIECE", nodes)


@pytest.mark.parametrize("nodes", [1, 2, 3, 100])
def test_values_of_every_kind_cross_a_cut(monkeypatch, nodes):
    cut_every(monkeypatch, nodes)
    data, weight, graph = normal(2, 20), normal(20, 20), standard.StandardGraph()
    x, large = graph.input(F32, data.shape), graph.constant(weight)
    product = graph.op("MatMul", x, large)
    graph.op("Exp", product)  # nothing reads it
    total = graph.op("ReduceSum", x, keepdims=0)
    mask = graph.op("Less", product, total)
    again = graph.op("MatMul", graph.op("Where", mask, product, x), graph.constant(weight))
    is_less = data @ weight < data.sum()
    expected = [
        (product, F32, data @ weight),
        (total, F32, data.sum()),
        (mask, BOOL, is_less),
        (graph.cast(mask, I32), I32, is_less.astype(I32)),
        (again, F32, np.where(is_less, data @ weight, data) @ weight),
        (x, F32, data),
        (graph.constant(weight), F32, weight),
    ]
    names = [graph.output(n, kind, value.shape) for n, kind, value in expected]
    session = graph.session()
    assert isinstance(session, SessionChain)
    for got, (_, _, value) in zip(session.run(names, {x: data}), expected, strict=True):
        assert_close(got, value)


@pytest.mark.parametrize("name", ["onnx_batch_norm", "onnx_dropout", "paddle_pir"])
def test_training_in_pieces_gives_the_same_weights(monkeypatch, name):
    whole, batches = RUNS[name]()
    losses = whole.fit(batches, progress=False)
    cut_every(monkeypatch, 7)
    in_pieces, _ = RUNS[name]()
    assert_close(in_pieces.fit(batches, progress=False), losses)
    for weight, value in whole.weights.items():
        assert_close(in_pieces.weights[weight], value)


@pytest.mark.parametrize("name", CASES)
def test_inference_in_pieces_matches_the_source(monkeypatch, name):
    cut_every(monkeypatch, 1)
    case = CASES[name]
    results = ipu_bridge.compile(case.source, **case.options).run(case.feeds)
    for output, value in case.expected().items():
        assert_close(results[output], value, case.tolerance)


def test_a_graph_that_shares_a_large_constant_stays_whole(monkeypatch):
    cut_every(monkeypatch, 1)
    graph = standard.StandardGraph()
    x, weight = graph.input(F32, (2, 20)), graph.constant(normal(20, 20))
    graph.output(graph.op("MatMul", graph.op("MatMul", x, weight), weight), F32, (2, 20))
    assert not isinstance(graph.session(), SessionChain)
