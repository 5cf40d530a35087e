"""Weights of 8 bits or fewer: their values, their bytes on the device, and their expansion."""

import json
import logging

import ml_dtypes
import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.dialect.values import nbytes
from ipu_bridge.lowering.passes.small_weights import pieces
from ipu_bridge.lowering.rules import integer_layers
from ipu_bridge.runtime.simulator.translation import Translation
from tests.popart_double.backend import Device
from tests.support import (
    assert_close,
    assert_matches,
    lowered_graph,
    lowered_ops,
    normal,
    onnx_runtime,
    parse,
)

TIED = """g (int64[2, 3] ids) => (y) {
    rows = Gather(table, ids) h = MatMul(rows, w) t = Tanh(h) head = Transpose(table)
    y = MatMul(t, head)
}"""
PRODUCT = "g (float[{rows}, {depth}] x) => (y) {{ y = MatMul(x, w) }}"
IDS = {"ids": np.array([[0, 5, 300], [-1, 7, 150]])}
TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3}
SHARES = {"int8": 0.55, "int4": 0.3}  # of the bytes in half precision
every_kind = pytest.mark.parametrize("weights", SHARES)
every_precision = pytest.mark.parametrize("precision", TOLERANCES)


def levels(low, high, *shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def on_the_grid(weights, rows, length):
    """A matrix that rounding leaves as it is: every 64 of a row reach the lowest level."""
    lowest = -128 if weights == "int8" else -8
    whole = levels(lowest, -lowest - 1, rows, length)
    whole[:, ::64] = lowest
    return (whole * normal(rows, 1).clip(0.2) / lowest / 8).astype(np.float32)


def tied_model(weights):
    return parse(TIED, table=on_the_grid(weights, 301, 128), w=on_the_grid(weights, 128, 128).T)


def weight_bytes(model):
    return sum(ipu.weight_bytes for ipu in model.report().ipus)


def largest_floats(model):
    results = (value for node in lowered_graph(model) for value in node.outputs)
    return max(nbytes(value) for value in results if value.dtype.is_floating_point())


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2**14)
    monkeypatch.setattr(integer_layers, "PIECE_BYTES", 2**14)


@every_kind
@every_precision
@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_tied_table_is_exact_and_held_once(weights, precision, in_pieces, request, tmp_path):
    if in_pieces:
        request.getfixturevalue("small_pieces")
    options = {"weights": weights, "precision": precision, "tolerance": TOLERANCES[precision]}
    model = assert_matches(tied_model(weights), IDS, **options)
    allowed = SHARES[weights] * 2 * (301 + 128) * 128
    assert weight_bytes(model) <= allowed
    assert (largest_floats(model) <= 2**14) == in_pieces
    model.save(tmp_path / "m.ipub")
    assert (tmp_path / "m.ipub").stat().st_size < allowed + 20_000
    assert_close(ipu_bridge.load(tmp_path / "m.ipub").run(IDS)["y"], model.run(IDS)["y"], 0)


@pytest.mark.own_device
@every_kind
def test_the_driver_is_given_bytes(weights, machine, small_pieces):
    machine.devices.append(Device(1))
    with assert_matches(tied_model(weights), IDS, weights=weights) as model:
        assert model.device.kind == "ipu"


@pytest.mark.parametrize(("weights", "steps"), [("int8", 127.5), ("int4", 7.5)])
@pytest.mark.parametrize("shape", [(17, 99), (131, 33), (200, 7), (256, 64)])
def test_no_weight_moves_by_more_than_half_a_step(weights, steps, shape):
    w = normal(*shape) * np.logspace(-9, 6, shape[1], dtype=np.float32)
    w[:, 3] = 0
    source = parse(PRODUCT.format(rows=shape[0], depth=shape[0]), w=w)
    got = np.asarray(ipu_bridge.compile(source, weights=weights)(np.eye(shape[0], dtype="f4")))
    assert (np.abs(got - w) <= np.abs(w).max(0) / steps * 0.5001).all()
    assert (got != w).any()


@every_kind
def test_a_lookup_expands_only_its_rows(weights):
    text = "g (int64[2, 3] ids) => (y) { y = Gather(table, ids) }"
    model = assert_matches(parse(text, table=on_the_grid(weights, 301, 128)), IDS, weights=weights)
    assert largest_floats(model) == 6 * 128 * 4
    with pytest.raises(ipu_bridge.InputError, match="ids"):
        model.run({"ids": IDS["ids"] + 1})


def test_a_weight_with_two_readers_is_expanded_for_each():
    text = "g (float[2, 64] x) => (y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
    source = parse(text, w=on_the_grid("int4", 64, 64).T)
    model = assert_matches(source, {"x": normal(2, 64)}, weights="int4")
    assert lowered_ops(model).count("Floor") == 2
    assert weight_bytes(model) < 64 * 64 * 0.6


def test_kept_layers_and_infinite_tables_stay_floats():
    source = parse(PRODUCT.format(rows=2, depth=64), w=normal(64, 64))
    assert_matches(source, {"x": normal(2, 64)}, weights="int4", keep_fp32=["y"])
    masks = np.triu(np.full((301, 32), -np.inf, np.float32))
    source = parse("g (int64[2, 3] ids) => (y) { y = Gather(table, ids) }", table=masks)
    assert_matches(source, IDS, weights="int8")


@pytest.mark.parametrize("use", ["y = Mul(x, rows)", "a = Add(x, rows) y = Softmax(a)"])
def test_tables_of_factors_and_of_scores_stay_floats(use):
    text = f"g (int64[2, 3] ids, float[2, 3, 32] x) => (y) {{ rows = Gather(table, ids) {use} }}"
    feeds = IDS | {"x": normal(2, 3, 32)}
    assert_matches(parse(text, table=normal(301, 32)), feeds, weights="int4")


@every_precision
@pytest.mark.parametrize("kind", ["int8", "uint8", "int4", "uint4"])
@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ("axis=1", (96,)),
        ("axis=0", (75,)),
        ("axis=0, block_size=16", (5, 96)),
        ("axis=1, block_size=32", (75, 3)),
    ],
)
def test_dequantized_weights_stay_small(kind, attributes, scales, precision, small_pieces):
    element = getattr(ml_dtypes if "4" in kind else np, kind)
    limits = ml_dtypes.iinfo(element)
    text = f"""g (float[2, 75] x) => (y) {{
        w = DequantizeLinear<{attributes}>(q, scale, zero) y = MatMul(x, w)
    }}"""
    q, zero = (levels(limits.min, limits.max, *s, dtype=element) for s in ((75, 96), scales))
    source = parse(text, 21, q=q, scale=np.abs(normal(*scales)) / 50 + 1e-3, zero=zero)
    feeds = {"x": normal(2, 75)}
    model = assert_matches(source, feeds, precision=precision, tolerance=TOLERANCES[precision])
    assert weight_bytes(model) <= 80 * 96 * limits.bits / 8 + 8 * zero.size + 16


@every_precision
def test_a_dynamically_quantized_product(precision, small_pieces):
    text = """g (float[4, 600] x) => (y) {
        a, a_scale, a_zero = DynamicQuantizeLinear(x) total = MatMulInteger(a, q, a_zero, zero)
        real = Cast<to=1>(total) step = Mul(a_scale, scale) y = Mul(real, step)
    }"""
    q, zero = levels(0, 255, 600, 40, dtype=np.uint8), levels(100, 150, 40, dtype=np.uint8)
    source = parse(text, q=q, zero=zero, scale=np.abs(normal(40)) / 50 + 1e-3)
    feeds = {"x": normal(4, 600)}
    model = assert_matches(source, feeds, precision=precision, tolerance=TOLERANCES[precision])
    products = [node for node in lowered_graph(model) if node.op_type == "Gemm"]
    assert {node.outputs[0].dtype.bitwidth for node in products} == {int(precision[2:])}
    assert largest_floats(model) <= 256 * 40 * 4
    assert weight_bytes(model) < 1.05 * q.size


def test_tiny_scales_are_not_rounded_to_half():
    text = "g (float[2, 64] x) => (y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }"
    source = parse(text, q=levels(-128, 127, 64, 64), scale=np.float32(1.04e-6))
    assert_matches(source, {"x": normal(2, 64) * 100}, precision="fp16", tolerance=2e-3)


@pytest.mark.parametrize("options", [{}, {"buckets": {"n": [2, 4]}}])
def test_the_simulator_expands_while_it_loads(options, monkeypatch):
    source = parse(PRODUCT.format(rows="n", depth=64), w=on_the_grid("int4", 64, 64).T)
    written, write = {}, Translation.node

    def record(self, node):
        written.setdefault(self, set()).add(node.op_type)
        write(self, node)

    monkeypatch.setattr(Translation, "node", record)
    assert_matches(source, {"x": normal(2, 64)}, weights="int4", **options)
    assert {"Gemm"} in written.values()
    assert not any({"Gemm", "Floor"} <= kinds for kinds in written.values())


def test_the_planner_counts_the_expansion():
    source = parse(PRODUCT.format(rows=2, depth=512), w=normal(512, 512))
    reports = [
        ipu_bridge.compile(source, precision="fp16", weights=weights).report()
        for weights in ("float", "int8", "int4")
    ]
    assert reports[0].cycles < reports[1].cycles < reports[2].cycles
    assert all(report.memory_bytes > 512 * 512 * 2 for report in reports)


def test_the_error_is_not_blamed_on_half_precision(tmp_path, capsys, caplog):
    source, x = parse(PRODUCT.format(rows=2, depth=64), w=normal(64, 64)), normal(2, 64)
    with caplog.at_level(logging.WARNING):
        ipu_bridge.compile(source, weights="int4", precision="fp16", example_inputs=x)
    assert "half precision" not in caplog.text
    auto = ipu_bridge.compile(source, weights="int4", precision="auto", example_inputs=x)
    assert not auto.keep_fp32

    onnx.save(source, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    command = ["check", str(tmp_path / "m.onnx"), "--input", str(tmp_path / "x.npy")]
    assert main([*command, "--weights", "int4"]) == 1
    said = capsys.readouterr().out
    assert "the cause is --weights int4" in said
    assert "--precision" not in said
    assert main([*command, "--weights", "int4", "--json"]) == 1
    found, (expected,) = json.loads(capsys.readouterr().out), onnx_runtime(source, {"x": x})
    error = np.abs(np.asarray(auto(x)) - expected).max() / np.abs(expected).max()
    assert found["first"]["error"] == pytest.approx(error, rel=0.05)
    assert found["ok_with_float_weights"]


def test_training_is_refused():
    source = parse(PRODUCT.format(rows=2, depth=64), w=normal(64, 64))
    with pytest.raises(ipu_bridge.OptionError, match=r"compile\(trainer, weights='int8'\)"):
        ipu_bridge.Trainer(source, loss="mse", optimizer=ipu_bridge.SGD(0.1), weights="int8")


@every_kind
def test_a_table_too_large_for_one_ipu_is_split_and_still_held_once(weights, monkeypatch):
    monkeypatch.setattr("ipu_bridge.compiler.building.largest_weight", lambda options: 17_000)
    model = assert_matches(tied_model(weights), IDS, weights=weights)
    assert max(map(nbytes, lowered_graph(model).initializers.values())) <= 17_000
    assert weight_bytes(model) <= SHARES[weights] * 2 * (301 + 128) * 128


@every_kind
def test_a_half_source(weights):
    text = PRODUCT.format(rows=2, depth=64).replace("float", "float16")
    source = parse(text, w=on_the_grid(weights, 64, 64).T.astype(np.float16))
    feeds = {"x": normal(2, 64, dtype=np.float16)}
    model = assert_matches(source, feeds, weights=weights, tolerance=TOLERANCES["fp16"])
    assert weight_bytes(model) <= SHARES[weights] * 2 * 64 * 64


@every_precision
def test_a_weight_in_a_loop(precision):
    text = """g (float[2, 64] x) => (y) {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[2, 64] h) => (d, n) {
            d = Identity(c) a = MatMul(h, w) n = Sigmoid(a)
        }>
    }"""
    source = parse(text, w=on_the_grid("int4", 64, 64).T, trips=np.int64(300), go=np.True_)
    options = {"weights": "int4", "precision": precision, "tolerance": TOLERANCES[precision]}
    model = assert_matches(source, {"x": normal(2, 64)}, **options)
    assert "Loop" in lowered_ops(model)
    assert weight_bytes(model) < 64 * 64 * 0.6
