"""Run a dialect graph on made-up inputs, for questions that its structure leaves open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I32, Array, Dims, DType
from ipu_bridge.dialect.evaluate import evaluate
from ipu_bridge.dialect.loops import body_of, carried_count, most_trips
from ipu_bridge.dialect.traversal import needed_nodes
from ipu_bridge.dialect.values import attributes, dims, dtype, is_absent, operands, stored
from ipu_bridge.interface.rows import repeated_to

# Both sides do the same float32 arithmetic, and only the order of a sum may differ.
_TOLERANCE = 5e-5
# The bounds of floats and of integers, for each draw. Integers may be ids, lengths, masks or
# divisors, so some draws keep them small and one leaves out zero.
_RANGES = (((-2, 2), (0, 2)), ((0.1, 1), (1, 4)), ((-6, 6), (0, 12)))


def draws(
    graph: ir.Graph, shapes: Sequence[Dims], examples: Mapping[str, Array]
) -> Iterator[list[Array]]:
    """Seeded inputs of these shapes. The graph need not accept all of them."""
    rng = np.random.default_rng(0)

    def drawn(element: DType, shape: Dims, floats: tuple[float, float], ints: Dims) -> Array:
        if element.kind == "f":
            return rng.uniform(*floats, shape).astype(element)
        low, high = (0, 2) if element.kind == "b" else ints
        return rng.integers(low, high, shape).astype(element)

    def like(example: Array, element: DType, shape: Dims) -> Array:
        """Rows beyond the example's are shuffles of them, since equal rows would hide mixing."""
        data = np.array(repeated_to(example, shape), element)
        if data.ndim and example.ndim:
            data[len(example) :] = rng.permuted(data[len(example) :], axis=-1)
        return data

    wanted = [(v.name or "", dtype(v), s) for v, s in zip(graph.inputs, shapes, strict=True)]
    if all(name in examples for name, _, _ in wanted):
        yield [like(examples[name], element, shape) for name, element, shape in wanted]
    for floats, ints in _RANGES:
        yield [drawn(element, shape, floats, ints) for _, element, shape in wanted]


def results_of(
    graph: ir.Graph, inputs: Sequence[Array], wanted: Sequence[ir.Value]
) -> list[Array] | None:
    """The wanted values, or None if the graph cannot take these inputs, as with a bad index."""
    nodes = needed_nodes(graph, wanted)
    if any(map(is_absent, (*wanted, *(value for node in nodes for value in node.inputs)))):
        return None
    known = dict(zip(graph.inputs, inputs, strict=True))
    readers = Counter([*wanted, *(value for node in nodes for value in operands(node))])

    def read(value: ir.Value) -> Array:
        readers[value] -= 1
        data = known[value] if value in known else stored(value)
        if not readers[value]:
            known.pop(value, None)
        assert data is not None
        return data

    for node in nodes:
        given = [None if value is None else read(value) for value in node.inputs]
        results = [(F32 if dtype(y) == F16 else dtype(y), dims(y)) for y in node.outputs]
        try:
            if node.op_type == "Loop":
                found = _loop_results(node, [x for x in given if x is not None])
            else:
                found = evaluate(node.op_type, given, attributes(node), results)
        except MemoryError:
            raise
        except Exception:  # ONNX Runtime's errors share no narrower class
            return None
        known.update(zip(node.outputs, found, strict=False))
    return list(map(read, wanted))


def _loop_results(node: ir.Node, given: Sequence[Array]) -> list[Array]:
    body, own = body_of(node), 2 + carried_count(node)
    state, rows = list(given[1:own]), []
    for trip in range(most_trips(node)):
        if not state[0]:
            break
        outputs = results_of(body, [np.array(trip, I32), *state, *given[own:]], body.outputs)
        if outputs is None:
            raise ValueError("the body cannot take these inputs")
        state = outputs[: own - 1]
        rows.append(outputs[own - 1 :])
    stacks = [np.zeros(dims(y), dtype(y)) for y in node.outputs[own - 2 :]]
    for stack, column in zip(stacks, zip(*rows, strict=True), strict=False):
        stack[: len(column)] = column
    return [*state[1:], *stacks]


def agree(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    largest = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return np.allclose(a, b, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
