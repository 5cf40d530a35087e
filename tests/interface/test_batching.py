"""Joined micro-batches, batch_size, out=, close and preprocess."""

import numpy as np
import onnx
import pytest
from PIL import Image

import ipu_bridge
from ipu_bridge import Preprocess
from ipu_bridge.cli import main
from tests.support import assert_close, lowered_graph, normal, onnx_runtime, parse

W = normal(4, 4)
LINEAR = parse("g (float[N, 4] x) => (y) { y = MatMul(x, w) }", w=W)


@pytest.mark.parametrize("rows", [1, 5, 6, 13])
def test_batch_size_takes_any_rows_with_one_compile(rows):
    model = parse("g (int64[N, 2] x) => (y) { y = Div(n, x) }", n=np.array(100))
    compiled, x = (
        ipu_bridge.compile(model, batch_size=3, batches_per_step=2),
        np.arange(1, 2 * rows + 1).reshape(-1, 2),
    )
    assert_close(compiled(x), 100 // x)  # padding with zeros would stop the run
    assert compiled.signature.inputs[0].shape == (3, 2)


def test_micro_batches_are_joined_along_axis_0_which_scalars_gain():
    model = parse(
        "g (float[2, 4] x, float k) => (y, s) { y = Mul(x, k) s = ReduceSum<keepdims = 0>(y) }"
    )
    compiled, x, k = (
        ipu_bridge.compile(model, batches_per_step=3, replicas=2),
        normal(12, 4),
        normal(6),
    )
    expected = x * k.repeat(2)[:, None]
    assert_close(compiled(x, k)[0], expected)
    assert_close(compiled(x, k)[1], expected.reshape(6, -1).sum(1))
    with pytest.raises(ipu_bridge.InputError, match=r"\(12, 4\).*6 micro-batches"):
        compiled(x[:2], k)


@pytest.mark.parametrize(
    "body",
    [
        "[mix] y = Softmax<axis = 0>(x)",
        "[mix] m = ReduceMean(x, zero) y = Sub(x, m)",
        "t = Transpose(x) [mix] y = MatMul(x, t)",
        "t = Transpose(x) r = Reshape(t, flat) s = Relu(r) [mix] m = ReduceMax(s) y = Div(x, m)",
        "n = Shape<end = 1>(x) r = Range(zero, n, one) c = Cast<to = 1>(r) u = Unsqueeze(c, one) "
        "[mix] j = Concat<axis = 1>(u, x) y = Add(j, half)",
        "u = Unsqueeze(x, one) [mix] m, y = MaxPool<kernel_shape = [2]>(u)",
        "[mix] r = Gather(x, zero) y = Sub(x, r)",
        "[mix] a, b = Split<num_outputs = 2>(x) y = Concat<axis = 0>(b, a)",
        "[mix] a, b = Split<num_outputs = 2>(x) s = Add(a, b) y = Concat<axis = 0>(s, s)",
    ],
)
def test_batch_size_refuses_a_model_that_mixes_rows(body):
    with pytest.raises(ipu_bridge.CompileError, match=r"'mix'.*mixes the rows"):
        ipu_bridge.compile(
            parse(f"g (float[N, 4] x) => (y) {{ {body} }}", zero=[0], one=[1], flat=[-1], half=0.5),
            batch_size=4,
        )


def test_batch_size_accepts_attention_and_refuses_other_shapes():
    model = parse(
        """g (float[N, 4, 4] x) => (y) { s = Transpose<perm = [1, 0, 2]>(x) p = MatMul(s, w)
        q = Transpose<perm = [1, 0, 2]>(p) k = Transpose<perm = [1, 2, 0]>(p) a = MatMul(q, k)
        b = Softmax(a) y = MatMul(b, x) }""",
        w=W,
    )
    x = normal(6, 4, 4)
    assert_close(ipu_bridge.compile(model, batch_size=4)(x), onnx_runtime(model, {"x": x})[0])
    with pytest.raises(ipu_bridge.OptionError, match="free first dimension"):
        ipu_bridge.compile(parse("g (float[1, 4] x) => (y) { y = Relu(x) }"), batch_size=2)
    with pytest.raises(ipu_bridge.CompileError, match="no one axis"):
        ipu_bridge.compile(
            parse("g (float[N, 4] x) => (y) { y = Tile(x, r) }", r=[2, 1]), batch_size=2
        )


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    "body",
    [
        "n = Shape<end = 1>(x) c = Cast<to = 1>(n) [mix] d = Div(x, c) y = Relu(d)",
        "n = Shape<end = 1>(x) p = Slice(table, zero, n, zero) [mix] a = Add(x, p) y = Relu(a)",
        "[mix] p = Pad(x, pads) s = Slice(p, zero, last, zero) y = Sub(x, s)",
        "[mix] m = ReduceMax(x) y = Sub(x, m)",
    ],
)
def test_the_place_and_the_number_of_rows_count_at_any_batch_size(body, batch):
    weights = {"zero": [0], "last": [-1], "pads": [1, 0, 0, 0], "table": normal(9, 4)}
    source = parse(f"g (float[N, 4] x) => (y) {{ {body} }}", **weights)
    with pytest.raises(ipu_bridge.CompileError, match=r"'mix'.*mixes the rows"):
        ipu_bridge.compile(source, batch_size=batch)


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (4, 1), (4, 2)])
def test_an_output_without_rows_is_returned_whole(batch, steps, tmp_path):
    source = parse(
        """g (float[N, 4] x) => (anchors, y, width, zeros) { anchors = Neg(w) y = Transpose(x)
        s = Shape(x) width = Gather(s, one) zeros = ConstantOfShape(s) }""",
        w=W,
        one=1,
    )
    ipu_bridge.compile(source, batch_size=batch, batches_per_step=steps).save(tmp_path / "m.ipub")
    model = ipu_bridge.load(tmp_path / "m.ipub")
    for x in (normal(3, 4), normal(8, 4)):
        for got, expected in zip(model(x), onnx_runtime(source, {"x": x}), strict=True):
            assert_close(got, expected)


def test_an_output_of_the_number_of_rows_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match=r"'y'.*number"):
        ipu_bridge.compile(parse("g (float[N, 4] x) => (y) { y = Shape(x) }"), batch_size=2)


def test_a_model_that_takes_only_one_row_runs_each_alone():
    source, x = (
        parse("g (float[1, 4] x) => (y) { y = LayerNormalization<axis = 0>(x, k) }", k=W[0]),
        W,
    )
    expected = np.concatenate([onnx_runtime(source, {"x": row[None]})[0] for row in x])
    assert_close(ipu_bridge.compile(source, batch_size=1)(x), expected)


def test_a_trial_needs_examples_if_made_up_ids_are_not_valid():
    source = parse(
        """g (int64[N, 2] x) => (y) { i = Sub(x, first) e = Gather(w, i)
        r = Slice(e, last, far, zero, last) t = Tanh(r) y = Slice(t, last, far, zero, last) }""",
        w=W,
        first=100,
        last=[-1],
        far=[-99],
        zero=[0],
    )
    x = np.array([[100, 101], [103, 102], [101, 101]])
    with pytest.raises(ipu_bridge.CompileError, match="Give example_inputs"):
        ipu_bridge.compile(source, batch_size=2)
    assert_close(ipu_bridge.compile(source, batch_size=2, example_inputs=x)(x), np.tanh(W[x - 100]))


def test_a_live_model_that_counts_its_rows_is_refused():
    paddle = pytest.importorskip("paddle")

    class Scaled(paddle.nn.Layer):
        def forward(self, x):
            return x / x.shape[0]

    with pytest.raises(ipu_bridge.CompileError, match="place or number"):
        ipu_bridge.compile(Scaled(), example_inputs=W, batch_size=2)


def test_a_fixed_batch_is_named_as_the_cause():
    with pytest.raises(ipu_bridge.OptionError, match="free first dimension"):
        ipu_bridge.compile(
            parse("g (float[1, 4] x) => (y) { y = Relu(x) }"),
            input_shapes={"x": (1, 4)},
            batch_size=2,
        )


@pytest.mark.parametrize(
    "body",
    [
        "m, i = MaxPool<kernel_shape = [2], strides = [2]>(x) "
        "y = MaxUnpool<kernel_shape = [2], strides = [2]>(m, i)",
        "m, i = MaxPool<kernel_shape = [2]>(x) n, j = MaxPool<kernel_shape = [1]>(x) "
        "first = Slice(j, zero, one, two) y = Sub(i, first)",
        "i = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, i)",
    ],
)
def test_batch_size_accepts_row_numbers_that_do_not_reach_an_output(body):
    model = parse(f"g (float[N, 4, 4] x) => (y) {{ {body} }}", zero=[0], one=[1], two=[2])
    x = normal(7, 4, 4)
    assert_close(ipu_bridge.compile(model, batch_size=4)(x), onnx_runtime(model, {"x": x})[0])


def test_batch_size_accepts_a_loop_over_the_rows():
    model = parse(
        """g (float[N, 4] x) => (y) { a, b = Split<num_outputs = 2>(x)
        p = Softmax(a) q = Softmax(b) c = Concat<axis = 0>(p, q) y = Add(c, x) }"""
    )
    x = normal(5, 4)
    assert_close(ipu_bridge.compile(model, batch_size=2)(x), onnx_runtime(model, {"x": x})[0])


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (2, 1), (3, 2), (4, 1)])
def test_an_output_may_have_its_batch_on_another_axis(batch, steps, tmp_path):
    model = parse(
        """g (float[N, 4, 4] x) => (s, h) { s = Transpose<perm = [1, 0, 2]>(x)
        all, h = RNN<hidden_size = 4>(s, w, w) }""",
        w=W[None] / 2,
    )
    ipu_bridge.compile(model, batch_size=batch, batches_per_step=steps).save(tmp_path / "m.ipub")
    loaded, x = ipu_bridge.load(tmp_path / "m.ipub"), normal(7, 4, 4)
    for got, expected in zip(loaded(x), onnx_runtime(model, {"x": x}), strict=True):
        assert_close(got, expected)
    step = {"x": x[: batch * steps]}
    assert_close(loaded.run(step, on_layer=lambda *_: None)["h"], loaded.run(step)["h"])


def test_too_many_rows_point_to_batch_size():
    with pytest.raises(ipu_bridge.InputError, match="--batch-size"):
        ipu_bridge.compile(LINEAR, input_shapes={"x": (1, 4)})(W)


def test_out_buffers_are_filled_and_returned():
    model, x, wide = ipu_bridge.compile(LINEAR), normal(3, 4), np.zeros((3, 8), np.float32)
    strided = wide[:, ::2]
    assert model(x, out=strided) is strided
    assert_close(wide[:, ::2], x @ W)
    expected = x @ W
    assert model.run({"x": x}, out={"y": x})["y"] is x
    assert_close(x, expected)
    for wrong in (wide, np.zeros((3, 4)), np.broadcast_to(np.float32(0), (3, 4)), (x, x), [0]):
        with pytest.raises(ipu_bridge.InputError):
            model(x, out=wrong)


def test_a_closed_model_says_so():
    with ipu_bridge.compile(LINEAR) as model:
        model(W)
    model.close()
    with pytest.raises(ipu_bridge.Error, match="closed"):
        model(W)


IMAGE = parse("g (float[N, 3, 2, 5] x) => (y) { y = Neg(x) }", opset=11)
BYTES = np.random.default_rng(0).integers(0, 256, (1, 3, 2, 5), np.uint8)
MEAN, STD = np.reshape([0.4, 0.5, 0.6], (3, 1, 1)), np.reshape([0.1, 0.2, 0.3], (3, 1, 1))


@pytest.mark.parametrize(
    ("preprocess", "given", "real"),
    [
        ("0..1", BYTES, BYTES / 255),
        ({"x": "-1..1"}, BYTES, BYTES / 127.5 - 1),
        (Preprocess(mean=MEAN, std=STD), BYTES, (BYTES / 255 - MEAN) / STD),
        (
            Preprocess("0..255", MEAN, layout="nhwc_to_nchw", reverse_channels=True),
            BYTES.transpose(0, 2, 3, 1),
            BYTES[:, ::-1] - MEAN,
        ),
    ],
)
def test_images_cross_as_bytes(preprocess, given, real):
    model = ipu_bridge.compile(IMAGE, preprocess=preprocess, example_inputs=given)
    assert_close(model(given), -real.astype(np.float32))
    assert lowered_graph(model).inputs[0].dtype.name == "UINT8"


@pytest.mark.parametrize(("zero", "offset"), [(np.int8(-3), 128), (np.uint8(7), 0)])
def test_the_models_own_quantisation(zero, offset):
    model = parse(
        "g (float[1, 3, 2, 5] x) => (y) {"
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }",
        s=0.02,
        z=zero,
    )
    expected = (BYTES.astype(np.float32) - offset - zero) * np.float32(0.02)
    assert_close(ipu_bridge.compile(model, preprocess="quantized")(BYTES), expected)


@pytest.mark.parametrize(
    "preprocess", ["quantized", "unit", {"z": "0..1"}, Preprocess(mean=[1, 2, 3, 4])]
)
def test_a_conversion_that_does_not_fit_is_refused(preprocess):
    with pytest.raises(ipu_bridge.OptionError, match="preprocess"):
        ipu_bridge.compile(IMAGE, preprocess=preprocess)


def test_the_command_takes_images_as_they_are_saved(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(IMAGE, "m.onnx")
    picture, upright = Image.fromarray(BYTES[0].transpose(1, 2, 0)), Image.Exif()
    upright[0x0112] = 6
    picture.save("plain.png")
    picture.convert("RGBA").save("alpha.PNG")
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=upright)
    Image.fromarray(np.full((9, 9), 0x8080, np.uint16)).save("deep.png")
    files = ["plain.png", "alpha.PNG", "turned.png", "deep.png"]
    assert main(["run", "m.onnx", *files, "--preprocess", "0..255", "-o", "y.npy"]) == 0
    expected = np.concatenate([BYTES] * 3 + [np.full_like(BYTES, 128)])
    assert_close(np.load("y.npy"), -expected.astype(np.float32))
    assert main(["run", "m.onnx", "plain.png"]) == 2
    assert "--preprocess" in capsys.readouterr().err
