from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from tests.popart_double.backend import Device
from tests.support import assert_close, normal, onnx_runtime, parse

LSTM = parse(
    """g (float[N, T, 3] x, float[1, N, 4] h, float[1, N, 4] c) => (y, h_next, c_next) {
    steps = Transpose<perm = [1, 0, 2]>(x)
    [lstm] y, h_next, c_next = LSTM<hidden_size = 4>(steps, w, r, , , h, c) }""",
    w=normal(1, 16, 3),
    r=normal(1, 16, 4),
)
STATE = {"h": "h_next", "c": "c_next"}
SHAPE = {"x": (2, 5, 3)}
TOTAL = parse("g (int64[1] x, int64[1] sum) => (y, next) { next = Add(sum, x) y = Neg(next) }")


@pytest.fixture(params=["simulator", pytest.param("double", marks=pytest.mark.own_device)])
def on_each_device(request):
    if request.param == "double":
        request.getfixturevalue("machine").devices += [Device(1), Device(2)]


def assert_streams(model, rows=2, lengths=(5, 5, 5), h=None, tolerance=1e-5):
    """The model gives what ONNX Runtime does when the state is fed by hand."""
    c = np.zeros((1, rows, 4), np.float32)
    h = c if h is None else h
    for seed, length in enumerate(lengths):
        x = normal(rows, length, 3, seed=seed)
        y, h, c = onnx_runtime(LSTM, {"x": x, "h": h, "c": c})
        assert_close(model(x), y, tolerance)
    assert_close(model.read_state()["h"], h, tolerance)


@pytest.mark.parametrize(
    "options", [{"input_shapes": SHAPE}, {"batch_size": 2}, {}, {"example_inputs": normal(2, 5, 3)}]
)
def test_a_streaming_lstm(options, on_each_device):
    model = ipu_bridge.compile(LSTM, state=STATE, **options)
    assert [[spec.name for spec in side] for side in vars(model.signature).values()] == [
        ["x"],
        ["y"],
    ]
    assert_streams(model)
    model.reset_state()
    assert_streams(model)


def test_in_half_precision_it_equals_feeding_by_hand(on_each_device):
    options = {"precision": "fp16", "input_shapes": SHAPE}
    model, h, c = ipu_bridge.compile(LSTM, state=STATE, **options), *np.zeros((2, 1, 2, 4), "f4")
    by_hand = ipu_bridge.compile(LSTM, device="simulator", **options)
    for seed in range(4):
        y, h, c = by_hand(x := normal(2, 5, 3, seed=seed), h, c)
        assert_close(model(x), y, 0)
    assert_close(model.read_state()["c"], c, 0)


def test_the_state_outlives_a_change_of_shape(on_each_device):
    model = ipu_bridge.compile(LSTM, state=STATE)
    assert_streams(model, lengths=(5, 2, 5, 3))
    with pytest.raises(ipu_bridge.InputError, match=r"\(1, 3, 4\).*reset_state"):
        model(normal(3, 5, 3))
    model.reset_state()
    assert_streams(model, rows=3)


def test_a_first_value_is_given_saved_and_written(on_each_device, tmp_path):
    first = normal(1, 2, 4)
    with ipu_bridge.compile(LSTM, state=STATE, input_shapes=SHAPE, initial_state={"h": first}) as m:
        assert_streams(m, h=first)
        m.save(tmp_path / "m.ipub")
    model = ipu_bridge.load(tmp_path / "m.ipub")
    assert_streams(model, h=first)
    c = model.read_state()["c"]
    model.write_state({"h": -first})
    assert_close(model.read_state()["c"], c, 0)
    model.write_state({"c": np.zeros_like(c)})
    assert_streams(model, h=-first)
    for wrong in ({"x": first}, {"h": first[0]}, {"h": first.astype(float)}, first):
        with pytest.raises(ipu_bridge.InputError):
            model.write_state(wrong)


def test_the_report_counts_the_state_and_no_transfer_for_it():
    report = ipu_bridge.compile(LSTM, state=STATE, input_shapes=SHAPE).report()
    assert report.ipus[0].state_bytes == 2 * 2 * 4 * 4
    assert report.transfer_bytes == (2 * 5 * 3 + 5 * 2 * 4) * 4


@pytest.mark.own_device
def test_only_the_inputs_and_outputs_cross_to_an_ipu(machine):
    machine.devices.append(Device(1))
    model = ipu_bridge.compile(LSTM, state=STATE, input_shapes=SHAPE)
    for _ in range(3):
        model(normal(2, 5, 3))
    (session,) = machine.sessions
    assert (list(session.inputs), session.anchors) == (["x"], ["y"])
    assert session.calls[-3:] == ["run"] * 3
    assert {tensor.name for tensor in session.proto.graph.initializer} == {"h", "c"}


@pytest.mark.parametrize("element", ["float", "int64", "bool", "uint8", "uint32", "double"])
def test_states_that_swap(element, on_each_device):
    source = parse(
        f"""g ({element}[2] a, {element}[2] b) => (y, a_next, b_next) {{
        y = Identity(a) a_next = Identity(b) b_next = Identity(a) }}"""
    )
    one = np.ones(2, {"float": "f4"}.get(element, element))
    model = ipu_bridge.compile(source, state={"a": 1, "b": 2}, initial_state={"a": one})
    assert [model().tolist() for _ in range(3)] == [[1, 1], [0, 0], [1, 1]]
    assert_close(model.read_state()["b"], one)


def test_a_state_read_and_computed_on_different_ipus(on_each_device):
    source = parse(
        """g (float[2, 4] x, float[2, 4] h) => (y, next) { a = Add(x, h) b = MatMul(a, w)
        [second] c = MatMul(b, w) next = Tanh(c) y = Neg(next) }""",
        w=normal(4, 4),
    )
    model = ipu_bridge.compile(source, state={"h": "next"}, split_at="second", batches_per_step=2)
    x, h, expected = normal(4, 4), np.zeros((2, 4), np.float32), []
    for rows in np.split(x, 2):
        y, h = onnx_runtime(source, {"x": rows, "h": h})
        expected.append(y)
    assert_close(model(x), np.concatenate(expected))


def test_a_model_whose_only_output_is_its_state(on_each_device):
    model = ipu_bridge.compile(TOTAL, state={"sum": "next"}, outputs="next")
    assert [model(np.array([2])) for _ in range(2)] == [(), ()]
    assert model.read_state()["sum"] == 4


def test_each_call_advances_the_state_exactly_once(on_each_device):
    one, options = np.array([1]), {"state": {"sum": "next"}, "precision": "auto"}
    model, layers = ipu_bridge.compile(TOTAL, example_inputs=one, **options), {}
    assert model.run({"x": one}, on_layer=layers.__setitem__)["y"] == -1 == -layers["next"]
    with pytest.raises(ipu_bridge.InputError):
        model(np.array([2**40]))
    with pytest.raises(ipu_bridge.InputError, match="out"):
        model(one, out=np.empty(2, np.int64))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: -model(one).item(), range(40))) == list(range(2, 42))


def test_with_batch_size_a_call_has_exactly_that_many_rows():
    model = ipu_bridge.compile(LSTM, state=STATE, batch_size=2, buckets={"T": [3, 5]})
    assert_streams(model, lengths=(3, 5))
    with pytest.raises(ipu_bridge.InputError, match="Each row has its own state"):
        model(normal(4, 5, 3))


def test_padding_a_call_with_state_is_warned_of_once(caplog):
    model = ipu_bridge.compile(LSTM, state=STATE, batch_size=2, buckets={"T": [5]})
    for _ in range(2):
        assert model(normal(2, 3, 3)).shape == (3, 1, 2, 4)
    assert caplog.text.count("the state has gone through it too") == 1


def test_a_live_model_with_its_batch_on_the_states_second_axis():
    import torch

    class Stream(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 4)

        def forward(self, x, h):
            h = torch.tanh(self.linear(x) + h[0])[None]
            return h[0] * 2, h

    stream, h = Stream(), torch.zeros(1, 3, 4)
    examples = (torch.zeros(1, 3), torch.zeros(1, 1, 4))
    model = ipu_bridge.compile(stream, example_inputs=examples, state={"h": 1}, batch_size=3)
    for seed in range(3):
        y, h = stream(x := torch.tensor(normal(3, 3, seed=seed)), h)
        assert_close(model(x), y.detach())


def test_an_export_compiles_again_with_its_state(tmp_path):
    first = normal(1, 2, 4)
    model = ipu_bridge.compile(LSTM, state=STATE, input_shapes=SHAPE, initial_state={"h": first})
    model.export_onnx(tmp_path / "m.onnx")
    assert_streams(ipu_bridge.compile(tmp_path / "m.onnx"), h=first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["h"]}, "must be a dict"),
        ({"state": {"z": "y"}}, "unknown input 'z'"),
        ({"state": {"h": "h_nxt"}}, "no output 'h_nxt'.*h_next"),
        ({"state": {"h": "h_next", "c": 1}}, "cannot feed two"),
        ({"state": {"h": "y", "c": "c_next"}}, "one dtype and one shape"),
        ({"state": STATE, "replicas": 2}, "replicas=1"),
        ({"state": STATE, "batch_size": 2, "batches_per_step": 2}, "one or the other"),
        ({"initial_state": {"h": normal(1, 2, 4)}}, "unknown input 'h'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ipu_bridge.OptionError, match=message):
        ipu_bridge.compile(LSTM, input_shapes=SHAPE, **options)


def test_the_command_keeps_a_state_and_the_server_refuses_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(TOTAL, "m.onnx")
    np.save("x.npy", np.array([3]))
    flags = ["--state", "sum=next", "--initial-state", "sum=x.npy"]
    assert main(["compile", "m.onnx", "-o", "m.ipub", *flags]) == 0
    assert main(["run", "m.ipub", "x.npy", "-o", "y.npy"]) == 0
    assert np.load("y.npy") == -6
    assert main(["serve", "m.ipub", "--port", "0"]) == 2
    assert "all clients would share" in capsys.readouterr().err
