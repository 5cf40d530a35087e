"""What a sample shows at compile time: that fp16 drifts, and in whichever row."""

import logging

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.inspection import half_accuracy
from tests.support import assert_close, normal, onnx_runtime, parse

# The first product overflows for large inputs, which nothing in the graph shows.
PRODUCTS = """g ({0}[N,8] x) => ({0}[N,8] y) {{
    [up] a = MatMul(x, large) r = Relu(a) [down] y = MatMul(r, small) }}"""
BATCHINGS = [
    {},
    {"batch_size": 4},
    {"batch_size": 4, "batches_per_step": 2},
    {"buckets": {"N": [4]}},
]


def products(element=np.float32):
    eye = np.eye(8, dtype=element)
    name = "float16" if element == np.float16 else "float"
    return parse(PRODUCTS.format(name), large=eye * 512, small=eye / 512)


def sample(last=1.0):
    x = normal(11, 8)
    x[-1] = last
    return x


def warnings(caplog):
    found = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
    return [message for message in found if not message.startswith("Running on")]


@pytest.mark.parametrize("batching", BATCHINGS, ids=str)
def test_fp16_compares_itself_on_every_row(batching, caplog):
    ipu_bridge.compile(products(), precision="fp16", example_inputs=sample(), **batching)
    assert not warnings(caplog)
    ipu_bridge.compile(products(), precision="fp16", example_inputs=sample(500), **batching)
    (message,) = warnings(caplog)
    assert all(part in message for part in ("'y'", "0.74", "MatMul 'up'", 'precision="auto"'))


@pytest.mark.parametrize("batching", BATCHINGS, ids=str)
def test_auto_looks_at_every_row_and_warns_of_no_candidate(batching, caplog):
    x = sample(500)
    model = ipu_bridge.compile(products(), precision="auto", example_inputs=x, **batching)
    assert_close(model(x[-4:]) if batching else model(x)[-4:], np.maximum(x[-4:], 0), 0.01)
    assert not warnings(caplog)


@pytest.mark.parametrize("flags", [[], ["--batch-size", "4"]])
@pytest.mark.parametrize(("last", "status"), [(1, 0), (500, 1)])
def test_check_looks_at_every_row(flags, last, status, tmp_path):
    onnx.save(products(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", sample(last))
    assert main(["check", str(tmp_path / "m.onnx"), str(tmp_path / "x.npy"), *flags]) == status


def test_a_half_file_is_compared_with_its_float32_reading_and_repaired(caplog):
    source, x = products(np.float16), np.float16(sample(500))
    ipu_bridge.compile(source, precision="fp16", example_inputs=x)
    assert "MatMul 'up'" in warnings(caplog)[0]
    model = ipu_bridge.compile(source, precision="auto", example_inputs=x)
    assert_close(model(x), np.maximum(x, 0), 0.01)


@pytest.mark.parametrize(
    "given",
    [
        {"example_inputs": np.zeros((2, 8), np.float32)},
        {"example_inputs": np.ones((2, 8), np.float32)},
        {"input_shapes": {"x": (2, 8)}},
    ],
    ids=["zeros", "ones", "shapes"],
)
def test_examples_that_are_only_shapes_are_not_run(given, monkeypatch):
    monkeypatch.delattr(half_accuracy, "trial_of")
    model, x = ipu_bridge.compile(products(), precision="fp16", **given), normal(2, 8)
    assert_close(model(x), np.maximum(x, 0), 0.01)


def test_examples_that_cannot_run_still_give_shapes(caplog):
    source = parse("g (int64[N] i) => (y) { y = Gather(table, i) }", table=normal(5, 2))
    model = ipu_bridge.compile(source, precision="fp16", example_inputs=np.array([7, 99]))
    i = np.array([1, 4])
    assert_close(model(i), onnx_runtime(source, {"i": i})[0], 0.01)
    assert not warnings(caplog)


def test_the_comparison_leaves_the_state_alone(caplog):
    source = parse(
        "g (float[1,8] x, float[1,8] h) => (y, next) { y = MatMul(x, w) next = Add(h, x) }",
        w=np.eye(8, dtype=np.float32) * 512,
    )
    x = normal(1, 8) * 500
    model = ipu_bridge.compile(source, precision="fp16", state={"h": "next"}, example_inputs=x)
    assert "'y'" in warnings(caplog)[0]
    assert not model.read_state()["h"].any()
