import logging

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.compiler.size_rules import find_rules
from ipu_bridge.dialect.values import stored
from ipu_bridge.executable.executable import MAIN
from tests.popart_double.backend import Device
from tests.support import assert_close, normal, onnx_runtime, parse

W = normal(64, 64)
TOKENS = parse("g (float[N, T, 64] x) => (y) { p = MatMul(x, w) y = Tanh(p) }", w=W)
BUCKETS = {"T": [8, 16, 32]}


def agrees(model, source, **feeds):
    results = model.run(feeds).values()
    for got, expected in zip(results, onnx_runtime(source, feeds), strict=True):
        assert_close(got, expected)


def compiled_variants(model):
    return model._runner.entries[MAIN].variants


@pytest.mark.parametrize("key", ["T", 1, -2])
def test_every_length_runs_without_compiling_again(key, monkeypatch):
    model = ipu_bridge.compile(TOKENS, buckets={key: [16, 8, 32]}, input_shapes={"x": (2, 5, 64)})
    monkeypatch.setattr("ipu_bridge.compiler.building.lower", None)
    assert str(model.signature) == "input  x: float32 (2, T, 64)\noutput y: float32 (2, T, 64)"
    for length in (1, 8, 9, 31, 32):
        agrees(model, TOKENS, x=normal(2, length, 64))
    with pytest.raises(ipu_bridge.InputError, match=r"'x' has 33 along .* largest bucket is 32"):
        model(normal(2, 33, 64))


def test_a_call_takes_the_smallest_bucket_that_holds_it():
    model, cycles = ipu_bridge.compile(TOKENS, buckets=BUCKETS, batch_size=1), []
    for length in (3, 8, 9, 17):
        model(normal(1, length, 64))
        cycles.append(model.report().transfer_bytes // (2 * 64 * 4))
    assert cycles == [8, 8, 16, 32]


@pytest.mark.parametrize("sizes", [[24], [16, 32], [30, 32], [2, 8]])
def test_exactly_the_axes_that_follow_are_cut(sizes):
    source = parse(
        """g (float[1, 1, W] x) => (strided, pairs, doubled, halved, fixed) {
        c = Conv<strides = [2], pads = [1, 1]>(x, k) strided = MaxPool<kernel_shape = [1],
        strides = [3]>(c) t = Transpose<perm = [0, 2, 1]>(x) pairs = MatMul(t, x)
        doubled = Resize(x, , twice) halved = AveragePool<kernel_shape = [2], strides = [2]>(x)
        s = ReduceSum(x) fixed = Mul(s, same_size) }""",
        k=normal(1, 1, 3),
        twice=[1.0, 1.0, 2.0],
        same_size=normal(sizes[-1]),
    )
    model = ipu_bridge.compile(source, buckets={"W": sizes})
    for width in range(2, sizes[-1] + 1):
        agrees(model, source, x=normal(1, 1, width))


@pytest.mark.parametrize(
    ("end", "stride", "sizes"),
    [(5, 1, [16, 32]), (10, 1, [8, 32]), (2, 1, [16]), (999, 32, [64]), (999, 40, [100])],
)
def test_inputs_far_shorter_than_any_bucket_are_cut_right(end, stride, sizes, tmp_path):
    text = "g (float[W] x) => (y) { y = Slice(x, zero, end, zero, stride) }"
    source = parse(text, zero=[0], end=[end], stride=[stride])
    ipu_bridge.compile(source, buckets={"W": sizes}).save(tmp_path / "m.ipub")
    model = ipu_bridge.load(tmp_path / "m.ipub")
    for width in range(1, sizes[-1] + 1):
        agrees(model, source, x=normal(width))


@given(
    layers=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 2)), max_size=4),
    scale=st.integers(1, 4),
    buckets=st.sets(st.integers(700, 2000), min_size=1, max_size=3),
)
def test_the_rule_of_any_stack_of_windows_is_found(layers, scale, buckets):
    def size(n):
        for kernel, stride, padding in layers:
            n = (n + 2 * padding - kernel) // stride + 1
        return n * scale

    rules = find_rules({n: [7, size(n)] for n in buckets}, lambda n: [7, size(n)])
    lengths = range(min(buckets) // 2, max(buckets) + 1)
    assert list(rules) == [1]
    assert list(map(rules[1].size_at, lengths)) == list(map(size, lengths))


@given(
    pools=st.lists(st.integers(1, 4), max_size=3),
    scale=st.integers(1, 4),
    buckets=st.sets(st.integers(2, 300), min_size=1, max_size=3),
)
def test_pools_keep_one_window_of_the_shortest_inputs(pools, scale, buckets):
    def size(n):
        for stride in pools:
            n = max(1, n // stride)
        return n * scale

    rules = find_rules({n: [size(n)] for n in buckets}, lambda n: [size(n)])
    lengths = range(1, max(buckets) + 1)
    size_at = rules[0].size_at if rules else lambda _: size(max(buckets))
    assert list(map(size_at, lengths)) == list(map(size, lengths))


@pytest.mark.parametrize(
    ("body", "buckets", "cause"),
    [
        ("y = Flatten<axis = 0>(x)", {"H": [2, 4], "W": [3, 5]}, "follows both 'H' and 'W'"),
        (
            "t = Transpose(x) p = MatMul(t, x) y = Flatten<axis = 0>(p)",
            {1: [4, 8, 16]},
            "no stride",
        ),
    ],
)
def test_an_axis_that_cannot_be_cut_is_refused(body, buckets, cause):
    source = parse(f"g (float[H, W] x) => (y) {{ {body} }}")
    with pytest.raises(ipu_bridge.CompileError, match=f"'y'.*{cause}"):
        ipu_bridge.compile(source, buckets=buckets, input_shapes={"x": (2, 3)})


SEQUENCE_WEIGHTS = {
    "flat": [-1],
    "last": [-1],
    "far": [-99],
    "one": [1],
    "end": [99],
    "pads": [0, 0, 0, 2],
    "twice": [1, 2],
    "token": normal(2, 1),
    "five": 5.0,
    "start": 0,
    "step": 1,
}


def sequence_model(body):
    return parse(f"g (float[2, T] x) => (y) {{ {body} }}", **SEQUENCE_WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "[bad] f = Reshape(x, flat) y = Tanh(f)",
        "[bad] c = Concat<axis = 1>(x, x) y = Softmax(c)",
        "[bad] y = Concat<axis = 1>(x, token)",
        "[bad] r = Slice(x, last, far, one, last) y = Transpose(r)",
        "[bad] y = Tile(x, twice)",
        "[bad] y = Pad(x, pads, five)",
        "n = Shape<start = 1>(x) [bad] y, i = TopK(x, n)",
    ],
)
def test_padding_before_real_elements_is_refused(body):
    with pytest.raises(ipu_bridge.CompileError, match=r"'bad'.*padding before real elements"):
        ipu_bridge.compile(sequence_model(body), buckets={"T": [4, 8]})


@pytest.mark.parametrize(
    "body",
    [
        "y = Shape(x)",
        "s = Shape(x) n = Gather(s, step) r = Range(start, n, step) y = Sub(n, r)",
    ],
)
def test_an_output_of_the_buckets_size_is_refused(body):
    with pytest.raises(ipu_bridge.CompileError, match=r"'y'.*computed from sizes"):
        ipu_bridge.compile(sequence_model(body), buckets={"T": [4, 8]})


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(x) y = Reshape(t, flat)",
        "y = Concat<axis = 1>(token, x)",
        "y = Concat<axis = 0>(x, x)",
        "y = Pad(x, pads)",
        "r = Slice(x, last, far, one, last) t = Tanh(r) y = Slice(t, last, far, one, last)",
        "c = Concat<axis = 1>(token, x) t = Tanh(c) y = Slice(t, one, end, one)",
        "s = Shape(x) n = Gather(s, step) y = Range(start, n, step)",
        "y = Shape<end = 1>(x)",
    ],
)
def test_real_elements_that_come_first_are_kept(body):
    source = sequence_model(body)
    model = ipu_bridge.compile(source, buckets={"T": [4, 8]})
    for length in range(1, 9):
        agrees(model, source, x=normal(2, length))


def test_a_convolution_may_feel_the_padding_near_its_edge():
    source = parse(
        """g (float[1, 1, T] x) => (y) { p = Pad<mode = "reflect">(x, pads) c = Conv(p, k)
        d = Conv<strides = [2], pads = [1, 1]>(c, k) y = ConvTranspose<strides = [2]>(d, k) }""",
        pads=[0, 0, 1, 0, 0, 1],
        k=normal(1, 1, 3),
    )
    x = normal(1, 1, 21)
    got, (expected,) = (
        ipu_bridge.compile(source, buckets={"T": [32]})(x),
        onnx_runtime(source, {"x": x}),
    )
    assert got.shape == expected.shape
    assert_close(got[..., :16], expected[..., :16])


def test_an_axis_number_covers_the_dimensions_other_places():
    source = parse("g (float[1, T] x, float[T] bias) => (y) { y = Add(x, bias) }")
    agrees(ipu_bridge.compile(source, buckets={1: [4, 8]}), source, x=normal(1, 5), bias=normal(5))


def test_two_dimensions_and_a_value_for_each_input():
    source = parse(
        """g (float[H, W] x, int64[W] ids, float[3] other) => (y, low) {
        e = Gather(table, ids) y = Add(x, e) m = ReduceMin(x) low = Mul(m, other) }""",
        table=normal(9),
    )
    options = {"buckets": {"H": [2, 4], "W": [3, 6]}, "pad_values": {"x": np.inf, "ids": 8}}
    model = ipu_bridge.compile(source, **options)
    agrees(model, source, x=abs(normal(3, 4)) + 1, ids=np.arange(4), other=normal(3))
    with pytest.raises(ipu_bridge.InputError, match="agree along 'W'; got 4 in 'x', 2 in 'ids'"):
        model(normal(3, 4), np.arange(2), normal(3))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 2}, 5),
        ({"batch_size": 2, "batches_per_step": 2}, 7),
        ({"batches_per_step": 3, "input_shapes": {"x": (2, 8, 64)}}, 6),
        ({}, 3),
    ],
)
def test_buckets_compose_with_batches_and_are_saved(options, rows, tmp_path):
    model, x = ipu_bridge.compile(TOKENS, buckets=BUCKETS, **options), normal(rows, 11, 64)
    agrees(model, TOKENS, x=x)
    model.save(tmp_path / "m.ipub")
    for length in (2, 30):
        agrees(ipu_bridge.load(tmp_path / "m.ipub"), TOKENS, x=normal(rows, length, 64))


def test_an_output_with_its_batch_after_the_bucketed_axis():
    source = parse("g (float[N, T, 3] x) => (y) { y = Transpose<perm = [1, 0, 2]>(x) }")
    model = ipu_bridge.compile(source, buckets=BUCKETS, batch_size=2, batches_per_step=2)
    agrees(model, source, x=normal(7, 5, 3))


def test_buckets_for_the_rows_of_each_micro_batch():
    source = parse("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=W)
    agrees(ipu_bridge.compile(source, buckets={0: [4, 8]}, replicas=2), source, x=normal(10, 64))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_weights_are_held_and_stored_once(precision, tmp_path):
    source = parse("g (float[1, T, 512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 512))
    options = {"precision": precision, "device": "simulator"}
    ipu_bridge.compile(source, input_shapes={"x": (1, 32, 512)}, **options).save(tmp_path / "1")
    model = ipu_bridge.compile(source, buckets=BUCKETS, **options)
    model.save(tmp_path / "3")
    assert (tmp_path / "3").stat().st_size < 1.01 * (tmp_path / "1").stat().st_size
    for each in (model, ipu_bridge.load(tmp_path / "3", device="simulator")):
        each(normal(1, 3, 512))
        graphs = [variant.segments[0].model.graph for variant in compiled_variants(each)]
        assert len({stored(graph.initializers["w"]).ctypes.data for graph in graphs}) == 1
        assert len(each._runner.session._shared._arrays) == 1


def test_save_keeps_every_shape_that_was_compiled(tmp_path):
    model = ipu_bridge.compile(TOKENS)
    model(normal(1, 3, 64))
    model.run({"x": normal(1, 5, 64)}, on_layer=lambda *_: None)
    model(normal(1, 3, 64))
    assert model.report().transfer_bytes == 2 * 3 * 64 * 4
    model.save(tmp_path / "m.ipub")
    loaded = ipu_bridge.load(tmp_path / "m.ipub")
    for length in (3, 5):
        agrees(loaded, TOKENS, x=normal(1, length, 64))
    with pytest.raises(ipu_bridge.InputError, match=r"compiled for .*\(1, 5, 64\)"):
        loaded(normal(1, 4, 64))


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_live_model(framework):
    library = pytest.importorskip(framework)
    conv = library.nn.Conv1d if framework == "torch" else library.nn.Conv1D
    layer, tensor = conv(2, 3, 3, stride=2), getattr(library, "to_tensor", None) or library.tensor
    options = {"example_inputs": normal(1, 2, 9), "batch_size": 2}
    model = ipu_bridge.compile(layer, buckets={2: [8, 16]}, **options)
    for width in (3, 8, 10, 15):
        x = normal(3, 2, width)
        assert_close(model(x), layer(tensor(x)).detach().numpy())
    with pytest.raises(ipu_bridge.OptionError, match="by its axis number"):
        ipu_bridge.compile(layer, buckets={"width": [8]}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": [8]}, "must be a dict"),
        ({"buckets": {"T": []}}, "no sizes"),
        ({"buckets": {"T": [0]}}, "whole number"),
        ({"buckets": {"T": "8"}}, "whole number"),
        ({"buckets": {"T": range(1, 99)}}, "limit is 64"),
        ({"buckets": {"width": [8]}}, "no input has a dimension named 'width'"),
        ({"buckets": {2: [8]}}, "no input is free along axis 2"),
        ({"buckets": {"T": [8], 1: [8]}}, "one dimension"),
        ({"buckets": {"N": [8]}, "batch_size": 2}, "both set the rows"),
        ({"pad_values": {"x": 1}}, "no dimension with buckets"),
        ({"buckets": BUCKETS, "pad_values": {"x": "one"}}, "must be a number"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ipu_bridge.OptionError, match=message):
        ipu_bridge.compile(TOKENS, **options)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(TOKENS, "m.onnx")
    np.save("x.npy", x := normal(3, 5, 64))
    flags = ["--buckets", "T=8,16", "--pad-values", "x=1", "--batch-size", "2", "--dump", "passes"]
    assert main(["compile", "m.onnx", "-o", "m.ipub", *flags]) == 0
    assert sorted(path.name for path in (tmp_path / "passes").iterdir()) == ["2x16x64", "2x8x64"]
    assert main(["run", "m.ipub", "x.npy", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), np.tanh(x @ W))
    assert main(["check", "m.onnx", "x.npy", "--precision", "fp32", *flags]) == 0
    assert main(["report", "m.onnx", *flags]) == 0


@pytest.mark.own_device
def test_on_an_ipu_all_buckets_are_compiled_at_the_first_call(machine, caplog):
    machine.devices.append(Device(1))
    model = ipu_bridge.compile(TOKENS, buckets=BUCKETS, batch_size=1)
    for length in (3, 20, 9):
        agrees(model, TOKENS, x=normal(1, length, 64))
        assert len(machine.sessions) == 3
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
