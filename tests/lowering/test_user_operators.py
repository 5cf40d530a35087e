"""A user's own rules, compared with NumPy and with the same arithmetic in standard ONNX."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import ipu_bridge
from ipu_bridge.base.user_rules import USER_RULES
from ipu_bridge.cli import main
from ipu_bridge.frontends.paddle.messages import ProgramDesc
from tests.support import assert_close, normal, parse

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests/frontends/paddle/saved"
DOCUMENTED = (ROOT / "docs/custom_operators.md").read_text().split("```python")[1].split("```")[0]
X = normal(2, 3)


@pytest.fixture(autouse=True)
def no_rules_left():
    yield
    USER_RULES.clear()


def model(body="y = example.Squareplus<b=2.0>(x)", output="y", version=1, **weights):
    made = parse(f"g (float[2,3] x) => ({output}) {{ {body} }}", **weights)
    made.opset_import.append(helper.make_opsetid("example", version))
    return made


def squareplus(x, b=2.0):
    return (x + np.sqrt(x * x + b)) / 2


def declare(function, **keywords):
    ipu_bridge.operator("Squareplus", domain="example", **keywords)(function)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3)])
def test_the_documented_rule_runs_and_is_saved(precision, tolerance, tmp_path):
    exec(DOCUMENTED, {})
    ipu_bridge.compile(model(), precision=precision).save(tmp_path / "m.ipub")
    USER_RULES.clear()
    assert_close(ipu_bridge.load(tmp_path / "m.ipub")(X), squareplus(X), tolerance)


def test_operands_attributes_and_several_results():
    @ipu_bridge.operator("Best", domain="example")
    def best(g, x, omitted, k):
        assert omitted is None
        clipped = g.op("Clip", g.op("LeakyRelu", x, alpha=2), None, 1)
        values, places = g.op("TopK", g.op("Reshape", clipped, [-1]), g.array(k), outputs=2)
        return g.sub(g.op("Mish", values), g.const(1.0)), g.div(g.cast(places, x.dtype), x.shape[1])

    x = np.float32([[0.5, -1, 3], [-0.2, 0.1, -4]])
    a, b = ipu_bridge.compile(model("a, b = example.Best(x, , k)", "a, b", k=[4]))(x)
    top = np.float32([1, 0.5, 0.1, -0.4])
    assert_close(a, top * np.tanh(np.log1p(np.exp(top))) - 1)
    assert_close(b, np.float32([2, 0, 4, 3]) / 3)


def test_versions_and_replacing_a_rule_of_ours():
    declare(lambda g, x, b: g.add(x, b))
    declare(lambda g, x, b: g.mul(x, b), since=3)
    assert_close(ipu_bridge.compile(model(version=2))(X), X + 2)
    assert_close(ipu_bridge.compile(model(version=4))(X), X * 2)
    ipu_bridge.operator("Relu")(lambda g, x: g.add(g.op("Relu", x), 1))
    assert_close(ipu_bridge.compile(model("y = Relu(x)"))(X), np.maximum(X, 0) + 1)


def test_it_trains_as_the_standard_operators_do():
    exec(DOCUMENTED, {})
    spelt = "q = Mul(h, h) s = Add(q, two) r = Sqrt(s) t = Add(h, r) y = Div(t, two)"
    losses = []
    for body in ("y = example.Squareplus<b=2.0>(h)", f"two = Constant<value_float=2.0>() {spelt}"):
        source = model(f"h = MatMul(x, w) {body}", w=normal(3, 3))
        trainer = ipu_bridge.Trainer(source, loss="mse", optimizer=ipu_bridge.SGD(0.1))
        losses.append([trainer.step(X, normal(2, 3, seed=1)) for _ in range(4)])
    assert losses[0][-1] < losses[0][0]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.uses_host
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, x: 1 / 0, r"(?s)Traceback.*test_user_operators.py.*1 / 0.*ZeroDivisionError"),
        (lambda g, x: g.op("Sqrtt", x), "no operator 'Sqrtt'"),
        (lambda g, x: g.op("NonZero", x), "(?s)Traceback.*NonZero"),
        (lambda g, x: g.op("MatMul", x, x), "(?s)Traceback.*MatMul"),
        (lambda g, x: g.op("Add", x), "(?s)Traceback.*Add"),
        (lambda g, x: g.op("Softmax", x, dim=1), "no attribute 'dim'"),
        (lambda g, x: g.mul(g.cast(x, np.int32), 0.5), "int32 cannot hold 0.5"),
        (lambda g, x: g.mul(x, 2) if x == 0 else x, "cannot compare"),
        (lambda g, x: g.array(x), "constant_inputs"),
        (lambda g, x: g.refuse("it is too small"), "it is too small"),
        (lambda g, x: None, "returned None"),
        (lambda g, x: (), "0 of 1"),
        (lambda g, x: g.cast(x, np.int32), "int32 in place of float32"),
        (lambda g, x, y: x, "does not take its 1 input"),
    ],
)
def test_a_mistake_is_the_users_though_the_host_could_run_the_node(rule, message):
    ipu_bridge.operator("Relu")(rule)
    with pytest.raises(ipu_bridge.CompileError, match=message) as caught:
        ipu_bridge.compile(model("y = Relu(x)", "float[2,3] y"))
    assert [problem.op_type for problem in caught.value.problems] == ["Relu"]
    assert "sweep.py" not in str(caught.value)


def test_an_attribute_is_never_ignored():
    declare(lambda g, x: x)
    with pytest.raises(ipu_bridge.CompileError, match="unexpected keyword argument 'b'"):
        ipu_bridge.compile(model())


@pytest.mark.uses_host
def test_it_stays_on_the_device_beside_host_segments():
    declare(lambda g, x: g.op("Tile", g.op("Relu", x), [2, 2]))
    source = model("n = Neg(x) t = example.Squareplus(n) y = NonZero(t)")
    expected = np.array(np.nonzero(np.tile(X < 0, (2, 2))))
    assert_close(ipu_bridge.compile(source)(X), expected)
    ipu_bridge.operator("Abs")(lambda g, x: g.add(x, 1))
    with pytest.raises(ipu_bridge.CompileError, match="your rule for Abs runs only on the device"):
        ipu_bridge.compile(model("t = NonZero(x) y = Abs(t)"))


@pytest.mark.parametrize("form", ["pir", "legacy"])
def test_a_paddle_operator(form):
    if form == "pir":
        program = (SAVED / "pir/model.json").read_bytes().replace(b"1.softmax", b"custom_op.mine")
    else:
        description = ProgramDesc.FromString((SAVED / "legacy/model.pdmodel").read_bytes())
        (op,) = (op for op in description.blocks[0].ops if op.type in ("softmax", b"softmax"))
        op.type = b"mine" if isinstance(op.type, bytes) else "mine"
        program = description.SerializeToString()
    source = (program, SAVED / form / "model.pdiparams")
    with pytest.raises(ipu_bridge.CompileError, match="mine"):
        ipu_bridge.compile(source)

    @ipu_bridge.operator("mine", domain="paddle")
    def mine(g, x, *, axis, **others):
        return g.op("Softmax", x, axis=axis)

    values = np.load(SAVED / "values.npz")
    assert_close(ipu_bridge.compile(source)(values["x"]), values["y"])


@pytest.mark.parametrize("given", ["my_operators.py", "my_operators"])
def test_the_command_loads_rules(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_operators.py").write_text(DOCUMENTED)
    Path("m.onnx").write_bytes(model().SerializeToString())
    np.save("x.npy", X)
    assert main(["run", "m.onnx", "x.npy", "-o", "y.npz"]) == 2
    assert main(["run", "m.onnx", "x.npy", "-o", "y.npz", "--operators", given]) == 0
    assert_close(np.load("y.npz")["y"], squareplus(X))
    assert main(["check", "m.onnx", "x.npy", "--operators", given]) == 0


def test_the_command_reports_code_that_cannot_be_imported(tmp_path, capsys):
    (tmp_path / "bad.py").write_text("\n1 / 0")
    for given, text in [
        (tmp_path / "bad.py", 'bad.py", line 2'),
        (tmp_path / "absent.py", "Cannot read"),
        ("absent_module", "No module named"),
    ]:
        assert main(["report", "m.onnx", "--operators", str(given)]) == 2
        assert text in capsys.readouterr().err
