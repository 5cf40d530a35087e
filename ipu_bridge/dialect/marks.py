"""What frontends and passes note on nodes and values, beyond what ONNX can say.

Every mark is declared here with its type. Nothing else reads or writes `.meta`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array

_Holder = TypeVar("_Holder", ir.Model, ir.Graph, ir.Node, ir.Value)
_T = TypeVar("_T")


class Origin(NamedTuple):
    """A node of the source model."""

    name: str
    op_type: str


class WideOperation(NamedTuple):
    """An integer operation that has 64 bits in the source. See `dialect.wide`."""

    layer: Origin
    op_type: str
    attributes: dict[str, Any]
    operands: tuple[str | Array, ...]  # a source name of a value, or a constant
    dtype: str  # of the result, on the device
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Mark(Generic[_Holder, _T]):
    """One kind of note, which a holder either has or lacks."""

    key: str

    def get(self, holder: _Holder) -> _T | None:
        return holder.meta.get(self.key)

    def is_on(self, holder: _Holder) -> bool:
        return self.key in holder.meta

    def set(self, holder: _Holder, content: _T) -> None:
        holder.meta[self.key] = content

    def setdefault(self, holder: _Holder, content: _T) -> _T:
        return holder.meta.setdefault(self.key, content)

    def remove(self, holder: _Holder) -> None:
        holder.meta.pop(self.key, None)


def copy_marks(old: ir.Value, new: ir.Value) -> None:
    new.meta.update(old.meta)


# On a source graph, written by its frontend.

# The operators of another format that a node was translated from, or the source nodes that a
# lowered node came from. The most specific is first.
ORIGINS = Mark[ir.Node, tuple[Origin, ...]]("origins")
# An Identity through which the source passes no gradient back.
STOPS_GRADIENT = Mark[ir.Node, bool]("stops_gradient")
# The node reads a tensor that was overwritten in place, unknown to the source's autograd.
UNTRACKED_WRITE = Mark[ir.Node, bool]("untracked_write")
# Whether a BatchNormalization uses the batch's statistics in training, if the source says.
BATCH_STATISTICS = Mark[ir.Node, bool]("batch_statistics")
# A BatchNormalization whose running variance is the unbiased one, as torch's is.
UNBIASED_VARIANCE = Mark[ir.Node, bool]("unbiased_variance")
# Running statistics that were copied from this tensor, so that one BatchNormalization owns them.
COPY_OF = Mark[ir.Value, str]("copy_of")
# The source passes gradients through this node by a function that the graph does not have.
OWN_BACKWARD = Mark[ir.Node, bool]("own_backward")
# What this node is lowered to keeps its dtype in half precision.
FULL_PRECISION = Mark[ir.Node, bool]("full_precision")
# A BatchNormalization that uses its running statistics even in training.
GLOBAL_STATISTICS = Mark[ir.Node, bool]("global_statistics")
# A Gather whose source, such as an embedding, refuses negative indices where ONNX wraps them.
REFUSES_NEGATIVES = Mark[ir.Node, bool]("refuses_negatives")
# A TopK whose source, unlike ONNX, promises nothing about which of equal elements comes first.
ANY_ORDER_OF_TIES = Mark[ir.Node, bool]("any_order_of_ties")
# An initializer that the format itself calls a parameter.
PARAMETER = Mark[ir.Value, Literal["learnt", "frozen"]]("parameter")
# A value inside the translation of one source operator, which the user has no name for.
SCRATCH = Mark[ir.Value, bool]("scratch")
# The parts of a stacked tensor, which may be constant where the whole is not.
STACKED = Mark[ir.Value, list[ir.Value]]("stacked")
# The rows that an input has if the user gives no shape.
DEFAULT_BATCH = Mark[ir.Value, int]("default_batch")
# The scale and zero point of an input's bytes, where the graph no longer shows them.
QUANTIZATION = Mark[ir.Value, tuple[float, float]]("quantization")
# The buffers that a live model's forward changes, by key, with their values before the call.
WRITTEN_BUFFERS = Mark[ir.Model, dict[str, Array]]("written_buffers")

# On a dialect graph, written by the lowering.

# The node keeps its dtype in half precision.
PINNED = Mark[ir.Node, bool]("pinned")
# The tensors of the source that this value holds.
SOURCE_NAMES = Mark[ir.Value, list[str]]("source_names")
# An initializer that training changes, with its name in the source.
TRAINABLE = Mark[ir.Value, str]("trainable")
# A trainable initializer that its operator updates, and the optimizer does not.
STATISTIC = Mark[ir.Value, bool]("statistic")
# The first output is a loss. The others are only looked at, and send no gradient back.
ENDS_IN_LOSS = Mark[ir.Graph, bool]("ends_in_loss")
# The number of classes that an input of labels chooses from.
CLASSES = Mark[ir.Value, int]("classes")
# The one number that fills a constant, or None if it has several. It is found once.
UNIFORM = Mark[ir.Value, float | None]("uniform")
# The operations whose results may not fit the 32 bits that they were narrowed to.
WIDE_OPERATIONS = Mark[ir.Graph, list[WideOperation]]("wide_operations")
# A constant of bytes whose values need only this many bits. It is packed late in lowering.
BITS = Mark[ir.Value, int]("bits")
# Bytes that were cast from these floats, which are whole and in range.
FLOAT_LEVELS = Mark[ir.Value, ir.Value]("float_levels")
# An exact product of bytes, with its centred left operand, its weight, and that one's zero point.
INTEGER_PRODUCT = Mark[ir.Value, tuple[ir.Value, ir.Value, ir.Value | None]]("integer_product")
# What the builders of one graph share. The type is private to the builder.
BUILDER_CONSTANTS = Mark[ir.Graph, Any]("builder_constants")
