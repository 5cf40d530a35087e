"""The work that the device does for a node, in terms that the cost model knows."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.dialect.loops import body_of, carried_pairs, most_trips
from ipu_bridge.dialect.operators import OPERATORS, KernelKind
from ipu_bridge.dialect.state_updates import writes_whole_rows
from ipu_bridge.dialect.values import attributes, dims, dtype, operands


class Cell(NamedTuple):
    """What one time step of a recurrent layer needs."""

    products: int  # with the state and the input
    maps: int  # elementwise kernels
    saved: int  # tensors the size of the output that PopLibs saves for the gradient


CELLS = {"RNN": Cell(1, 2, 0), "LSTM": Cell(1, 7, 6), "GRU": Cell(2, 9, 4)}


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
    functions: int = 0  # slow functions, such as exp, per element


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


class Sorting(NamedTuple):
    """PopLibs' bitonic network, which finds the first `kept` of each row's `length` elements."""

    rows: int
    length: int
    kept: int

    def passes(self) -> list[int]:
        """The elements that each pass compares.

        Runs of `kept` elements are sorted first. Each later merge of two runs drops one of them.
        """
        run_levels, levels = (self.kept - 1).bit_length(), (self.length - 1).bit_length()
        length = self.length
        lengths = [length] * (run_levels * (run_levels + 1) // 2)
        for _ in range(run_levels, levels):
            halved = max(self.kept, math.ceil(length / 2))
            lengths += [length, *[halved] * run_levels]
            length = halved
        return [self.rows * length for length in lengths]


class Loop(NamedTuple):
    body: tuple[Kernel, ...]
    times: int


Kernel = Product | Map | Reduction | Pool | Lookup | Sorting | Loop


def distinct(kernels: Sequence[Kernel]) -> dict[Kernel, None]:
    """Each different kernel once. A loop is replaced by the kernels in its body."""
    return dict.fromkeys(
        k
        for outer in kernels
        for k in (distinct(outer.body) if isinstance(outer, Loop) else [outer])
    )


def size(value: ir.Value) -> int:
    return math.prod(dims(value))


def nbytes(value: ir.Value) -> int:
    return size(value) * dtype(value).itemsize


def forward_kernels(node: ir.Node) -> list[Kernel]:
    """The kernels that compute a node. A view has none."""
    kind, inputs, y = OPERATORS[node.op_type].kernel, operands(node), node.outputs[0]
    x, itemsize = inputs[0], dtype(inputs[0]).itemsize
    match kind:
        case KernelKind.VIEW:
            return []
        case KernelKind.MAP:
            return [_map(node.op_type, y, *inputs)]
        case KernelKind.FUNCTION | KernelKind.RANDOM:
            return [_map(node.op_type, y, *inputs, functions=1)]
        case KernelKind.MATRIX_PRODUCT | KernelKind.CONVOLUTION | KernelKind.TRANSPOSED_CONVOLUTION:
            product = _product(node)._replace(has_weights=inputs[1].const_value is not None)
            return [product, *(_map("Add", y, bias, y) for bias in inputs[2:])]
        case KernelKind.RECURRENT:
            return [Loop(tuple(_time_step(node)), dims(x)[0])]
        case KernelKind.LOOP:
            return [Loop(tuple(_trip(node)), most_trips(node))]
        case KernelKind.REDUCTION | KernelKind.SCAN:
            return [Reduction(size(x), size(y), itemsize)]
        case KernelKind.POOL:
            return [Pool(size(x), size(y), math.prod(attributes(node)["kernel_shape"]), itemsize)]
        case KernelKind.RESIZE:
            interpolates = attributes(node).get("mode") == "linear"
            return [Pool(size(x), size(y), 4, itemsize)] if interpolates else []
        case KernelKind.SOFTMAX:
            rows = Reduction(size(x), size(x) // dims(x)[-1], itemsize)
            return [rows, _map("Exp", y, x, functions=1), rows, _map("Mul", y, y)]
        case KernelKind.NORMALIZATION:
            moments = Reduction(2 * size(x), size(node.outputs[1]), itemsize)
            return [moments, _map("Add", y, x), _map("Mul", y, y), _map("Affine", y, y)]
        case KernelKind.SORT:
            axis = attributes(node)["axis"]
            return [Sorting(size(x) // dims(x)[axis], dims(x)[axis], dims(y)[axis])]
        case KernelKind.GATHER:
            return [_lookup(node)]
        case KernelKind.SCATTER:
            return [Lookup(size(inputs[1]), size(y), itemsize, is_update=True)]
    raise NotImplementedError(f"The planner has no cost for {node.op_type}, of kind {kind}.")


def cache_write_kernels(scatter: ir.Node) -> list[Kernel]:
    """PopART copies the cache, writes into the copy, and copies that back."""
    cache, indices, _ = operands(scatter)
    width = dims(cache)[-1] if writes_whole_rows(scatter) else 1
    row_bytes, copy = width * dtype(cache).itemsize, _map("Copy", cache, cache)
    return [copy, Lookup(size(indices) // width, size(cache) // width, row_bytes, True), copy]


def backward_kernels(node: ir.Node, wanted: Collection[int]) -> list[Kernel]:
    """The kernels of a fused gradient rule, for the operands whose indices are in `wanted`."""
    operator, inputs, y = OPERATORS[node.op_type], operands(node), node.outputs[0]
    x, itemsize = inputs[0], dtype(inputs[0]).itemsize
    match operator.kernel:
        case KernelKind.MAP | KernelKind.RANDOM | KernelKind.REDUCTION:
            return _elementwise_gradients(node, wanted, functions=0)
        case KernelKind.FUNCTION:
            return _elementwise_gradients(node, wanted, functions=1)
        case KernelKind.MATRIX_PRODUCT | KernelKind.CONVOLUTION | KernelKind.TRANSPOSED_CONVOLUTION:
            bias = Reduction(size(y), size(inputs[-1]), itemsize)
            passes: list[Kernel] = [*_product_gradients(_product(node), size(x), size(y)), bias]
            return [passes[index] for index in wanted]
        case KernelKind.RECURRENT:
            step = _time_step(node)
            products = [k for k in step if isinstance(k, Product)]
            gradients = [p for product in products for p in _product_gradients(product, 0, 0)]
            maps = [k for k in step if isinstance(k, Map)]
            return [Loop((*gradients, *maps, *maps), dims(x)[0])]
        case KernelKind.POOL:
            window = math.prod(attributes(node)["kernel_shape"])
            # A pool that selects an element also reads its input and output to find which.
            return [Pool(size(x), size(y), window, itemsize, operands=3 if operator.exact else 1)]
        case KernelKind.GATHER:
            return [_lookup(node)._replace(is_update=True)]
        case KernelKind.SOFTMAX | KernelKind.SCATTER | KernelKind.SCAN:
            return forward_kernels(node)
        case KernelKind.NORMALIZATION:
            kernels = forward_kernels(node)
            return [*kernels, *kernels[:2]]  # the scale and the bias need sums of their own
        case KernelKind.SORT:  # each result's gradient is scattered back within its row
            return [Lookup(size(y), size(x), itemsize, is_update=True)]
    raise NotImplementedError(
        f"The planner has no cost for the gradient of {node.op_type}, of kind {operator.kernel}."
    )


def _elementwise_gradients(node: ir.Node, wanted: Collection[int], functions: int) -> list[Kernel]:
    """A map for each operand, and a sum if that operand was broadcast."""
    y, itemsize = node.outputs[0], dtype(operands(node)[0]).itemsize
    found: list[Kernel] = []
    for value in filter(None, (node.inputs[index] for index in wanted)):
        larger = max(value, y, key=size)
        found.append(_map(f"{node.op_type}Gradient", larger, y, larger, functions=functions))
        if size(value) < size(y):
            found.append(Reduction(size(y), size(value), itemsize))
    return found


def _map(name: str, result: ir.Value, *inputs: ir.Value, functions: int = 0) -> Map:
    return Map(name, size(result), sum(map(nbytes, (result, *inputs))), functions)


def _lookup(node: ir.Node) -> Lookup:
    table, indices = operands(node)
    rows = dims(table)[attributes(node)["axis"]]
    return Lookup(size(indices), rows, nbytes(table) // rows)


def _product(node: ir.Node) -> Product:
    (x, weight, *_), y, attrs = operands(node), node.outputs[0], attributes(node)
    kind, itemsize = OPERATORS[node.op_type].kernel, dtype(x).itemsize
    if kind is KernelKind.MATRIX_PRODUCT:
        depth, columns = dims(x)[-1], dims(y)[-1]
        groups = size(weight) // (depth * columns)
        return Product(groups, size(y) // (groups * columns), depth, columns, itemsize)
    groups = attrs["group"]
    window, stride = math.prod(attrs["kernel_shape"]), math.prod(attrs["strides"])
    depth, columns = dims(x)[1] // groups * window, dims(y)[1] // groups
    if kind is KernelKind.TRANSPOSED_CONVOLUTION:  # only one tap in `stride` meets a real element
        depth, window, stride = -(-depth // stride), -(-window // stride), 1
    return Product(groups, size(y) // dims(y)[1], depth, columns, itemsize, window, stride)


def _product_gradients(forward: Product, x_size: int, y_size: int) -> Sequence[Product]:
    """The products that give the gradients of the left operand and of the right one."""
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
    cell, x = CELLS[node.op_type], operands(node)[0]
    (_, batch, features), (_, width, hidden) = dims(x), dims(operands(node)[2])
    itemsize = dtype(x).itemsize
    product = Product(1, batch, features + hidden, width // cell.products, itemsize)
    gate = Map("Gate", batch * hidden, 3 * batch * hidden * itemsize, functions=1)
    return [*[product] * cell.products, *[gate] * cell.maps]


def _trip(loop: ir.Node) -> list[Kernel]:
    """PopART copies each of the body's outputs out, and each carried value back in."""
    body = body_of(loop)
    copies = [_map("Copy", value, value) for value in (*body.outputs, *carried_pairs(loop))]
    return [*(kernel for node in body for kernel in forward_kernels(node)), *copies]
