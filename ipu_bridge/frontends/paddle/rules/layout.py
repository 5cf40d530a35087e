"""Operators that reshape, join, split, repeat and pad."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect import marks, values
from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints, Number
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import channels_first

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "circular": "wrap"}
_PAD_MODES |= {"replicate": "edge", "edge": "edge"}


@rule("reshape", "view_shape")
def reshape(g: Emitter, x: ir.Value, shape: Ints | None = None, *, dims: Ints = ()) -> ir.Value:
    return g.reshape(x, dims if shape is None else shape)


@rule("transpose")
def transpose(g: Emitter, x: ir.Value, *, perm: Sequence[int]) -> ir.Value:
    return g.transpose(x, perm)


@rule("flatten")
def flatten(g: Emitter, x: ir.Value, *, start_axis: int, stop_axis: int) -> ir.Value:
    if not rank(x):
        return g.reshape(x, [1])
    return g.reshape(x, [*[0] * (start_axis % rank(x)), -1, *g.sizes(x)[stop_axis % rank(x) + 1 :]])


@rule("flatten2")
def as_matrix(g: Emitter, x: ir.Value, *, axis: int = 1) -> ir.Value:
    return g.op("Flatten", x, axis=axis)


legacy("reshape2 reshape", "X ShapeTensor*|Shape|@shape", to="reshape")
legacy("transpose2 transpose", to="transpose", axis="perm", data_format=None)
legacy("flatten_contiguous_range", to="flatten")
legacy("flatten2 flatten", to="flatten2")


@rule("squeeze")
def squeeze(g: Emitter, x: ir.Value, axes: Ints) -> ir.Value:
    """An axis that is not 1 stays. Whether a free one goes is told by the declared rank."""
    shape, declared = list(x.shape or ()), g.declared()
    named = {axis % len(shape) for axis in g.ints(axes, "axis") if shape} or range(len(shape))
    dropped = [axis for axis in named if shape[axis] == 1]
    if declared and len(declared.shape) < len(shape) - len(dropped):
        free = [axis for axis in named if not isinstance(shape[axis], int)]
        operand = g.declared_operand()
        meant = [axis for axis in free if operand and operand.shape[axis : axis + 1] == (1,)]
        suffices = len(declared.shape) == len(shape) - len(dropped) - len(meant)
        dropped += meant if suffices else free
    return g.with_declared_rank(g.op("Squeeze", x, sorted(dropped)) if dropped else x)


@rule("unsqueeze")
def unsqueeze(g: Emitter, x: ir.Value, axes: Ints) -> ir.Value:
    """Each axis is a place in the result of the one before."""
    for axis in g.ints(axes, "axis"):
        x = g.unsqueeze(x, [axis])
    return x


legacy("squeeze2 squeeze", "X @axes", to="squeeze")
legacy("unsqueeze2 unsqueeze", "X AxesTensorList*|AxesTensor|@axes", to="unsqueeze")


@rule("concat")
def concat(g: Emitter, parts: Sequence[ir.Value], axis: Ints) -> ir.Value:
    filled = [part for part in parts if part.shape != ir.Shape([0])] or parts
    return g.op("Concat", *filled, axis=g.ints(axis, "axis")[0])


@rule("stack")
def stack(g: Emitter, parts: Sequence[ir.Value], *, axis: int = 0) -> ir.Value:
    y = g.op("Concat", *(g.unsqueeze(part, [axis]) for part in parts), axis=axis)
    marks.STACKED.set(y, list(parts))  # for `Emitter.items`
    return y


@rule("split", "split_with_num")
def split(g: Emitter, x: ir.Value, *operands: Ints, num: int = 0) -> list[ir.Value]:
    (axis,) = g.ints(operands[-1], "axis")
    if num:
        return g.multi("Split", g.result_count(), x, axis=axis, num_outputs=num)
    sizes, known = g.vector(operands[0]), g.known(operands[0])
    if known is None or -1 in known:  # -1 takes what is left
        rest = g.op("Sub", g.size(x, axis), g.op("Add", g.op("ReduceSum", sizes), 1))
        sizes = g.op("Where", g.op("Less", sizes, 0), rest, sizes)
    return g.multi("Split", g.result_count(), x, sizes, axis=axis)


@rule("unstack", "unbind")
def unstack(g: Emitter, x: ir.Value, *, axis: int = 0, num: int = 0) -> list[ir.Value]:
    return [g.op("Gather", x, np.int64(index), axis=axis) for index in range(g.result_count())]


legacy("concat", "X* AxisTensor|@axis")
legacy("stack", "X*", "Y")
legacy("split", "X SectionsTensorList*|@sections AxisTensor|@axis", "Out*")
legacy("unstack", "X", "Y*")
legacy("unbind", "X", "Out*")


@rule("expand")
def expand(g: Emitter, x: ir.Value, shape: Ints) -> ir.Value:
    """-1 keeps a dimension, as 1 does in ONNX."""
    if (declared := g.declared()) and x.shape is not None:
        pairs = zip(
            reversed(x.shape),
            reversed(declared.shape),
            reversed(g.known(shape) or []),
            strict=False,
        )
        g.trusts_sizes &= all(said in (-1, size) for size, said, asked in pairs if asked == -1)
    return g.op("Expand", x, g.op("Abs", g.vector(shape)))


@rule("expand_as")
def expand_as(g: Emitter, x: ir.Value, y: ir.Value | None, *, target_shape: Ints = ()) -> ir.Value:
    return expand(g, x, target_shape if y is None else g.sizes(y))


def broadcast_together(g: Emitter, tensors: Sequence[ir.Value]) -> list[ir.Value]:
    widest = functools.reduce(lambda a, b: g.op("Expand", a, g.op("Shape", b)), tensors)
    return [g.op("Expand", x, g.op("Shape", widest)) for x in tensors]


rule("broadcast_tensors")(broadcast_together)


@rule("meshgrid")
def meshgrid(g: Emitter, vectors: Sequence[ir.Value]) -> list[ir.Value]:
    lines = [g.reshape(x, [-1] + [1] * (len(vectors) - 1 - i)) for i, x in enumerate(vectors)]
    return broadcast_together(g, lines)


@rule("tile")
def tile(g: Emitter, x: ir.Value, repeats: Ints) -> ir.Value:
    """The shorter of the shape and the repeats gets ones in front."""
    times, declared = g.vector(repeats), g.declared()
    wide = len(declared.shape) if declared else rank(x)
    times = g.op("Slice", g.op("Concat", g.const([1] * wide, I64), times, axis=0), [-wide], [2**62])
    return g.op("Tile", g.unsqueeze(x, range(wide - rank(x))), times) if wide else x


@rule("repeat_interleave", "repeat_interleave_with_tensor_index")
def repeat_interleave(
    g: Emitter,
    x: ir.Value,
    counts: ir.Value | None = None,
    *,
    repeats: int = 1,
    axis: int,
    output_size: int = -1,
) -> ir.Value:
    if counts is None:
        places = g.op("Div", g.range(g.op("Mul", g.size(x, axis), repeats)), repeats)
    else:  # a place takes the element after the runs that have ended by then
        each = g.op("Expand", g.vector(counts), g.size(x, axis))
        total = output_size if output_size > 0 else g.op("ReduceSum", each)
        ended = g.op("LessOrEqual", g.op("CumSum", each, 0), g.unsqueeze(g.range(total), [1]))
        places = g.op("ReduceSum", g.cast(ended, I64), [1], keepdims=0)
    return g.op("Gather", x, places, axis=axis)


legacy("expand_v2", "X Shape|expand_shapes_tensor*|@shape", to="expand")
legacy("expand_as_v2", "X Y", to="expand_as")
legacy("broadcast_tensors meshgrid", "X*", "Out*")
legacy("tile", "X RepeatTimes|repeat_times_tensor*|@repeat_times")
legacy("expand", "X ExpandTimes|expand_times_tensor*|@expand_times", to="tile")
legacy("repeat_interleave", "X RepeatsTensor", Repeats="repeats", dim="axis")


@rule("flip", "reverse")
def flip(g: Emitter, x: ir.Value, given: Ints | None = None, *, axis: Ints = ()) -> ir.Value:
    axes = g.ints(axis if given is None else given, "axis")
    count = len(axes)
    return g.op("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count) if axes else x


@rule("roll")
def roll(g: Emitter, x: ir.Value, shifts: Ints, *, axis: Sequence[int] = ()) -> ir.Value:
    y = x if axis else g.reshape(x, [-1])
    for index, along in enumerate(axis or [0]):
        size, shift = g.size(y, along), g.op("Gather", g.vector(shifts), [index])
        cut = g.op("Mod", g.op("Neg", shift), size)
        parts = g.op("Slice", y, cut, size, [along]), g.op("Slice", y, [0], cut, [along])
        y = g.op("Concat", *parts, axis=along)
    return y if axis else g.reshape(y, g.sizes(x))


legacy("flip reverse", to="flip")
legacy("roll", "X ShiftsTensor|@shifts")


@rule("pad")
def pad(g: Emitter, x: ir.Value, value: Number, *, paddings: Sequence[int]) -> ir.Value:
    return g.op("Pad", x, [*paddings[::2], *paddings[1::2]], g.scalar(value, values.dtype(x)))


@rule("pad3d", "pad2d")
@channels_first
def pad_image(
    g: Emitter, x: ir.Value, paddings: Ints, *, mode: str, pad_value: float = 0.0
) -> ir.Value:
    order = [0, 2, 1, 3] if g.operation.type == "pad2d" else [4, 2, 0, 5, 3, 1]
    widths = g.op("Gather", g.vector(paddings), order)
    fill = g.scalar(pad_value, values.dtype(x))
    return g.op("Pad", x, widths, fill, range(2, rank(x)), mode=_PAD_MODES[mode])


legacy("pad", "X @pad_value")
legacy("pad3d pad2d", "X Paddings|@paddings", value="pad_value")


@rule("tril", "triu")
def triangle(g: Emitter, x: ir.Value, *, diagonal: int = 0, lower: bool = True) -> ir.Value:
    return g.op("Trilu", x, np.int64(diagonal), upper=int(g.operation.type == "triu" or not lower))


legacy("tril_triu", to="tril")
