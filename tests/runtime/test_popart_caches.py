"""State that is scattered into or only read, as PopART is given it and as the planner counts it."""

import numpy as np
import pytest

import ipu_bridge
from tests.popart_double.backend import Device
from tests.support import assert_close, normal, onnx_runtime, parse

pytestmark = pytest.mark.own_device
SHAPE = (2, 3, 8, 4)
# How `at`, with a position for each of two rows and two tokens, becomes an index for each element.
INDICES = {
    "rows": "i = Expand(at, shape)",
    "rows after arithmetic": "e = Expand(at, shape) i = Abs(e)",
    "elements": "e = Expand(at, shape) s = Add(e, columns) i = Mod(s, length)",
}
# What comes before and after the scatter, which gives `new` from `old`.
USES = {
    "plain": ("old = Identity(h)", "next = Identity(new) y = Tanh(new)"),
    "returned": ("old = Identity(h)", "next = Identity(new) y = Identity(new)"),
    "unread": ("old = Identity(h)", "next = Identity(new) y = Tanh(x)"),
    "old is read": ("old = Identity(h)", "next = Identity(new) y = Sub(new, h)"),
    "reshaped": ("old = Reshape(h, full)", "next = Flatten<axis = 2>(new) y = Tanh(new)"),
}


@pytest.fixture
def pod(machine):
    machine.devices += [Device(1), Device(2)]
    return machine


def cached(indices, use):
    before, after = USES[use]
    shape = [6, 32] if use == "reshaped" else list(SHAPE)
    text = f"""g (float[2, 3, 2, 4] x, int64[2, 1, 2, 1] at, float{shape} h) => (y, next) {{
        {INDICES[indices]} {before} new = ScatterElements<axis = 2>(old, i, x) {after}
    }}"""
    constants = {"shape": [2, 3, 2, 4], "columns": [0, 1, 2, 3], "length": [8], "full": list(SHAPE)}
    return parse(text, **constants), shape


def operators(pod):
    return [node.op_type for node in pod.sessions[0].proto.graph.node]


@pytest.mark.parametrize(
    ("indices", "use"), [*((i, "plain") for i in INDICES), *(("rows", u) for u in list(USES)[1:])]
)
def test_a_cache_is_written_as_onnx_says(indices, use, pod, tmp_path):
    source, shape = cached(indices, use)
    h = normal(*shape)
    model = ipu_bridge.compile(source, state={"h": "next"}, initial_state={"h": h})
    model.export_onnx(tmp_path / "exported.onnx")
    again = ipu_bridge.compile(tmp_path / "exported.onnx", device="simulator")
    for seed, positions in enumerate([[0, 1, 5, 7], [-1, 2, 3, -4]]):
        x, at = normal(2, 3, 2, 4, seed=seed), np.reshape(positions, (2, 1, 2, 1))
        y, h = onnx_runtime(source, {"x": x, "at": at, "h": h})
        assert_close(model(x, at), y)
        assert_close(again(x, at.astype(np.int32)), y)
        assert_close(model.read_state()["h"], h)
    by_rows = indices != "elements" and use != "old is read"
    assert ("ScatterReduce" in operators(pod)) == by_rows
    assert operators(pod).count("CopyVarUpdate") == 1


def test_a_single_row_is_written_without_scatter_reduce(pod):
    text = """g (float[1, 4] x, int64[1, 1] at, float[3, 4] h) => (y, next) {
        i = Expand(at, row) next = ScatterElements<axis = 0>(h, i, x) y = Neg(next)
    }"""
    model = ipu_bridge.compile(parse(text, row=[1, 4]), state={"h": "next"})
    x = normal(1, 4)
    assert_close(model(x, np.array([[2]])), -np.concatenate([np.zeros((2, 4), x.dtype), x]))
    assert "ScatterReduce" not in operators(pod)


def layers(count, length=256):
    """Each layer has a cache, and state that it only reads. All views of state come first."""
    inputs = ", ".join(f"float[{length * 64}] c{n}, float[64, 64] r{n}" for n in range(count))
    views = " ".join(f"old{n} = Reshape(c{n}, full)" for n in range(count))
    body = " ".join(
        f"""new{n} = ScatterElements<axis = 0>(old{n}, i, x{n})
        s{n} = Gemm<transB = 1>(x{n}, new{n}) p{n} = Softmax(s{n}) m{n} = MatMul(p{n}, new{n})
        x{n + 1} = MatMul(m{n}, r{n})"""
        for n in range(count)
    )
    ends = " ".join(f"C{n} = Reshape(new{n}, flat) R{n} = Identity(r{n})" for n in range(count))
    outputs = ", ".join(f"C{n}, R{n}" for n in range(count))
    text = f"""g (float[1, 64] x0, int64[1, 1] at, {inputs}) => (x{count}, {outputs}) {{
        i = Expand(at, row) {views} {body} {ends}
    }}"""
    state = {f"{kind}{n}": f"{kind.upper()}{n}" for n in range(count) for kind in "cr"}
    first = {f"r{n}": normal(64, 64, seed=n) for n in range(count)}
    source = parse(text, full=[length, 64], flat=[-1], row=[1, 64])
    return source, {"state": state, "initial_state": first}


def test_only_one_cache_at_a_time_is_held_twice():
    source, options = layers(6)
    (ipu,) = ipu_bridge.compile(source, device="simulator", **options).report().ipus
    assert ipu.state_bytes == 6 * 4 * (256 + 64) * 64
    assert 1 <= ipu.activation_bytes / (4 * 256 * 64) < 1.1


@pytest.mark.parametrize("count", [2, 3, 5])
def test_state_stays_on_the_ipu_of_its_layer(count, pod):
    source, options = layers(count)
    sharded = ipu_bridge.compile(source, num_ipus=2, **options)
    whole = ipu_bridge.compile(source, device="simulator", **options)
    for position in range(2):
        inputs = normal(1, 64, seed=position), np.array([[position]])
        assert_close(sharded(*inputs), whole(*inputs))
    assert all(ipu.state_bytes for ipu in sharded.report().ipus)
    assert operators(pod).count("CopyVarUpdate") == count
    homes = {}  # of each variable and its views
    for node in pod.sessions[0].proto.graph.node:
        ipu = next((a.i for a in node.attribute if a.name == "__ipu_number"), None)
        for name in (n for n in node.input if n in homes or n in options["state"]):
            assert homes.setdefault(name, ipu) == ipu
            if node.op_type in ("Reshape", "CopyVarUpdate"):
                homes[node.output[0]] = ipu


def test_state_that_is_neither_read_nor_changed_is_kept(pod):
    source = parse("g (float[2] x, float[2] h) => (y, next) { y = Neg(x) next = Identity(h) }")
    model = ipu_bridge.compile(source, state={"h": "next"}, initial_state={"h": normal(2)})
    assert_close(model(normal(2)), -normal(2))
    assert_close(model.read_state()["h"], normal(2))
    assert "CopyVarUpdate" not in operators(pod)
