"""The work that the device does for a node, in terms that the cost model knows."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.dialect.values import attributes, dims, dtype, operands

# Poplar rearranges a tensor only when a kernel reads it, so these cost neither time nor memory.
VIEWS = frozenset(
    [
        "Reshape",
        "Transpose",
        "Identity",
        "Slice",
        "Split",
        "Reverse",
        "Subsample",
        "Expand",
        "Tile",
        "Resize",
    ]
)
_FUNCTIONS = frozenset(
    [
        "Acos",
        "Acosh",
        "Asin",
        "Asinh",
        "Atan",
        "Atanh",
        "Cos",
        "Cosh",
        "Sin",
        "Sinh",
        "Tan",
        "Tanh",
        "Erf",
        "Exp",
        "Log",
        "Reciprocal",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Sqrt",
        "Elu",
        "Selu",
        "Pow",
        "Div",
        "Mod",
        "Gelu",
        "GeluErf",
        "Swish",
    ]
)
_SCANS = frozenset({"ArgMax", "ArgMin", "CumSum", "GlobalAveragePool", "GlobalMaxPool"})
# Per time step: the products with the state and the input, and the elementwise kernels.
_CELLS = {"RNN": (1, 2), "LSTM": (1, 7), "GRU": (2, 9)}


class Product(NamedTuple):
    """`groups` times [rows, depth] by [depth, columns]; a convolution is one with a window."""

    groups: int
    rows: int
    depth: int
    columns: int
    itemsize: int
    window: int = 1  # the left operand's elements recur in this many places
    stride: int = 1  # the product of a convolution's strides
    is_weight_gradient: bool = False  # the window then runs along the rows, not the depth
    rearranged: int = 0  # elements that must first be brought into another layout
    has_weights: bool = False  # the right operand is stored where this product wants it


class Map(NamedTuple):
    """Elementwise work."""

    name: str
    elements: int
    streamed_bytes: int
    functions: int = 0  # slow ones, per element


class Reduction(NamedTuple):
    elements: int
    results: int
    itemsize: int


class Pool(NamedTuple):
    elements: int  # of the larger side
    results: int
    window: int
    itemsize: int
    operands: int = 1


class Lookup(NamedTuple):
    indices: int
    rows: int
    row_bytes: int
    is_update: bool = False


class Loop(NamedTuple):
    body: tuple[Kernel, ...]
    times: int


Kernel = Product | Map | Reduction | Pool | Lookup | Loop


def distinct(kernels: Sequence[Kernel]) -> dict[Kernel, None]:
    """Each once, with those inside loops in place of the loops."""
    return dict.fromkeys(
        k for outer in kernels for k in (outer.body if isinstance(outer, Loop) else [outer])
    )


def size(value: ir.Value) -> int:
    return math.prod(dims(value))


def nbytes(value: ir.Value) -> int:
    return size(value) * dtype(value).itemsize


def forward_kernels(node: ir.Node) -> list[Kernel]:
    op, inputs, y = node.op_type, operands(node), node.outputs[0]
    x, itemsize = inputs[0], dtype(inputs[0]).itemsize
    if op in VIEWS and attributes(node).get("mode") != "linear":
        return []
    if op in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
        product = _product(node)._replace(has_weights=inputs[1].const_value is not None)
        return [product, *(_map("Add", y, bias, y) for bias in inputs[2:])]
    if op in _CELLS:
        return [Loop(tuple(_time_step(node)), dims(x)[0])]
    if op.startswith("Reduce") or op in _SCANS:
        return [Reduction(size(x), size(y), itemsize)]
    if op in ("MaxPool", "AveragePool"):
        return [Pool(size(x), size(y), math.prod(attributes(node)["kernel_shape"]), itemsize)]
    if op == "Resize":
        return [Pool(size(x), size(y), 4, itemsize)]
    if op in ("Softmax", "LogSoftmax"):
        rows = Reduction(size(x), size(x) // dims(x)[-1], itemsize)
        return [rows, _map("Exp", y, x, functions=1), rows, _map("Mul", y, y)]
    if op in ("GroupNormalization", "BatchNormalization"):
        moments = Reduction(2 * size(x), size(node.outputs[1]), itemsize)
        return [moments, _map("Add", y, x), _map("Mul", y, y), _map("Affine", y, y)]
    if op == "TopK":
        passes = math.ceil(math.log2(size(x) // size(y) * dims(y)[attributes(node)["axis"]] + 1))
        return [Reduction(size(x), size(x), itemsize)] * passes
    if op == "Gather":
        return [_lookup(node)]
    if op in ("ScatterElements", "ScatterReduce"):
        return [Lookup(size(inputs[1]), size(y), itemsize, is_update=True)]
    return [_map(op, y, *inputs, functions=int(op in _FUNCTIONS or op == "Dropout"))]


def backward_kernels(node: ir.Node, wanted: Collection[int]) -> list[Kernel]:
    """For the gradients of the operands `wanted`."""
    op, inputs, y = node.op_type, operands(node), node.outputs[0]
    x, itemsize = inputs[0], dtype(inputs[0]).itemsize
    if op in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
        bias = Reduction(size(y), size(inputs[-1]), itemsize)
        passes: list[Kernel] = [*_product_gradients(_product(node), size(x), size(y)), bias]
        return [passes[index] for index in wanted]
    if op in _CELLS:
        step = _time_step(node)
        products = [p for k in step if isinstance(k, Product) for p in _product_gradients(k, 0, 0)]
        return [Loop((*products, *[k for k in step if isinstance(k, Map)] * 2), dims(x)[0])]
    if op in ("MaxPool", "AveragePool"):
        window = math.prod(attributes(node)["kernel_shape"])
        return [Pool(size(x), size(y), window, itemsize, 3 if op == "MaxPool" else 1)]
    if op == "Gather":
        return [_lookup(node)._replace(is_update=True)]
    if op in ("Softmax", "LogSoftmax", "GroupNormalization", "BatchNormalization"):
        kernels = forward_kernels(node)
        return [*kernels, *kernels[: 2 * op.endswith("Normalization")]]
    if op in ("ScatterElements", "ScatterReduce", "CumSum", "TopK"):
        return forward_kernels(node)[:1]
    found: list[Kernel] = []
    for value in filter(None, (node.inputs[index] for index in wanted)):
        larger = max(value, y, key=size)
        found.append(_map(f"{op}Gradient", larger, y, larger, functions=int(op in _FUNCTIONS)))
        found += [Reduction(size(y), size(value), itemsize)] * (size(value) < size(y))
    return found


def _map(name: str, result: ir.Value, *inputs: ir.Value, functions: int = 0) -> Map:
    return Map(name, size(result), sum(map(nbytes, (result, *inputs))), functions)


def _lookup(node: ir.Node) -> Lookup:
    table, indices = operands(node)
    rows = dims(table)[attributes(node)["axis"]]
    return Lookup(size(indices), rows, nbytes(table) // rows)


def _product(node: ir.Node) -> Product:
    (x, weight, *_), y, attrs = operands(node), node.outputs[0], attributes(node)
    itemsize = dtype(x).itemsize
    if node.op_type in ("MatMul", "Gemm"):
        depth, columns = dims(x)[-1], dims(y)[-1]
        groups = size(weight) // (depth * columns)
        return Product(groups, size(y) // (groups * columns), depth, columns, itemsize)
    groups, window, stride = (
        attrs["group"],
        *map(math.prod, (attrs["kernel_shape"], attrs["strides"])),
    )
    depth, columns = dims(x)[1] // groups * window, dims(y)[1] // groups
    if node.op_type == "ConvTranspose":  # only one tap in `stride` meets a real element
        depth, window, stride = -(-depth // stride), -(-window // stride), 1
    return Product(groups, size(y) // dims(y)[1], depth, columns, itemsize, window, stride)


def _product_gradients(forward: Product, x_size: int, y_size: int) -> Sequence[Product]:
    """Of the left operand, and of the right."""
    groups, rows, depth, columns, itemsize, window, stride = forward[:7]
    taps = max(1, window / stride) if columns > 1 else window
    to_left = Product(
        groups,
        rows * min(stride, window),
        math.ceil(columns * taps),
        max(1, depth // window),
        itemsize,
        math.ceil(taps),
        rearranged=groups * depth * columns,
    )
    if x_size * window > 2 * stride * groups * rows * depth:  # few windows: each is scattered back
        to_left = Product(groups, rows, columns, depth, itemsize, rearranged=to_left.rearranged)
    to_right = Product(
        groups, depth, rows, columns, itemsize, window, stride, True, x_size + y_size
    )
    return to_left, to_right


def _time_step(node: ir.Node) -> list[Kernel]:
    (products, maps), x = _CELLS[node.op_type], operands(node)[0]
    (_, batch, features), (_, width, hidden) = dims(x), dims(operands(node)[2])
    itemsize = dtype(x).itemsize
    product = Product(1, batch, features + hidden, width // products, itemsize)
    return [
        *[product] * products,
        *[Map("Gate", batch * hidden, 3 * batch * hidden * itemsize, 1)] * maps,
    ]
