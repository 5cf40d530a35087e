"""A graph under construction, which admits only nodes whose results are well-conditioned.

Each node is run as it is added, on the true operands and on copies that carry about a hundred
times float32's rounding error. If that noise flips a decision or grows too much, two correct
programs could disagree about the node, and it is rejected.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

F32, F64, I32, I64, BOOL = map(np.dtype, ("f4", "f8", "i4", "i8", "?"))
NOISE = 1e-5
MAX_DRIFT = 15 * NOISE
MAX_MAGNITUDE = 1e4  # also keeps integers far inside the device's 32 bits
MAX_SIZE = 2000
_SIGNS = (1, -1, 1, -1)  # opposite pairs, so that a tie breaks both ways
_EXACT = """Abs ArgMax ArgMin Cast CastLike Ceil Clip Concat Constant ConstantOfShape DepthToSpace
    Dropout Equal Expand Flatten Floor Gather GatherElements GatherND GlobalMaxPool Greater
    GreaterOrEqual Hardmax Identity Less LessOrEqual Max MaxPool Min Neg OneHot Pad ReduceMax
    ReduceMin Relu Reshape Round Shape Sign Size Slice SpaceToDepth Split Squeeze ThresholdedRelu
    Tile TopK Transpose Trilu Unsqueeze Where"""
EXACT = frozenset(_EXACT.split())
ORT_REFUSALS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


class Rejected(Exception):
    """The step does not suit its operands or the opset; another is drawn."""


def need(condition):
    if not condition:
        raise Rejected


@dataclass(eq=False)
class Value:
    name: str
    data: np.ndarray
    noisy: list

    shape = property(lambda self: self.data.shape)
    rank = property(lambda self: self.data.ndim)
    dtype = property(lambda self: self.data.dtype)

    def info(self):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element, self.shape)


class Draft:
    def __init__(self, seed, opset):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.constants, self.weights, self.results = [], [], [], [], []
        self._count = 0

    def one_of(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def some(self, **attrs):
        """Attributes, each of which may be left to its default."""
        return {name: value for name, value in attrs.items() if self.chance(0.65)}

    def shape(self, rank=None, empty=0.03):
        rank = self.one_of(0, 1, 2, 2, 3, 3, 4, 4, 5) if rank is None else rank
        sizes = (1, 1, 2, 2, 3, 3, 4, 5, 6) if rank < 5 else (1, 2, 3)
        return tuple(0 if self.chance(empty) else self.one_of(*sizes) for _ in range(rank))

    def numbers(self, shape, dtype=F32):
        if dtype == BOOL:
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype.kind == "i":
            return np.asarray(self.rng.integers(-6, 7, shape), dtype)
        data = self.rng.normal(size=shape)
        return np.asarray(np.round(data * 2) / 2 if self.chance(0.1) else data, dtype)  # exact ties

    def input(self, data):
        self.inputs.append(self._value(np.asarray(data)))
        return self.inputs[-1]

    def const(self, data, dtype=I64):
        self.constants.append(self._value(np.asarray(data, dtype)))
        return self.constants[-1]

    def given(self, data):
        """An input or a constant."""
        return self.input(data) if self.chance(0.35) else self.const(data, data.dtype)

    def weight(self, shape, dtype=F32):
        """Often one that another node already reads."""
        known = [w for w in self.weights if (w.shape, w.dtype) == (tuple(shape), dtype)]
        if known and self.chance(0.6):
            return self.one_of(*known)
        self.weights.append(self.given(self.numbers(shape, dtype)))
        return self.weights[-1]

    def pick(self, kinds="fib", ranks=range(7), filled=False):
        """An operand, most often a recent result."""
        known = [
            v
            for v in (*self.weights[-1:], *self.inputs[:2], *self.results)
            if v.dtype.kind in kinds and v.rank in ranks and (v.data.size or not filled)
        ]
        if known and self.chance(0.93):
            return self.one_of(*known[-2:] if self.chance(0.6) else known)
        dtype = self.one_of(*(t for t in (F32, F32, F32, I32, I64, BOOL) if t.kind in kinds))
        shape = self.shape(self.one_of(*(r for r in ranks if r < 6)), 0 if filled else 0.04)
        return self.input(self.numbers(shape, dtype))

    def broadcastable(self, shape, grow=True):
        kept = shape[self.between(0, len(shape)) :] if self.chance() else shape
        sizes = [1 if self.chance(0.3) else n for n in kept]
        if grow and self.chance(0.25):
            pairs = zip(sizes, kept, strict=True)
            sizes = [self.one_of(0, 2, 2, 2, 3, 3, 3) if n == 1 else m for m, n in pairs]
            sizes = [self.between(1, 2), *sizes] if len(kept) == len(shape) < 5 else sizes
        return tuple(sizes)

    def partner(self, x, dtype=None):
        """An operand that broadcasts with `x`."""
        dtype = x.dtype if dtype is None else dtype
        known = [
            v
            for v in (*self.inputs, *self.results)
            if v.dtype == dtype
            and all(
                a == b or 1 in (a, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False)
            )
        ]
        if known and self.chance(0.45):
            return self.one_of(*known)
        shape = self.broadcastable(x.shape)
        if self.chance(0.2):
            return self.const(np.full(shape, self.one_of(0, 1, 1, -1, 2)), dtype)
        return self.weight(shape, dtype)

    def spelled(self, axis, rank):
        """Negative axes are general from opset 11."""
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def axis(self, x):
        need(x.rank)
        return self.spelled(self.random.randrange(x.rank), x.rank)

    def axes(self, rank):
        need(rank)
        chosen = self.random.sample(range(rank), self.between(1, rank))
        return [self.spelled(axis, rank) for axis in chosen]

    def op(self, op_type, *operands, **attrs):
        return self.multi(op_type, 1, *operands, **attrs)[0]

    def moved(self, op_type, since, *operands, **lists):
        """An operator whose first keyword was an attribute, and is an operand from `since` on."""
        if self.opset < since:
            return self.op(op_type, *operands, **{k: v for k, v in lists.items() if v is not None})
        numbers = lists.pop(next(iter(lists)))
        last = [] if numbers is None else [self.const(numbers)]
        return self.op(op_type, *operands, *last, **lists)

    def multi(self, op_type, count, *operands, **attrs):
        need(onnx.defs.has(op_type, self.opset))
        names = [f"v{self._count + 1}_{i}" for i in range(count)]
        self._count += 1
        node = helper.make_node(op_type, [v.name if v else "" for v in operands], names, **attrs)
        runs = self._evaluate(node, list(dict.fromkeys(v for v in operands if v)))
        values = [Value(name, y, noisy) for name, y, *noisy in zip(names, *runs, strict=True)]
        for value in values:
            if op_type not in EXACT:  # approximations err by a share of the range, even near 0
                spread = max(_magnitude(value.data), 0.1)
                value.noisy = self._shaken(value.noisy, spread)
            need(_is_stable(value))
        self.nodes.append(node)
        self.results += values
        return values

    def attempt(self, step, max_nodes):
        """Take a step whole, or not at all."""
        lists = (self.nodes, self.inputs, self.constants, self.weights, self.results)
        lengths = list(map(len, lists))
        try:
            step(self)
            need(len(self.nodes) <= max_nodes)
        except Rejected:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def model(self, nodes, inputs, outputs, constants=()):
        weights = [numpy_helper.from_array(v.data, v.name) for v in constants]
        graph = helper.make_graph(nodes, "g", [v.info() for v in inputs], outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _value(self, data):
        self._count += 1
        return Value(f"v{self._count}", data, [data] * len(_SIGNS))

    def _shaken(self, copies, spread=None):
        if copies[0].dtype.kind != "f":
            return copies
        size = (len(_SIGNS) // 2, *copies[0].shape)
        noise = self.rng.uniform(-NOISE / 2, NOISE / 2, size)
        noise += np.copysign(NOISE / 2, noise)
        with np.errstate(all="ignore"):
            return [
                np.asarray(x + sign * noise[i // 2] * (x if spread is None else spread), x.dtype)
                for i, (x, sign) in enumerate(zip(copies, _SIGNS, strict=True))
            ]

    def _evaluate(self, node, operands):
        """The results on the true operands, then on each noisy copy."""
        copies = {v.name: [v.data, *v.noisy] for v in operands}
        if node.op_type not in EXACT:  # shaking the operands exposes cancellation inside the node
            settings = node.input[1:] if node.op_type in ("Pow", "Resize", "Upsample") else ()
            for v in operands:
                copies[v.name][1:] = v.noisy if v.name in settings else self._shaken(v.noisy)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        model = self.model([node], operands, [onnx.ValueInfoProto(name=n) for n in node.output])
        try:
            session = ort.InferenceSession(model.SerializeToString(), options)
            feeds = [{n: c[i] for n, c in copies.items()} for i in range(len(_SIGNS) + 1)]
            runs = [session.run(None, feed) for feed in feeds]
        except ORT_REFUSALS:  # a dtype or a form that it lacks in this opset
            raise Rejected from None
        # Before opset 22, shape inference counts a last `ceil_mode` window that starts in the
        # padding and the kernel does not, so ONNX Runtime may refuse the nodes that follow.
        if "Pool" in node.op_type:
            need(tuple(session.get_outputs()[0].shape) == runs[0][0].shape)
        return runs


def _magnitude(data):
    return float(np.abs(data.astype(F64)).max(initial=0))


def _is_stable(value):
    magnitude = _magnitude(value.data)
    if value.data.size > MAX_SIZE or value.rank > 6 or not magnitude <= MAX_MAGNITUDE:
        return False
    allowed = MAX_DRIFT * magnitude if value.dtype.kind == "f" else 0
    return all(_magnitude(copy.astype(F64) - value.data) <= allowed for copy in value.noisy)
