"""Nested loops past the limit are refused early, and those within it are not."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.lowering import registry
from ipu_bridge.lowering.rules import control_flow
from ipu_bridge.lowering.sweep import Sweep
from tests.support import assert_matches, normal, parse


@pytest.fixture(autouse=True)
def unrolled_as_in_training(monkeypatch):
    monkeypatch.setattr(control_flow, "_may_roll", lambda *_: False)


def counted(level, inner, count):
    return f"""Loop<body = b{level} (int64 i{level}, bool c{level}, float[2] s{level})
        => (bool d{level}, float[2] t{level}) {{ d{level} = Identity(c{level}) {inner} }}>
        ({count}, yes, s{level - 1})"""


def while_(level, inner, count):
    """As exporters write `while k < count`."""
    return f"""Loop<body = b{level} (int64 i{level}, bool c{level}, float[2] s{level},
        int64 k{level}) => (bool d{level}, float[2] t{level}, int64 next{level}) {{
            next{level} = Add(k{level}, one) d{level} = Less(next{level}, {count}) {inner} }}>
        ("", yes, s{level - 1}, zero)"""


def nest(*loops, before=""):
    """Each loop is a form and a count, the outermost first. A count may be a tensor's name."""
    text = f"t{len(loops)} = Sin(s{len(loops)})"
    counts = {f"n{level}": n for level, (_, n) in enumerate(loops, 1) if isinstance(n, int)}
    for level, (form, n) in reversed(list(enumerate(loops, 1))):
        results = f"t{level - 1}" + (f", last{level}" if form is while_ else "")
        text = f"{results} = {form(level, text, f'n{level}' if isinstance(n, int) else n)}"
        text = f"{before} {text}" if level == 2 else text
    graph = f"g (float[2] s0) => (float[2] t0) {{ {text} }}"
    return parse(graph, yes=True, zero=0, one=1, **counts)


def scans():
    return parse("""g (float[2] s, float[1000,2] a) => (y) {
        y = Scan<num_scan_inputs = 1, body = outer (float[2] p, float[2] q) => (float[2] r) {
            r = Scan<num_scan_inputs = 1, body = inner (float[2] u, float[2] v) => (float[2] w) {
                w = Add(u, v) }>(p, a) }>(s, a) }""")


@pytest.mark.parametrize(
    "model",
    [
        nest((counted, 1000), (counted, 1000)),
        nest((counted, 3), (counted, 200_000)),
        nest((counted, 100_000), (counted, 3)),
        nest((counted, 100), (counted, 100), (counted, 100)),
        nest(*[(counted, 2)] * 20),
        nest((counted, 5000), (counted, "i1")),
        nest((while_, 1000), (counted, 1000)),
        nest((while_, 1000), (while_, 1000)),
        scans(),
    ],
)
def test_nested_loops_past_the_limit_are_not_unrolled_up_to_it(model, monkeypatch):
    visits, visit = [], Sweep._visit

    def counting(sweep, node):
        visits.append(node)
        visit(sweep, node)

    monkeypatch.setattr(Sweep, "_visit", counting)
    with pytest.raises(ipu_bridge.CompileError, match="limit of 500,000 nodes"):
        ipu_bridge.compile(model)
    assert len(visits) < registry.MAX_NODES / 25


@pytest.mark.parametrize(
    "model",
    [
        nest((counted, 20), (counted, 23)),
        nest((while_, 10), (while_, 25)),
        nest((counted, 29), (counted, "left"), before="left = Sub(n1, i1)"),
        nest((counted, 29), (counted, "i1")),
        nest((counted, 100), (counted, "m"), before="k = Add(i1, one) m = Div(one, k)"),
    ],
)
def test_nested_loops_just_within_the_limit_compile(model, monkeypatch):
    monkeypatch.setattr(registry, "MAX_NODES", 1000)
    assert_matches(model, {"s0": np.abs(normal(2))}, tolerance=1e-4)
