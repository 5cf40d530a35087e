"""Steps that each add one operator, in the spelling of the draft's opset."""

import math

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs.draft import BOOL, F32, F64, I32, I64, need

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def any_of(g, names):
    return g.one_of(*names.split())


def cast(g, x, dtype):
    return g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def reshape(g, x, shape):
    return g.op("Reshape", x, g.const(shape))


def reduce(g, op_type, x, axes, **attrs):
    return g.moved(op_type, 13 if op_type == "ReduceSum" else 18, x, axes=axes, **attrs)


def clip(g, x, low, high):
    bounds = {"min": low, "max": high}
    if g.opset < 11:
        return g.op("Clip", x, **{k: float(v) for k, v in bounds.items() if v is not None})
    return g.op("Clip", x, *(None if v is None else g.const(v, x.dtype) for v in bounds.values()))


def positions(g, size, shape, dtype=I64):
    return g.given(np.asarray(g.rng.integers(-size * (g.opset >= 11), size, shape), dtype))


@step(6)
def real_function(g):
    names = """Exp Sigmoid Tanh Erf Sin Cos Tan Atan Sinh Cosh Asinh Softplus Softsign Floor Ceil
        Round Reciprocal HardSwish Mish Asin Acos Atanh Acosh Log Sqrt IsNaN IsInf"""
    op_type, x = any_of(g, names), g.pick("f")
    if op_type in ("Asin", "Acos", "Atanh"):
        x = g.op("Softsign", x)
    elif op_type in ("Acosh", "Log", "Sqrt"):
        x = g.op("Add", g.op("Abs", x), g.const(1.25, x.dtype))
    g.op(op_type, x)


@step(3)
def activation(g):
    a, b = g.one_of(0.1, 0.5, 1.0, 1.5), g.one_of(0.25, 0.6, 1.0)
    op_type, attrs = g.one_of(
        *(
            (name, {"alpha": a})
            for name in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "Swish")
        ),
        ("Selu", {"alpha": a, "gamma": b}),
        ("HardSigmoid", {"alpha": a, "beta": b}),
        ("Shrink", {"bias": a, "lambd": b}),
        ("Gelu", {"approximate": g.one_of("none", "tanh")}),
        ("Dropout", {}),
    )
    g.op(op_type, g.pick("f"), **g.some(**attrs))


@step(3)
def signed_function(g):
    op_type, x = any_of(g, "Abs Neg Sign Relu Identity Clip Clip PRelu BitwiseNot"), g.pick("fi")
    if op_type == "Clip":
        clip(g, x, g.one_of(None, -1, 0, 2), g.one_of(None, 2, 6, 1 if g.opset >= 13 else 3))
    elif op_type == "PRelu":
        g.op(op_type, x, g.weight(g.broadcastable(x.shape, grow=False), x.dtype))
    else:
        g.op(op_type, x)


@step(9)
def arithmetic(g):
    x = g.pick("fi")
    op_type = any_of(g, "Add Add Sub Sub Mul Mul Div Div Mod Pow Max Min Sum Mean")
    operands, attrs = [x, g.partner(x)], {}
    g.random.shuffle(operands)
    if op_type in ("Div", "Mod"):
        need(operands[1].data.all())
    if op_type == "Mod":
        attrs["fmod"] = 1 if x.dtype.kind == "f" else g.between(0, 1)
    elif op_type == "Pow" and (x.dtype.kind == "i" or g.chance(0.8)):
        powers = (0, 1, 2, 3) + (-1, -2, 0.5) * (x.dtype.kind == "f")
        dtype = g.one_of(x.dtype, I64) if g.opset >= 12 else x.dtype
        shape = g.one_of((), g.broadcastable(x.shape))
        operands = [x, g.given(np.asarray(g.rng.choice(powers, shape), dtype))]
    elif op_type in ("Max", "Min", "Sum", "Mean"):
        operands = [*operands, g.partner(x)][: g.between(1, 3)]
    g.op(op_type, *operands, **attrs)


@step(3)
def comparison(g):
    x = g.pick()
    g.op(any_of(g, "Equal Less Greater LessOrEqual GreaterOrEqual"), x, g.partner(x))


@step(2)
def logic(g):
    op_type, x = any_of(g, "And Or Xor Not"), g.pick("b")
    g.op(op_type, x, *([] if op_type == "Not" else [g.partner(x)]))


@step(2)
def where(g):
    x = g.pick()
    g.op("Where", g.partner(x, BOOL), *g.random.sample([x, g.partner(x)], 2))


@step(4)
def conversion(g):
    if g.chance(0.15):
        g.op("CastLike", g.pick(), g.pick())
    else:
        cast(g, g.pick(), g.one_of(F32, F32, F32, I32, I32, I64, I64, BOOL, F64))


@step(6)
def reduction(g):
    x = g.pick("fi" if g.opset < 20 else "fib")
    names = "Sum Max Min Prod L1 SumSquare" + " Mean L2 LogSum LogSumExp" * (x.dtype.kind == "f")
    op_type, attrs = "Reduce" + any_of(g, names), g.some(keepdims=g.between(0, 1))
    axes = g.axes(x.rank) if x.rank and g.chance(0.8) else None
    if g.opset >= 18 and g.chance(0.2):
        attrs["noop_with_empty_axes"] = 1
    reduce(g, op_type, x, axes, **attrs)


@step(3)
def ordering(g):
    op_type, x = any_of(g, "ArgMax ArgMin TopK"), g.pick("fi", range(1, 7))
    axis = g.axis(x)
    need(x.shape[axis])
    if op_type != "TopK":
        last = g.some(select_last_index=1) if g.opset >= 12 else {}
        g.op(op_type, x, axis=axis, **g.some(keepdims=0), **last)
    elif g.opset < 10:
        g.multi(op_type, 2, x, axis=axis, k=g.between(1, x.shape[axis]))
    else:
        order = g.some(largest=g.between(0, 1)) if g.opset >= 11 else {}
        g.multi(op_type, 2, x, g.const([g.between(1, x.shape[axis])]), axis=axis, **order)


@step(1)
def running_sum(g):
    x, attrs = g.pick("fi"), g.some(exclusive=g.between(0, 1), reverse=g.between(0, 1))
    g.op("CumSum", x, g.const(g.axis(x), g.one_of(I32, I64)), **attrs)


@step(3)
def softmax(g):
    x = g.pick("f", range(1, 7))
    attrs = g.some(axis=g.axis(x)) if x.rank > 1 else {"axis": g.axis(x)}
    g.op(any_of(g, "Softmax Softmax LogSoftmax Hardmax"), x, **attrs)


@step(3)
def reshaping(g):
    x = g.pick()
    shape = g.random.sample(x.shape, x.rank)
    if x.rank > 1 and g.chance():
        shape[:2] = [shape[0] * shape[1]]
    if g.chance(0.3):
        shape.insert(g.between(0, len(shape)), 1)
    if 0 in shape:
        g.op("Reshape", x, g.const(shape), allowzero=1)
        return
    shape = [0 if x.shape[i : i + 1] == (n,) and g.chance(0.3) else n for i, n in enumerate(shape)]
    if shape and g.chance():
        shape[g.random.randrange(len(shape))] = -1
    reshape(g, x, [] if x.data.size == 1 and g.chance() else shape)


@step(6)
def layout(g):
    op_type, x = any_of(g, "Transpose Transpose Flatten Squeeze Unsqueeze Expand Tile"), g.pick()
    if op_type == "Transpose":
        g.op(op_type, x, **g.some(perm=g.random.sample(range(x.rank), x.rank)) if x.rank else {})
    elif op_type == "Flatten":
        g.op(op_type, x, axis=g.axis(x) if g.chance(0.8) else x.rank)
    elif op_type == "Squeeze":
        axes = [g.spelled(i, x.rank) for i, n in enumerate(x.shape) if n == 1 and g.chance(0.7)]
        g.moved(op_type, 13, x, axes=axes or None)
    elif op_type == "Unsqueeze":
        rank = x.rank + g.between(1, 2)
        axes = [g.spelled(i, rank) for i in g.random.sample(range(rank), rank - x.rank)]
        g.moved(op_type, 13, x, axes=axes)
    elif op_type == "Expand":
        g.op(op_type, x, g.const(g.broadcastable(x.shape)))
    else:
        g.op(op_type, x, g.const([g.one_of(0, *[1, 1, 2, 3] * 5) for _ in x.shape]))


@step(2)
def concat(g):
    x = g.pick()
    axis, parts = g.axis(x), [x]
    for _ in range(g.between(0, 2)):
        shape = list(x.shape)
        shape[axis] = g.between(0, 3)
        parts.append(x if g.chance(0.3) else g.weight(shape, x.dtype))
    g.op("Concat", *g.random.sample(parts, len(parts)), axis=axis)


@step(2)
def split(g):
    x, count = g.pick(), g.between(1, 3)
    axis = g.axis(x)
    cuts = sorted(g.between(0, x.shape[axis]) for _ in range(count - 1))
    sizes = np.diff([0, *cuts, x.shape[axis]]).tolist()
    if g.chance(0.3):
        g.multi("Split", count, x, axis=axis, **{"num_outputs": count} if g.opset >= 18 else {})
    elif g.opset < 13:
        g.multi("Split", count, x, axis=axis, split=sizes)
    else:
        g.multi("Split", count, x, g.const(sizes), axis=axis)


@step(3)
def slicing(g):
    x = g.pick()
    rows = []
    for axis in g.axes(x.rank):
        n, stride = x.shape[axis], g.one_of(1, 1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1
        first, last = g.one_of(0, 0, 1, -n, -n - 2), g.one_of(n, n + 3, -1, 2**62, 2)
        bounds = (first, last) if stride > 0 else (last, g.one_of(first, -(2**63)))
        rows.append((*bounds, axis, stride))
    starts, ends, axes, strides = map(list, zip(*rows, strict=True))
    if g.opset < 10:
        g.op("Slice", x, starts=starts, ends=ends, axes=axes)
    else:
        g.op("Slice", x, *map(g.const, (starts, ends, axes, strides)))


@step(4)
def gather(g):
    op_type, x = any_of(g, "Gather Gather GatherElements GatherND"), g.pick()
    axis, dtype = g.axis(x), g.one_of(I32, I64)
    need(size := x.shape[axis])
    if op_type == "Gather":
        g.op(op_type, x, positions(g, size, g.shape(g.between(0, 2)), dtype), axis=axis)
    elif op_type == "GatherElements":
        shape = [g.between(min(n, 1), n) for n in x.shape]
        shape[axis] = g.between(1, 4)
        g.op(op_type, x, positions(g, size, shape, dtype), axis=axis)
    else:
        need(x.data.size)
        batch = g.between(0, x.rank - 1) if g.opset >= 12 else 0
        rows = x.shape[:batch] + g.shape(g.between(0, 2))
        indexed = x.shape[batch : g.between(batch + 1, x.rank)]
        indices = np.stack([g.rng.integers(-n, n, rows) for n in indexed], -1)
        g.op(op_type, x, g.given(indices), **{"batch_dims": batch} if batch else {})


@step(2)
def scatter(g):
    x = g.pick(filled=True)
    axis = g.axis(x) % x.rank
    modes = ["add", "mul"] * (g.opset >= 16) + ["max", "min"] * (g.opset >= 18)
    attrs = g.some(reduction=g.one_of(*modes)) if modes and x.dtype != BOOL else {}
    if g.chance():
        order = g.rng.random(x.shape).argsort(axis)  # without a reduction, positions must differ
        indices = order[tuple(slice(g.between(1, n)) for n in x.shape)] // (2 if attrs else 1)
        indices = indices - x.shape[axis] * (g.opset >= 11 and g.chance(0.3))
        op_type = "ScatterElements" if g.opset >= 11 else "Scatter"
        updates = g.weight(indices.shape, x.dtype)
        g.op(op_type, x, g.given(indices), updates, axis=g.spelled(axis, x.rank), **attrs)
    else:
        indexed = x.shape[: axis + 1]
        flat = g.rng.permutation(math.prod(indexed))[: g.between(1, 4)] // (2 if attrs else 1)
        indices = np.stack(np.unravel_index(flat, indexed), -1) - np.array(indexed) * g.chance(0.3)
        updates = g.weight((len(flat), *x.shape[axis + 1 :]), x.dtype)
        g.op("ScatterND", x, g.given(indices), updates, **attrs)


@step(1)
def one_hot(g):
    x = g.pick("i", range(1, 4))
    need(g.opset >= 11 or (x.data >= 0).all())
    values = g.const([g.between(-1, 0), 2], g.one_of(F32, I64))
    g.op("OneHot", x, g.const(g.between(1, 5)), values, **g.some(axis=g.axis(x)))


@step(1)
def triangle(g):
    k = [g.const(g.between(-3, 3))] if g.chance() else []
    g.op("Trilu", g.pick(ranks=range(2, 6)), *k, **g.some(upper=0))


@step(1)
def blocks(g):
    x = g.pick("f", [4])
    if g.chance():
        g.op("SpaceToDepth", g.op("Tile", x, g.const([1, 1, 2, 2])), blocksize=2)
    else:
        mode = g.some(mode="CRD") if g.opset >= 11 else {}
        g.op("DepthToSpace", g.op("Concat", x, x, g.op("Neg", x), x, axis=1), blocksize=2, **mode)


@step(2)
def from_shape(g):
    x, form = g.pick(), g.between(0, 4)
    if form == 0:
        fill = numpy_helper.from_array(g.numbers((1,), g.one_of(F32, I32, I64, BOOL)))
        g.op("ConstantOfShape", g.op("Shape", x), **g.some(value=fill))
    elif form == 1:
        g.op("Expand", g.weight(g.broadcastable(x.shape), x.dtype), g.op("Shape", x))
    elif form == 2:
        g.op("Range", g.const(g.between(-2, 2)), g.op("Size", x), g.const(g.one_of(1, 3, -1)))
    elif form == 3:
        g.op("Shape", x, **g.some(start=g.between(-3, 3), end=g.between(-3, 5)))
    else:
        g.op("Constant", value=numpy_helper.from_array(g.numbers(g.shape(), x.dtype)))


@step(3)
def pad(g):
    mode = g.one_of("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    x = g.pick(ranks=range(1, 5), filled=mode != "constant")
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance() else None
    sizes = [x.shape[axis] for axis in axes or range(x.rank)]
    crop = -1 if mode == "constant" and g.chance(0.3) else 0
    limits = [min(n - 1, 2) if mode == "reflect" else 2 for n in sizes]
    pads = [g.between(crop * (n > 1), m) for n, m in [*zip(sizes, limits, strict=True)] * 2]
    if g.opset < 11:
        g.op("Pad", x, pads=pads, mode=mode, **g.some(value=1.5))
    else:
        value = g.given(g.numbers((), x.dtype)) if g.chance() else None
        g.op("Pad", x, g.const(pads), value, *[g.const(axes)] if axes else [], mode=mode)


@step(3)
def resize(g):
    x = g.pick("f", [2, 4], filled=True)
    attrs = {"mode": g.one_of("nearest", "linear", "cubic" if g.opset >= 11 else "nearest")}
    # Binary fractions, so that positions which tie do so exactly.
    factors = (1.0, 1.5, 2.0, 4.0) + (0.5, 0.75) * (g.opset >= 10)
    scales = [1.0] * (x.rank - 2) + [g.one_of(*factors), g.one_of(*factors)]
    sizes = [int(n * scale) for n, scale in zip(x.shape, scales, strict=True)]
    need(all(sizes))
    if g.opset < 9:
        g.op("Upsample", x, scales=scales, **attrs)
    elif g.opset < 11:
        g.op("Upsample" if g.opset == 9 else "Resize", x, g.const(scales, F32), **attrs)
    else:
        modes = "half_pixel asymmetric align_corners pytorch_half_pixel"
        attrs |= g.some(coordinate_transformation_mode=any_of(g, modes))
        if attrs["mode"] == "nearest":
            attrs |= g.some(nearest_mode=any_of(g, "floor ceil round_prefer_ceil"))
        elif attrs["mode"] == "cubic":
            attrs |= g.some(cubic_coeff_a=-0.5, exclude_outside=g.between(0, 1))
        unused = g.const([], F32) if g.opset < 13 else None
        target = [g.const(scales, F32)] if g.chance() else [unused, g.const(sizes)]
        g.op("Resize", x, unused, *target, **attrs)


def _window(g, x, dilated):
    """A kernel that fits, and the attributes that place it."""
    sizes = x.shape[2:]
    kernel = [g.between(1, min(n, 3)) for n in sizes]
    attrs = g.some(strides=[g.between(1, 3) for _ in sizes])
    if g.chance(0.25):
        return kernel, attrs | {"auto_pad": any_of(g, "SAME_UPPER SAME_LOWER VALID")}
    if dilated:
        fits = [2 * k - 1 <= n for k, n in zip(kernel, sizes, strict=True)]
        attrs |= g.some(dilations=[g.between(1, 1 + fit) for fit in fits])
    return kernel, attrs | g.some(pads=[g.between(0, k - 1) for k in kernel * 2])


@step(3)
def convolution(g):
    x = g.pick("f", (3, 4, 5), filled=True)
    kernel, attrs = _window(g, x, dilated=True)
    channels = x.shape[1]
    group = g.one_of(1, *(n for n in range(1, channels + 1) if channels % n == 0))
    features = group * g.between(1, 3)
    attrs |= {"group": group} | g.some(kernel_shape=kernel)
    bias = [g.weight((features,), x.dtype)] if g.chance() else []
    if g.chance(0.65):
        weight = g.weight((features, channels // group, *kernel), x.dtype)
        return g.op("Conv", x, weight, *bias, **attrs)
    if "strides" in attrs and "auto_pad" not in attrs:
        attrs |= g.some(output_padding=[g.between(0, n - 1) for n in attrs["strides"]])
    weight = g.weight((channels, features // group, *kernel), x.dtype)
    return g.op("ConvTranspose", x, weight, *bias, **attrs)


@step(4)
def pool(g):
    x, op_type = g.pick("f", (3, 4, 5), filled=True), any_of(g, "Max Max Average Average Lp")
    attrs = g.some(p=g.between(1, 3)) if op_type == "Lp" else {}
    if g.chance(0.2):
        g.op(f"Global{op_type}Pool", x, **attrs)
        return
    kernel, placing = _window(g, x, g.opset >= {"Max": 10, "Average": 19, "Lp": 18}[op_type])
    if g.opset >= (18 if op_type == "Lp" else 10) and "auto_pad" not in placing:
        attrs |= g.some(ceil_mode=g.between(0, 1))
    if placing.get("auto_pad", "").startswith("SAME") and "strides" in placing:
        # Where SAME asks for negative padding, ONNX Runtime's pools crop though its Conv does not,
        # and ONNX's reference raises or crops differently: there is no agreed answer.
        windows = zip(x.shape[2:], kernel, placing["strides"], strict=True)
        need(all((n - 1) // stride * stride + k - n >= -1 for n, k, stride in windows))
    if op_type == "Average":
        attrs |= g.some(count_include_pad=g.between(0, 1))
        # Where a dilated window overhangs the padding, ONNX's reference and ONNX Runtime give
        # different averages, and the compiler refuses to choose.
        dilated = max(placing.get("dilations", [1])) > 1
        need(not (dilated and attrs.get("ceil_mode") and attrs.get("count_include_pad")))
    g.op(f"{op_type}Pool", x, kernel_shape=kernel, **placing, **attrs)


@step(3)
def matmul(g):
    x, n = g.pick("fffi"[g.between(0, 3)], range(1, 6)), g.shape(1)[0]
    batch = g.one_of((), (), g.broadcastable(x.shape[:-2]))
    if g.chance(0.2):
        inner = x.shape[-2:][0]
        return g.op("MatMul", g.weight(g.one_of((inner,), (*batch, n, inner)), x.dtype), x)
    if g.chance(0.25):
        weight = g.op("Transpose", g.weight((n, x.shape[-1]), x.dtype), perm=[1, 0])
    else:
        weight = g.weight(x.shape[-1:] if g.chance(0.15) else (*batch, x.shape[-1], n), x.dtype)
    return g.op("MatMul", x, weight)


@step(2)
def gemm(g):
    x, n, left, right = g.pick("f", [2]), g.shape(1)[0], g.between(0, 1), g.between(0, 1)
    rows, inner = x.shape[:: -1 if left else 1]
    weight = g.weight((n, inner) if right else (inner, n), x.dtype)
    shape = g.broadcastable((rows, n), grow=False)
    bias = [g.weight(shape, x.dtype)] if g.opset < 11 or g.chance() else []
    factors = g.some(alpha=g.one_of(1.0, 0.5, -2.0), beta=g.one_of(1.0, 0.0, 1.5))
    return g.op("Gemm", x, weight, *bias, transA=left, transB=right, **factors)


@step(1)
def einsum(g):
    x = g.pick("f", range(1, 5), filled=True)
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"z": g.between(1, 3)}
    right = g.random.sample(list(sizes), g.between(1, len(sizes)))
    letters = sorted({*"abcd"[: x.rank], *right})
    result = g.random.sample(letters, g.between(0, len(letters)))
    equation = f"{'abcd'[: x.rank]},{''.join(right)}->{''.join(result)}"
    g.op("Einsum", x, g.weight([sizes[c] for c in right], x.dtype), equation=equation)


def has_spread(x):
    """ONNX Runtime's InstanceNormalization scales before it centres, so it loses digits on a
    channel of one value, where ONNX's reference gives exactly the bias."""
    return math.prod(x.shape[2:]) > 1


def batch_norm(g, x):
    need(x.rank >= 2)
    scale, bias, mean = (g.weight(x.shape[1:2], x.dtype) for _ in range(3))
    variance = g.given(g.rng.uniform(0.5, 2, x.shape[1:2]).astype(x.dtype))
    return g.op("BatchNormalization", x, scale, bias, mean, variance, **g.some(epsilon=0.01))


@step(5)
def normalization(g):
    kind = any_of(g, "Batch Instance Layer Layer RMS Group Lp LRN MeanVariance")
    x, attrs = g.pick("f", range(2, 6), filled=True), g.some(epsilon=g.one_of(1e-3, 0.1))
    op_type, axis = f"{kind}Normalization", g.axis(x)
    if kind == "Batch":
        batch_norm(g, x)
    elif kind in ("Layer", "RMS"):
        count = g.between(1, 2) if kind == "Layer" else 1
        parameters = [g.weight(x.shape[axis:], x.dtype) for _ in range(count)]
        outputs = g.one_of(1, 1, 3) if kind == "Layer" else 1
        g.multi(op_type, outputs, x, *parameters, axis=axis, **attrs)
    elif kind in ("Instance", "Group"):
        if kind == "Group":
            need(g.opset >= 21)
            attrs["num_groups"] = g.one_of(*(n for n in (1, 2, 3) if x.shape[1] % n == 0))
        else:
            need(has_spread(x))
        g.op(op_type, x, *(g.weight(x.shape[1:2], x.dtype) for _ in range(2)), **attrs)
    elif kind == "Lp":
        g.op(op_type, x, axis=axis, p=g.between(1, 2))
    elif kind == "LRN":
        g.op(kind, x, size=g.one_of(1, 3, 5), **g.some(alpha=0.3, beta=0.5, bias=2.0))
    else:
        g.op(op_type, x, axes=sorted(a % x.rank for a in g.axes(x.rank)))
