"""Live layers, against their own eager results."""

import ast
import re

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")
nn = paddle.nn


def test_a_layer_is_captured_for_inference_and_left_as_it_was():
    layer = nn.Sequential(nn.Conv2D(2, 3, 3), nn.BatchNorm2D(3), nn.Dropout2D(0.5))
    layer[0].eval()
    before = {name: value.numpy() for name, value in layer.state_dict().items()}
    x = paddle.to_tensor(normal(2, 2, 5, 5), stop_gradient=False)
    result = ipu_bridge.compile(layer, example_inputs=x)(x)
    assert [part.training for part in layer] == [False, True, True]
    assert "forward" not in vars(layer)
    for name, value in layer.state_dict().items():
        assert_close(value.numpy(), before[name], 0)
    layer.eval()
    assert isinstance(result, paddle.Tensor)
    assert_close(result.numpy(), layer(x).numpy())


def test_a_layer_after_to_static_takes_other_shapes():
    layer = paddle.jit.to_static(
        nn.Linear(3, 2), [paddle.static.InputSpec([1, 3])], full_graph=True
    )
    x = normal(4, 3)
    model = ipu_bridge.compile(layer, input_shapes={"input": x.shape})
    assert_close(model(x), x @ layer.weight.numpy() + layer.bias.numpy())


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, ids, scale=2.0, mask=None):
        hidden = self.encoder(self.embedding(ids) * scale, mask)
        return hidden, hidden.argmax(-1)


def test_inputs_by_name_and_several_outputs():
    layer, inputs = Tagger(), {"mask": normal(1, 1, 4, 4), "ids": np.array([[3, 1, 8, 0]])}
    results = ipu_bridge.compile(layer, example_inputs=inputs).run(inputs).values()
    layer.eval()
    expected = layer(**{name: paddle.to_tensor(array) for name, array in inputs.items()})
    for got, wanted in zip(results, expected, strict=True):
        assert_close(got, wanted.numpy())


class DiffersWhenTraced(nn.Layer):
    def forward(self, x):
        y = x.abs()
        return y * 2 if paddle.in_dynamic_mode() else y * 3


def test_an_export_that_differs_is_refused_even_on_zeros():
    with pytest.raises(ipu_bridge.CompileError, match="differs from the live layer"):
        ipu_bridge.compile(DiffersWhenTraced(), example_inputs=np.zeros(3, np.float32))


def test_shapes_are_needed_and_must_fit():
    with pytest.raises(ipu_bridge.OptionError, match="example_inputs"):
        ipu_bridge.compile(nn.Linear(3, 2))
    with pytest.raises(ipu_bridge.CompileError, match="fails on the example inputs"):
        ipu_bridge.compile(nn.Linear(3, 2), example_inputs=normal(2, 4))


class Repeats(nn.Layer):
    def forward(self, x):
        y = x.abs()
        return {"b": [y, x, None], "a": y, "c": x.exp()}


class Ignores(nn.Layer):
    def forward(self, x, unused, sizes, y):
        return (x - y).reshape([sizes.shape[0], -1])


class Variadic(nn.Layer):
    def forward(self, *parts):
        return paddle.concat(parts)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (Repeats, [(2, 3)]),
        (Ignores, [(2, 3), (4,), (3,), (2, 3)]),
        (Variadic, [(2, 3), (1, 3)]),
        (lambda: nn.LSTMCell(3, 4), [(2, 3)]),
        (lambda: nn.LSTM(3, 4), [(2, 5, 3)]),
    ],
    ids=["repeats", "ignores", "variadic", "cell", "lstm"],
)
def test_inputs_and_results_are_those_of_forward(make, shapes):
    paddle.seed(0)
    layer = make()
    model = ipu_bridge.compile(layer, example_inputs=[normal(*shape) for shape in shapes])
    assert not layer._forward_post_hooks
    inputs = [paddle.to_tensor(normal(*shape, seed=i + 1)) for i, shape in enumerate(shapes)]
    expected = [t for t in paddle.utils.flatten(layer(*inputs)) if t is not None]
    for got, wanted in zip(paddle.utils.flatten(model(*inputs)), expected, strict=True):
        assert_close(got.numpy(), wanted.numpy())


class KeywordOnly(nn.Layer):
    def forward(self, x, scale=2.0, *, shift):
        return x * scale - shift


def test_a_keyword_only_input():
    inputs = {"shift": normal(3, seed=1), "x": normal(2, 3)}
    model = ipu_bridge.compile(KeywordOnly(), example_inputs=inputs)
    assert_close(model(**inputs), inputs["x"] * 2 - inputs["shift"])


def test_a_half_precision_layer_is_told_the_way_out():
    layer, x = nn.Linear(3, 2), normal(2, 3)
    layer.to(dtype="float16")
    with pytest.raises(ipu_bridge.CompileError, match=r'layer\.to\(dtype="float32"\)'):
        ipu_bridge.compile(layer, example_inputs=x.astype(np.float16))
    model = ipu_bridge.compile(layer.to(dtype="float32"), example_inputs=x, precision="fp16")
    assert_close(model(x), x @ layer.weight.numpy(), 1e-2)


class Decomposes(nn.Layer):
    def forward(self, x):
        return paddle.linalg.qr(x.abs())[1] + x.exp()


def test_an_unknown_operator_gets_a_cut_that_compiles():
    x = normal(3, 3)
    with pytest.raises(ipu_bridge.CompileError, match="qr") as caught:
        ipu_bridge.compile(Decomposes(), example_inputs=x)
    cut = ast.literal_eval(re.search(r"outputs=(\[.*\])", str(caught.value))[1])
    results = ipu_bridge.compile(Decomposes(), example_inputs=x, outputs=cut)(x)
    assert_close(np.stack(results), np.stack([np.abs(x), np.exp(x)]))


def architectures():
    names = paddle.vision.models.__all__
    return [name for name in names if name.islower()]


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures())
def test_vision_architecture(name):
    paddle.seed(0)
    layer = getattr(paddle.vision.models, name)()
    x = paddle.to_tensor(normal(2, 3, *[299 if "inception" in name else 224] * 2))
    with paddle.no_grad():
        for part in layer.sublayers():  # real statistics keep the activations from vanishing
            if hasattr(part, "_momentum"):
                part._momentum = 0.0
                # With zero shifts a deep random network amplifies rounding so much that
                # Paddle's own float32 result is 1e-4 from its float64 one.
                part.bias.set_value(paddle.uniform(part.bias.shape, min=0.5, max=1.5))
        layer(x)
        layer.eval()
        expected = paddle.utils.flatten(layer(x[:1]))
        exact = paddle.utils.flatten(ipu_bridge.compile(layer, example_inputs=x[:1])(x[:1]))
    for got, wanted in zip(exact, expected, strict=True):
        assert_close(got.numpy(), wanted.numpy(), 1e-4)


@pytest.mark.slow
def test_lenet():
    layer, x = paddle.vision.models.LeNet(), paddle.to_tensor(normal(2, 1, 28, 28))
    assert_close(ipu_bridge.compile(layer, example_inputs=x)(x).numpy(), layer(x).numpy())


class Decorated(nn.Layer):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return self.shifted(x) * 2

    @paddle.jit.to_static(full_graph=False)
    def shifted(self, x):
        return x + 1


@pytest.mark.parametrize(
    "make", [Decorated, lambda: paddle.jit.to_static(nn.Sequential(Decorated()), full_graph=True)]
)
def test_methods_that_to_static_decorates(make):
    layer, x = make(), paddle.to_tensor(normal(2))
    assert_close(ipu_bridge.compile(layer, example_inputs=x)(x).numpy(), (normal(2) + 1) * 2)
    assert_close(layer(x).numpy(), (normal(2) + 1) * 2)


class FailsWhenTraced(nn.Layer):
    def forward(self, x):
        if not paddle.in_dynamic_mode():
            raise KeyError("no such table")
        return x * 2


def test_a_failed_export_shows_its_cause():
    with pytest.raises(ipu_bridge.CompileError, match=r"no such table.*test_capture\.py:\d+"):
        ipu_bridge.compile(FailsWhenTraced(), example_inputs=normal(2))


class Counts(nn.Layer):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("count", paddle.zeros([1]))

    def forward(self, x):
        self.update(self, x)
        return x + self.count


def assign_if_large(layer, x):
    if x.sum() > 10:
        layer.count = layer.count + 1


def write_if_large(layer, x):
    if x.sum() > 10:
        layer.count[0] = layer.count[0] + 1


def assign_to(layer, x):
    paddle.assign(layer.count + x.sum(), layer.count)


def set_value(layer, x):
    layer.count.set_value(layer.count + x.sum())


@pytest.mark.parametrize("update", [assign_if_large, assign_to, set_value])
def test_paddles_ways_to_update_a_buffer(update):
    small, large = paddle.to_tensor([1.0, 2.0]), paddle.to_tensor([10.0, 20.0])
    layer = Counts(update)
    model = ipu_bridge.compile(layer, example_inputs=large)
    for x in (small, large, small, large):
        assert_close(model(x).numpy(), layer(x).numpy())


def test_an_update_that_the_example_does_not_reach_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match=r"can update the buffers \['count'\]"):
        ipu_bridge.compile(Counts(write_if_large), example_inputs=np.float32([1, 2]))


def add_if_large(layer, x):
    if x.sum() > 10:
        layer.count.add_(x[:1])


class AddsToALocal(nn.Layer):
    def forward(self, x):
        y = x * 2
        if x.sum() > 10:
            y.add_(x)
        return y


class UsesTheSum(nn.Layer):
    def forward(self, x):
        y = x * 2
        if x.sum() > 10:
            y = y.add_(x)
        return y


def test_an_in_place_method_that_an_untaken_branch_drops_is_refused():
    small, large = np.float32([1, 2]), np.float32([10, 20])
    for layer in (Counts(add_if_large), AddsToALocal()):
        with pytest.raises(ipu_bridge.CompileError, match="calls add_ in a branch"):
            ipu_bridge.compile(layer, example_inputs=small)
    assert_close(ipu_bridge.compile(UsesTheSum(), example_inputs=small)(large), large * 3)


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, inputs, gain=1.0):
        return self.head(inputs["image"] * inputs["scale"]) * gain


def test_a_layer_with_a_dict_and_a_plain_value_trains():
    paddle.seed(0)
    layer, labels = Detector(), paddle.to_tensor(normal(4, 2))
    inputs = {"scale": paddle.to_tensor(normal(4, 1)), "image": paddle.to_tensor(normal(4, 3))}
    trainer = ipu_bridge.Trainer(
        layer, example_inputs=(inputs, 2.0), loss="mse", optimizer=ipu_bridge.SGD(0.1)
    )
    batches = [(inputs, labels), (inputs, 2.0, labels), {"inputs": inputs, "labels": labels}]
    losses = [*trainer.fit(batches, progress=False), trainer.step(inputs, labels)]
    compiled = ipu_bridge.compile(trainer)
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
    for got in losses:
        loss = nn.functional.mse_loss(layer(inputs, 2.0), labels)
        assert got == pytest.approx(float(loss), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_close(compiled(inputs).numpy(), layer(inputs, 2.0).numpy())
