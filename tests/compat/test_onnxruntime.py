"""The same program, on ONNX Runtime and on the adapter."""

import copy
import json

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnx import helper

import ipu_bridge
import ipu_bridge.compat.onnxruntime as ours
from tests.support import assert_close, normal, parse

X = normal(2, 3)


@pytest.fixture
def path(tmp_path):
    model = parse(
        """g (float[n,3] x, float[4] b) => (float[?,?] y, int64[?] best) {
            h = MatMul(x, w)  y = Add(h, b)  best = ArgMax<axis=1, keepdims=0>(y) }""",
        w=normal(3, 4),
        b=normal(4),
    )
    model.producer_name, model.doc_string = "tests", "A layer."
    helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


def assert_same(program):
    for got, expected in zip(program(ours), program(real), strict=True):
        assert_close(got, expected)


def ports(session):
    sides = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(port.name, port.type, port.shape) for port in side] for side in sides]


def test_ports_and_metadata(path):
    session, reference = ours.InferenceSession(path), real.InferenceSession(path)
    session.run(None, {"x": X})
    assert ports(session) == ports(reference)
    for name in dir(real.ModelMetadata):
        if not name.startswith("_"):
            assert getattr(session.get_modelmeta(), name) == getattr(
                reference.get_modelmeta(), name
            )


def test_every_way_to_run(path):
    def program(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.inter_op.allow_spinning", "0")
        session = ort.InferenceSession(
            path.read_bytes(), options, ort.get_available_providers()[-1:]
        )
        value = ort.OrtValue.ortvalue_from_numpy(X)
        yield from session.run(None, {"x": X}, ort.RunOptions())
        yield from session.run(["best", "y"], {"x": X[:1].tolist()})
        yield from session.run([], {"x": value, "b": normal(4, seed=1)})
        yield from session.run(["y"], {"x": value})
        yield session.run_with_ort_values(["y"], {"x": value})[0].numpy()

    assert_same(program)


def test_bound_buffers_are_used_at_each_run(path):
    def program(ort):
        session, x, y = ort.InferenceSession(path), X.copy(), np.zeros((2, 4), np.float32)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("best")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        for _ in range(2):
            session.run_with_iobinding(binding)
            yield from (y.copy(), *binding.copy_outputs_to_cpu())
            x *= -2
        value = ort.OrtValue.ortvalue_from_shape_and_type((2, 4), np.float32)
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", X)
        binding.bind_ortvalue_output("y", value)
        session.run_with_iobinding(binding)
        yield from (value.numpy().copy(), binding.get_outputs()[0].numpy().copy())

    assert_same(program)


def test_settings_that_change_results_are_honoured(path):
    weight = real.OrtValue.ortvalue_from_numpy(normal(3, 4, seed=5))

    def program(ort):
        options = ort.SessionOptions()
        options.add_initializer("w", weight)
        options.add_free_dimension_override_by_name("n", 2)
        session = ort.InferenceSession(path, options)
        assert session.get_inputs()[0].shape == [2, 3]
        return session.run(None, {"x": X})

    assert_same(program)


def test_the_real_session_options_are_taken_unless_they_change_results(path):
    expected = real.InferenceSession(path).run(None, {"x": X})[0]
    session = ours.InferenceSession(path, real.SessionOptions())
    assert_close(session.run(None, {"x": X}, real.RunOptions())[0], expected)
    replacing, flushing = real.SessionOptions(), real.SessionOptions()
    weight = real.OrtValue.ortvalue_from_numpy(normal(3, 4, seed=5))
    replacing.add_initializer("w", weight)
    flushing.add_session_config_entry("session.set_denormal_as_zero", "1")
    for options, message in [(replacing, "replace weights"), (flushing, "denormal")]:
        with pytest.raises(ipu_bridge.OptionError, match=message):
            ours.InferenceSession(path, options)


def test_our_options_by_each_route(path, monkeypatch):
    def rows(**keywords):
        return ours.InferenceSession(path, **keywords).model.signature.inputs[0].shape[0]

    monkeypatch.setenv("IPU_BRIDGE_OPTIONS", '{"batch_size": 2}')
    assert rows() == 2
    models = {"layer.onnx": {"batch_size": 3}, "*other*": {"batch_size": 9}}
    monkeypatch.setenv("IPU_BRIDGE_OPTIONS", json.dumps({"batch_size": 2, "models": models}))
    assert rows() == 3
    assert rows(providers=["IPUExecutionProvider"], provider_options=[{"batch_size": "4"}]) == 4
    assert rows(providers=[("IPUExecutionProvider", {"batch_size": 4})], batch_size=5) == 5
    for text in ("{", "[]", '{"batch": 1}', '{"models": {"*": 1}}'):
        monkeypatch.setenv("IPU_BRIDGE_OPTIONS", text)
        with pytest.raises(ipu_bridge.OptionError, match="IPU_BRIDGE_OPTIONS"):
            rows()


@pytest.mark.uses_host
def test_a_model_that_needs_the_host():
    model = parse("g (float[2,3] x) => (int64[2,k] y) { r = Relu(x) y = NonZero(r) }")
    assert_same(lambda ort: ort.InferenceSession(model.SerializeToString()).run(None, {"x": X}))


@pytest.mark.uses_host
def test_strings_and_maps():
    model = parse(
        """g (string[n] s, float[n,2] x) => (string[n] t, seq(map(int64, float[])) z) {
            t = StringConcat(s, s)  z = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(x) }"""
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    session, reference = (ort.InferenceSession(model.SerializeToString()) for ort in (ours, real))
    feeds = {"s": ["a", "b"], "x": X[:, :2].tolist()}
    assert ports(session) == ports(reference)
    assert list(map(list, session.run(None, feeds))) == list(map(list, reference.run(None, feeds)))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda s: ours.LoraAdapter, "onnxruntime.LoraAdapter"),
        (lambda s: s.run_async, "InferenceSession.run_async"),
        (lambda s: ours.SessionOptions().register_custom_ops_library, "register_custom_ops"),
        (lambda s: setattr(ours.SessionOptions(), "threads", 1), "SessionOptions.threads"),
        (lambda s: ours.SessionOptions().add_session_config_entry("mlas.x", "1"), "mlas.x"),
        (lambda s: s.run(["z"], {"x": X}), "Unknown output 'z'"),
        (lambda s: s.run(None, {}), "Missing input 'x'"),
        (lambda s: s.run(None, {"x": [[1], [2, 3]]}), "this list"),
        (lambda s: s.run(None, {"x": X.astype(float)}), "must be float32"),
        (lambda s: s.io_binding().bind_output("y", "cuda"), "cuda"),
        (lambda s: s.set_providers([("CPUExecutionProvider", {"precision": "fp16"})]), "precision"),
    ],
)
def test_errors_name_what_is_wrong(path, mistake, named):
    with pytest.raises(ipu_bridge.Error, match=named):
        mistake(ours.InferenceSession(path))


def test_a_program_can_ask_what_there_is():
    assert ours.__version__ == real.__version__
    assert not hasattr(ours, "preload_dlls")
    assert all(hasattr(real, name) for name in ours.__all__)


def test_a_session_says_that_it_cannot_be_copied(path):
    with pytest.raises(ipu_bridge.Error, match="Create another one"):
        copy.deepcopy(ours.InferenceSession(path))
