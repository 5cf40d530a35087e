"""A static program in memory, against Paddle's executor."""

from types import SimpleNamespace

import pytest

import ipu_bridge
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")
static = paddle.static
X = normal(4, 3)


@pytest.fixture
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


@pytest.fixture
def net(static_mode):
    """A program with a loss and an optimizer, whose weights are in a scope of its own."""
    paddle.seed(0)
    main, startup, scope = static.Program(), static.Program(), static.Scope()
    executor = static.Executor(paddle.CPUPlace())
    with static.program_guard(main, startup), static.scope_guard(scope):
        x, label = static.data("x", [-1, 3]), static.data("label", [-1, 2])
        gain = paddle.pir.core.create_persistable_value(
            "float32", [1], name="gain", initializer=paddle.nn.initializer.Constant(3.0)
        )
        hidden = static.nn.fc(x, 2, activation="tanh")
        y = hidden * gain + 1
        loss = ((y - label) ** 2).mean()
        executor.run(startup)
        expected = executor.run(main, {"x": X, "label": X[:, :2]}, [y, hidden])
        paddle.optimizer.Adam().minimize(loss)
    return SimpleNamespace(main=main, scope=scope, y=y, hidden=hidden, expected=expected)


def test_a_program_with_its_scope(net):
    before = str(net.main)
    model = ipu_bridge.compile((net.main, net.scope), outputs=[net.y, net.hidden])
    assert [spec.name for spec in model.signature.inputs] == ["x"]
    for got, wanted in zip(model(X), net.expected, strict=True):
        assert_close(got, wanted)
    assert str(net.main) == before


def test_the_global_scope_is_the_default(net):
    with static.scope_guard(net.scope):
        model = ipu_bridge.compile(net.main, outputs=[net.y])
    assert_close(model(X), net.expected[0])


def test_mistakes_are_named(net):
    with static.program_guard(static.Program()):
        foreign = static.data("z", [1])
    for given, outputs, message in [
        ((net.main, net.scope), (), "no results of its own"),
        ((net.main, net.scope), ["absent"], "no variable named 'absent'"),
        ((net.main, net.scope), [foreign], "not a variable of this program"),
        ((net.main, static.Scope()), [net.y], "Run the startup program"),
        ((net.main, "scope"), [net.y], "goes with its scope"),
    ]:
        with pytest.raises(ipu_bridge.OptionError, match=message):
            ipu_bridge.compile(given, outputs=outputs)


def test_a_loaded_inference_program_has_its_own_results(tmp_path):
    layer, prefix = paddle.nn.Linear(3, 2), str(tmp_path / "model")
    expected = layer(paddle.to_tensor(X)).numpy()
    paddle.jit.save(layer, prefix, [static.InputSpec([None, 3], name="x")])
    paddle.enable_static()
    try:
        with static.scope_guard(static.Scope()):
            program, _, results = static.load_inference_model(prefix, static.Executor("cpu"))
            models = [ipu_bridge.compile(program), ipu_bridge.compile(program, outputs=results)]
    finally:
        paddle.disable_static()
    for model in models:
        assert_close(model(X), expected)


def test_a_legacy_program(static_mode):
    with paddle.pir_utils.OldIrGuard(), static.scope_guard(static.Scope()):
        main, startup, executor = static.Program(), static.Program(), static.Executor("cpu")
        with static.program_guard(main, startup):
            y = static.nn.fc(static.data("x", [-1, 3]), 2, activation="relu")
        executor.run(startup)
        (expected,) = executor.run(main, {"x": X}, [y])
        models = [ipu_bridge.compile(main, outputs=[result]) for result in (y, y.name)]
    for model in models:
        assert_close(model(X), expected)
