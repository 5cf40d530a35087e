"""Arguments, results and state of Paddle layers and torch modules, against their eager runs."""

import collections
import copy
import inspect
import types

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.frontends.binding import bindings
from tests.support import assert_close, normal


@pytest.fixture(params=["paddle", "torch"])
def framework(request):
    library = pytest.importorskip(request.param)
    if request.param == "paddle":
        return types.SimpleNamespace(
            name="paddle", Model=library.nn.Layer, tensor=library.to_tensor
        )
    return types.SimpleNamespace(name="torch", Model=library.nn.Module, tensor=library.tensor)


def model_of(framework, forward, **buffers):
    model = type("Net", (framework.Model,), {"forward": forward})()
    for name, data in buffers.items():
        model.register_buffer(name, framework.tensor(data))
    return model


def passed(forward, *keys):
    """The keys that go by position and by name, in the likeliest reading."""
    binding = bindings(inspect.signature(forward), dict.fromkeys(keys, normal(1)), None)[0]
    args, kwargs = binding.call_with({key: key for key in keys})
    return args, list(kwargs)


@pytest.mark.parametrize(
    ("forward", "keys", "args", "kwargs"),
    [
        (lambda a, b=0, c=0: 0, "ca", "a", "c"),
        (lambda a, b=0, c=0, **more: 0, "acxb", "abc", "x"),
        (lambda *args, **more: 0, "xy", "", "xy"),
        (lambda a, b=0: 0, "yx", "yx", ""),
        (lambda a, **more: 0, "x", "x", ""),
        (lambda a, b=0: 0, "xb", "xb", ""),
    ],
)
def test_keys_bind_by_name_or_are_the_users_own_names(forward, keys, args, kwargs):
    assert passed(forward, *keys) == (list(args), list(kwargs))


@pytest.mark.parametrize("keys", ["ax", "abx", "bx", "wxyz"])
def test_a_key_that_forward_cannot_take_is_refused(keys):
    with pytest.raises(ipu_bridge.OptionError, match=r"cannot take .*'x'"):
        passed(lambda a, b=0, c=0: 0, *keys)


def test_a_key_that_only_kwargs_takes(framework):
    def forward(self, ids, mask=None, types=None, positions=None, **kwargs):
        return ids * mask + types

    values = {"ids": [5, 6], "types": [0, 2], "mask": [1, 3], "extra": [1, 0]}
    inputs = collections.UserDict({name: framework.tensor([row]) for name, row in values.items()})
    model = ipu_bridge.compile(model_of(framework, forward), example_inputs=inputs)
    assert model(**inputs).tolist() == [[5, 20]]
    assert [y.tolist() for y in model.run(inputs).values()] == [[[5, 20]]]


Pair = collections.namedtuple("Pair", "low high")


def nested(self, inputs, scale, pair, mask=None, mode="sum"):
    y = inputs["image"] * scale + inputs["more"][0] - pair.low * pair.high
    return {"z": y if mode == "sum" else -y, "a": [y + 1, y * inputs["more"][1]], "none": mask}


def nested_arguments(framework, rows):
    a, b, c, d = (framework.tensor(normal(rows, 3, seed=seed)) for seed in range(4))
    return {"more": [b, 3], "image": a}, 2.0, Pair(c, d), None, "negated"


def test_nested_arguments_plain_values_and_keyed_results(framework, tmp_path):
    source = model_of(framework, nested)
    compiled = ipu_bridge.compile(
        source, example_inputs=nested_arguments(framework, 2), batch_size=2
    )
    compiled.save(tmp_path / "model.ipub")
    inputs, _, pair, *_ = arguments = nested_arguments(framework, 5)
    expected = source(*arguments)
    in_order = [expected["z"], *expected["a"]]
    if framework.name == "paddle":
        in_order = [*expected["a"], expected["z"]]
    for model in (compiled, ipu_bridge.load(tmp_path / "model.ipub")):
        names = [spec.name for spec in model.signature.inputs]
        assert names == ["inputs.more.0", "inputs.image", "pair.0", "pair.1"]
        flat = [inputs["more"][0], inputs["image"], *pair]
        for results in (
            model(*arguments),
            model(inputs, pair),
            copy.copy(model(pair=list(pair), mode="negated", inputs=inputs)),
            model(*flat),
        ):
            assert isinstance(results, tuple)
            assert_close(np.stack(results), np.stack(in_order))
            assert_close(results["a"][1].numpy(), expected["a"][1].numpy())
        for given in ({"inputs": inputs, "pair": pair}, dict(zip(names, flat, strict=True))):
            results = model.run(given)
            assert list(results) == [spec.name for spec in model.signature.outputs]
            assert_close(results["z"], expected["z"].numpy())
            assert results.get("z") is results["z"]
        for wrong, message in [
            ({"scale": 3.0}, r"'scale' was fixed at 2\.0"),
            ({"mask": pair.low}, "'mask' was fixed at None"),
            ({"inputs": inputs | {"more": [pair.low, 4]}}, r"'inputs\.more\.1' was fixed at 3"),
            ({"inputs": inputs | {"other": pair.low}}, "must be a dict with"),
            ({"inputs": {"image": pair.low}}, r"Missing input 'inputs\.more\.0'"),
            ({"pair": [pair.low]}, "must be a tuple of 2"),
        ]:
            with pytest.raises(ipu_bridge.InputError, match=message):
                model(**({"inputs": inputs, "pair": pair} | wrong))


def test_a_key_that_is_another_outputs_name_is_warned_of(caplog):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x):
            return {"mean": x * 2, "pooled": x.mean(0), "relu": x.relu()}

    x = normal(2, 3)
    model = ipu_bridge.compile(Net(), example_inputs=x)
    assert "The keys ['mean'] of forward's result" in caplog.text
    assert_close(model(x)["mean"], x * 2)


def assigns(self, x):
    self.total = self.total + x.sum(0)
    return x + self.total


def adds_in_place(self, x):
    self.total.add_(x.sum(0))
    return x + self.total


def writes_an_element(self, x):
    y = x + self.total
    self.total[1] = y.sum()
    return y


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (assigns, {"buckets": {0: [2, 4]}}),
        (adds_in_place, {"batch_size": 2}),
        (writes_an_element, {}),
    ],
)
def test_a_buffer_that_forward_updates_becomes_state(framework, forward, options):
    source = model_of(framework, forward, total=normal(3))
    model = ipu_bridge.compile(source, example_inputs=np.zeros((2, 3), np.float32), **options)
    assert_close(source.total.numpy(), normal(3), 0)
    for seed in range(3):
        x = framework.tensor(normal(2, 3, seed=seed))
        assert_close(model(x).numpy(), source(x).numpy())
    assert_close(model.read_state()["total"], source.total.numpy())
    model.reset_state()
    assert_close(model.read_state()["total"], normal(3), 0)


def test_a_tensor_that_forward_only_leaves_behind_is_not_state(framework):
    def forward(self, x):
        self.latest = x * 2
        return self.latest + 1

    source = model_of(framework, forward)
    source(framework.tensor(normal(2, 3)))
    model = ipu_bridge.compile(source, example_inputs=normal(2, 3, seed=1), batch_size=4)
    assert_close(model(normal(5, 3)), normal(5, 3) * 2 + 1)
    assert_close(source.latest.numpy(), normal(2, 3) * 2)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_that_no_result_reads_is_not_state(framework, in_place):
    def forward(self, x):
        if in_place:
            self.seen.add_(x.sum(0))
        else:
            self.seen = self.seen + x.sum(0)
        return x * 2

    source = model_of(framework, forward, seen=normal(3))
    model = ipu_bridge.compile(source, example_inputs=normal(2, 3), batch_size=2)
    assert_close(model(normal(5, 3)), normal(5, 3) * 2)
    assert_close(source.seen.numpy(), normal(3), 0)


def test_state_outside_a_buffer_is_refused(framework):
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    source = model_of(framework, forward)
    source.calls = 0
    with pytest.raises(ipu_bridge.CompileError, match=r"sets \['calls'\]"):
        ipu_bridge.compile(source, example_inputs=normal(2))
    assert source.calls == 0


def test_an_input_that_forward_writes_to_is_refused(framework):
    def forward(self, inputs):
        inputs["cache"][0] = inputs["cache"][0] * 1  # no value changes
        return inputs["cache"] * 2

    with pytest.raises(ipu_bridge.CompileError, match=r"writes to the input 'inputs\.cache'"):
        ipu_bridge.compile(model_of(framework, forward), example_inputs=({"cache": normal(2)},))


def test_a_failure_shows_its_cause_and_line(framework):
    def forward(self, x):
        raise ValueError("The width is wrong.\nIt must be even.")

    cause = r"ValueError: The width is wrong\. It must be even; at test_live_models\.py:\d+"
    with pytest.raises(ipu_bridge.CompileError, match=cause):
        ipu_bridge.compile(model_of(framework, forward), example_inputs=normal(3))
