"""A saved model at other sizes than it declares, against the layer that it was saved from."""

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")


class Recogniser(paddle.nn.Layer):
    """Its rules would take windows, paddings and shapes from declared sizes if they could."""

    def __init__(self):
        super().__init__()
        self.conv = paddle.nn.Conv2D(3, 4, 3, stride=2, padding="SAME")

    def forward(self, x):
        y = paddle.nn.functional.interpolate(self.conv(x), scale_factor=2)
        line = paddle.nn.functional.avg_pool2d(y, [8, 1]).squeeze([2, 3])
        return line, paddle.nn.functional.adaptive_avg_pool2d(y, 2).flatten(1, 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    paddle.seed(0)
    layer, prefix = Recogniser(), str(tmp_path_factory.mktemp("saved") / "model")
    paddle.jit.save(layer, prefix, [paddle.static.InputSpec([1, 3, 8, 12], name="x")])
    return layer, prefix


def check(model, layer, x):
    for got, wanted in zip(model(x), layer(paddle.to_tensor(x)), strict=True):
        assert_close(got, wanted.numpy())


@pytest.mark.parametrize("shape", [(2, 3, 8, 12), (1, 3, 8, 21), (1, 3, 7, 6)])
def test_shapes_and_examples_override(saved, shape):
    layer, prefix = saved
    x = normal(*shape)
    check(ipu_bridge.compile(prefix, input_shapes={"x": shape}, host_fallback=False), layer, x)
    check(ipu_bridge.compile(prefix, example_inputs=[x]), layer, x)


def test_batch_size_overrides(saved):
    layer, prefix = saved
    check(ipu_bridge.compile(prefix, batch_size=2), layer, normal(5, 3, 8, 12))


def test_buckets_override(saved):
    layer, prefix = saved
    model = ipu_bridge.compile(prefix, buckets={3: [12, 20]})
    for width in (12, 20):
        check(model, layer, normal(1, 3, 8, width))


def test_a_call_does_not_override(saved):
    with pytest.raises(ipu_bridge.InputError, match="must have shape"):
        ipu_bridge.compile(saved[1])(normal(1, 3, 8, 20))


def test_a_rank_is_not_overridden(saved):
    with pytest.raises(ipu_bridge.OptionError, match="must have rank 4"):
        ipu_bridge.compile(saved[1], input_shapes={"x": (3, 8, 12)})


def test_a_size_that_the_weights_cannot_take_is_refused(saved):
    with pytest.raises(ipu_bridge.CompileError, match="conv2d"):
        ipu_bridge.compile(saved[1], input_shapes={"x": (1, 5, 8, 12)})


def test_declared_sizes_of_outputs_are_not_reported_before_a_call(tmp_path):
    layer, prefix = paddle.nn.Conv1D(2, 2, 3), str(tmp_path / "model")
    paddle.jit.save(layer, prefix, [paddle.static.InputSpec([1, 2, None], name="x")])
    model = ipu_bridge.compile(prefix, batch_size=4)
    assert model.signature.outputs[0].shape == (None, None, None)
    x = normal(4, 2, 9)
    assert_close(np.asarray(model(x)), layer(paddle.to_tensor(x)).numpy())
