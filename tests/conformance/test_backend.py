"""The `onnx.backend` interface itself."""

import numpy as np
import pytest
from onnx import helper

import ipu_bridge
from ipu_bridge import onnx_backend
from tests.support import assert_close, normal, parse

RESHAPE = "g (float[6] x, int64[2] shape) => (y) { r = Relu(x)  y = Reshape(r, shape) }"


def test_run_node():
    x = normal(2, 5)
    node = helper.make_node("TopK", ["x", "k"], ["values", "positions"])
    results = onnx_backend.run_node(node, [x, np.array([2])])
    assert_close(results["values"], -np.sort(-x)[:, :2])
    assert_close(results[1], np.argsort(-x)[:, :2])


def test_run_node_with_an_omitted_input_and_an_old_opset():
    x = normal(2, 3, 4)
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "m"], ["y"]), [x, x[0, 0, 0]])
    assert_close(y, np.minimum(x, x[0, 0, 0]))
    (y,) = onnx_backend.run_node(helper.make_node("Softmax", ["x"], ["y"]), [x], opset_version=11)
    assert_close(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


def test_only_a_new_static_input_compiles_again(monkeypatch):
    compiled = []

    def recording(source, **options):
        compiled.append(ipu_bridge.compile(source, **options))
        return compiled[-1]

    monkeypatch.setattr(onnx_backend, "compile", recording)
    prepared, shape = onnx_backend.prepare(parse(RESHAPE)), np.zeros(2, np.int64)
    for seed, (target, compilations) in enumerate([((2, 3), 1), ((2, 3), 1), ((3, 2), 2)]):
        x, shape[:] = normal(6, seed=seed), target
        assert_close(prepared.run([x, shape])[0], np.maximum(x, 0).reshape(target))
        assert list(prepared.constant_inputs) == ["shape"]
        assert len(compiled) == compilations


def test_options_reach_the_compiler():
    model, x = parse("g (float[6] x) => (y) { y = Relu(x) }"), normal(6)
    (y,) = onnx_backend.run_model(model, {"x": x}, precision="fp16")
    assert_close(y, np.maximum(x, 0).astype(np.float16).astype(np.float32), tolerance=0)


@pytest.mark.parametrize("inputs", [[normal(6)], {"x": normal(6), "size": np.array([2, 3])}])
def test_wrong_inputs_are_named(inputs):
    with pytest.raises(ipu_bridge.InputError, match=r"takes \['x', 'shape'\]"):
        onnx_backend.run_model(parse(RESHAPE), inputs)


def test_cuda_is_refused():
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(ipu_bridge.DeviceError, match="'CPU'"):
        onnx_backend.prepare(parse(RESHAPE), "CUDA")
