"""A cache that the simulator writes in place behaves as one that is fed by hand."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.runtime.simulator.state import Variables
from tests.support import assert_close, normal, onnx_runtime, parse


def caching(reads):
    return parse(
        f"""g (float[2, 1, 3] x, int64[2, 1, 1] at, float[2, 5, 3] cache) => (y, next) {{
        places = Expand(at, shape)
        next = ScatterElements<axis = 1>(cache, places, x)
        y = Neg({reads}) }}""",
        shape=np.array([2, 1, 3]),
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("reads", ["next", "cache"])
def test_a_cache_is_read_before_or_after_its_write(reads, precision):
    source, cache = caching(reads), np.zeros((2, 5, 3), np.float32)
    model = ipu_bridge.compile(source, state={"cache": "next"}, precision=precision)
    x, at = np.empty((2, 1, 3), np.float32), np.empty((2, 1, 1), np.int64)
    got, wanted = [], []
    for step in range(4):
        x[...], at[:, 0, 0] = np.float16(normal(2, 1, 3, seed=step)), (step, 4 - step)
        y, cache = onnx_runtime(source, {"x": x, "at": at, "cache": cache})
        got.append(model(x, at))
        wanted.append(y)
    assert_close(got, wanted, 0)
    with pytest.raises(ipu_bridge.Error):
        model(x + 1, at + 2)
    assert_close(model.read_state()["cache"], cache, 0)
    model.reset_state()
    assert not model.read_state()["cache"].any()


def test_a_cache_is_copied_only_after_another_has_seen_it():
    variables, given = Variables(), np.zeros(3, np.float32)
    variables.arrays["cache"] = given
    own = variables.for_writing("cache", given.dtype)
    assert not np.shares_memory(own, given)
    assert variables.for_writing("cache", given.dtype) is own
    seen = variables.read(["cache"])["cache"]
    assert not np.shares_memory(variables.for_writing("cache", given.dtype), seen)


def test_keys_that_a_group_shares_are_neither_repeated_nor_transposed(monkeypatch):
    """`torch.vmap` leaves a reshape between the transpose and the product."""
    source = parse(
        """g (float[2, 6, 4, 8] q, float[2, 1, 2, 1, 5, 8] k, float[2, 1, 2, 1, 5, 8] cache)
        => (y, next) {
        next = Add(cache, k)
        repeated = Expand(next, groups)
        by_head = Reshape(repeated, heads)
        swapped = Transpose<perm = [0, 1, 2, 4, 3]>(by_head)
        keys = Reshape(swapped, rows)
        y = MatMul(q, keys) }""",
        groups=np.array([2, 1, 2, 3, 5, 8]),
        heads=np.array([2, 1, 6, 5, 8]),
        rows=np.array([2, 6, 8, 5]),
    )
    products, real = [], StandardGraph.times_transposed
    monkeypatch.setattr(
        StandardGraph, "times_transposed", lambda *given: products.append(given) or real(*given)
    )
    q, k = normal(2, 6, 4, 8), normal(2, 1, 2, 1, 5, 8)
    wanted, _ = onnx_runtime(source, {"q": q, "k": k, "cache": np.zeros_like(k)})
    assert_close(ipu_bridge.compile(source, state={"cache": "next"})(q, k), wanted)
    assert products
