"""Steps that give a node a gradient for only some results, or broadcast one, or stop one."""

from onnx import helper

from tests.random_graphs.draft import F32, need
from tests.random_graphs.operators import any_of, cast


def if_differentiable(step):
    """The step, rejected if it makes a node or an input that training refuses."""

    def checked(g):
        known = len(g.nodes)
        step(g)
        need(all(value.data.size for value in g.inputs))
        values = {value.name: value for value in (*g.inputs, *g.constants, *g.results)}
        for node in g.nodes[known:]:
            attrs = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            need(attrs.get("reduction") != b"mul")
            need(not attrs.get("fmod") or values[node.input[1]] in g.inputs)
            if (
                node.op_type == "Pow"
            ):  # a learnt exponent has a finite slope only for a base above 0
                base, exponent = (values[name] for name in node.input)
                is_fixed = exponent in g.inputs or (exponent in g.constants and not exponent.rank)
                need(is_fixed or (base.data > 0).all())
            # Other steps share the statistics, or make them inputs.
            need(node.op_type != "BatchNormalization" or step is batch_norm)

    return checked


def _learnt(g, *shape):
    return g.const(g.numbers(shape) / 2, F32)


def _compared(g, x):
    return cast(g, g.op("Greater", x, g.const(0.1, x.dtype)), x.dtype)


def _use_some(g, results):
    """Each result is left to chance, read by a comparison alone, or read smoothly."""
    for y in results:
        if g.chance(0.3):
            _compared(g, y)
        elif g.chance():
            g.op("Tanh", y)


def weighted_input(g):
    shape = g.shape(g.between(1, 4), empty=0)
    g.op("Mul", g.input(g.numbers(shape)), g.const(g.numbers(shape), F32))


def router(g):
    x = g.pick("f", range(1, 5), filled=True)
    need(g.opset >= 10)
    values, indices = g.multi("TopK", 2, x, g.const([g.between(1, x.shape[-1])]), axis=x.rank - 1)
    g.op("Mul", values, g.op("Gather", _learnt(g, x.shape[-1]), indices))


def split(g):
    x = g.pick("f", range(1, 5), filled=True)
    axis = g.axis(x)
    need((count := x.shape[axis]) > 1)
    attrs = {"num_outputs": count} if g.opset >= 18 else {}
    _use_some(g, g.multi("Split", count, x, axis=axis, **attrs))


def recurrent(g):
    op_type, gates, states = g.one_of(("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))
    x, size = g.pick("f", [3], filled=True), g.between(1, 3)
    direction = any_of(g, "forward forward reverse bidirectional")
    count = 2 if direction == "bidirectional" else 1
    operands = [_learnt(g, count, gates * size, width) for width in (x.shape[2], size)]
    if g.chance():
        operands.append(_learnt(g, count, 2 * gates * size))
        if g.chance():
            operands += [None, *(_learnt(g, count, x.shape[1], size) for _ in range(states))]
    attrs = g.some(linear_before_reset=1) if op_type == "GRU" else {}
    attrs |= {"hidden_size": size, "direction": direction}
    _use_some(g, g.multi(op_type, 1 + states, x, *operands, **attrs))


def broadcast_matmul(g):
    x = g.pick("f", range(2, 5), filled=True)
    if g.chance():
        x = g.op("Reshape", x, g.const([1, *x.shape]))
    batch = [g.one_of(1, n if n > 1 else 2) for n in x.shape[g.between(0, 1) : -2]]
    batch = [1, *batch] if g.chance(0.2) and len(batch) == x.rank - 2 else batch
    if g.chance():
        g.op("MatMul", x, _learnt(g, *batch, x.shape[-1], g.between(1, 3)))
    else:
        g.op("MatMul", _learnt(g, *batch, g.between(1, 3), x.shape[-2]), x)


def stepped_weight(g):
    x = g.pick("f", filled=True)
    weight = g.op("Add", _learnt(g, *x.shape), x) if g.chance(0.3) else _learnt(g, *x.shape)
    g.op("Add", x, g.op(any_of(g, "Floor Ceil Round Sign"), weight))


def dropout_with_mask(g):
    need(g.opset >= 12)
    y, mask = g.multi("Dropout", 2, g.pick("f", filled=True))
    g.op("Add", y, cast(g, mask, y.dtype))


def batch_norm(g):
    x = g.pick("f", range(2, 5), filled=True)
    scale, bias, mean = (_learnt(g, x.shape[1]) for _ in range(3))
    g.op("BatchNormalization", x, scale, bias, mean, g.const([1.5] * x.shape[1], F32))


STEPS = [
    *[router, split, recurrent, broadcast_matmul, stepped_weight] * 3,
    dropout_with_mask,
    batch_norm,
]
