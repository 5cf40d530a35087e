"""What the project knows about one operator of the dialect."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I32, Dims, DType

GRAPHCORE = "ai.graphcore"

FLOATS = frozenset({F32, F16})
NUMBERS = FLOATS | {I32}
FLAG = (0, 1)

# The roles of operands. The static ones are read while PopART builds its graph.
DATA, INDICES, CONDITION, STATIC_INTS, STATIC_FLOATS = "d", "i", "c", "s", "f"
STATISTIC = "v"  # a float32 variable that the operator itself updates

# Takes the operands, then the attributes as keywords, and gives the shape of each result. It
# refuses operands that do not fit together or are not in the dialect's normal form.
ShapeRule = Callable[..., Dims | list[Dims]]

# Takes a StandardGraph, the first result's shape, the operands' names and the attributes as
# keywords. It writes the operator in standard ONNX, and gives the names of the results.
Meaning = Callable[..., str | list[str]]
SAME_IN_ONNX = None  # the meaning is that of ONNX's operator with the same name

# Takes a node, the index of an operand, an axis of that operand and one of the node's results.
# It gives the axis of the result that this axis becomes, MIXED, or None if it cannot be followed.
AxisRule = Callable[[ir.Node, int, int, ir.Value], int | None]
MIXED = -1  # a result's element depends on other positions along the axis


class Family(enum.Enum):
    ELEMENTWISE = enum.auto()  # the operands broadcast, and each element is computed alone
    MOVEMENT = enum.auto()  # every element of a result is a copy of an operand's element
    REDUCTION = enum.auto()  # it combines elements along axes that the node names
    LAYER = enum.auto()


class KernelKind(enum.Enum):
    """How the device computes an operator. The planner has a cost for each kind."""

    VIEW = enum.auto()  # nothing runs: Poplar rearranges a tensor only when a kernel reads it
    MAP = enum.auto()  # one pass over the elements, as fast as memory allows
    FUNCTION = enum.auto()  # a map with a slow function, such as exp or a division
    RANDOM = enum.auto()  # a map that draws a random number for each element
    REDUCTION = enum.auto()
    SCAN = enum.auto()
    SORT = enum.auto()
    SOFTMAX = enum.auto()
    NORMALIZATION = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    TRANSPOSED_CONVOLUTION = enum.auto()
    POOL = enum.auto()
    RESIZE = enum.auto()  # a view, unless it interpolates
    RECURRENT = enum.auto()
    LOOP = enum.auto()  # the kernels of its body, once for each trip


class Results(enum.Enum):
    """What can happen to an operator's results in half precision."""

    EXACT = enum.auto()  # they are among the operands' values, or need no rounding
    BOUNDED = enum.auto()  # they are rounded, and lie in a small range whatever the operands
    NO_OVERFLOW = enum.auto()  # they are rounded, and stay in range if the operands are in range
    MAY_OVERFLOW = enum.auto()


class Gradient(enum.Enum):
    RULE = enum.auto()  # autodiff/rules/ has its rule
    ZERO = enum.auto()  # the operator is piecewise constant
    STOPPED = enum.auto()  # it passes no gradient back, not even a zero
    NONE = enum.auto()  # no result is a float


class Numerics(enum.Flag):
    """How an operator treats numbers, for the passes that choose its dtype."""

    NONE = 0
    ORDERS = enum.auto()  # it asks which element is larger, so signedness matters
    SUMS = enum.auto()  # it adds up many elements of one operand
    KEEPS_MAGNITUDE = enum.auto()  # a huge or tiny operand gives a huge or tiny result
    POLE_AT_ZERO = enum.auto()  # a tiny operand and zero give very different results
    POLE_AT_ONE = enum.auto()  # its slope has no bound near 1 or -1
    PERIODIC = enum.auto()  # its operand is an angle, whose absolute error counts
    ROUNDS = enum.auto()  # its result jumps at whole numbers, or at multiples of an operand
    COMPARES = enum.auto()  # a result says only how elements compare, with each other or zero
    PASSES_MASKS = enum.auto()  # it is used on an attention mask on its way to a softmax


@dataclass(frozen=True, kw_only=True, slots=True)
class Operator:
    """One operator: what PopART accepts, what it computes, and the traits that others read.

    No field has a default, so nothing is assumed about a new operator. The constructor of each
    family fills in only what holds for all of its members.
    """

    # What PopART accepts.
    domain: str
    dtypes: frozenset[DType]  # of the data operands, which share one
    roles: str  # a letter for each operand; a final * repeats the one before it
    optional: int  # how many of the last operands may be omitted
    may_be_empty: tuple[int, ...]  # the operands that may have no elements
    attributes: Mapping[str, Any]  # for each, a type or the allowed values
    restrictions: Callable[[ir.Node], Iterator[str]] | None  # gives a node's further faults

    # What it computes.
    shapes: ShapeRule
    # By result, and the last entry stands for all further ones. None is the data operands' dtype.
    result_dtypes: tuple[DType | None, ...]
    standard: Meaning | None
    numpy: Callable[..., Any] | None  # folds constants; without it, ONNX Runtime does

    # Its traits.
    family: Family
    kernel: KernelKind
    axes: AxisRule
    gradient: Gradient
    results: Results
    numerics: Numerics
    carries_infinity: bool  # an infinite operand may rightly give an infinite result
    in_place: bool  # the result may overwrite an operand of its size
    pure: bool  # it draws no random numbers and updates no operand, so it may be folded or shared

    @property
    def exact(self) -> bool:
        return self.results is Results.EXACT

    def role(self, index: int) -> str:
        roles = self.roles.rstrip("*")
        return roles[min(index, len(roles) - 1)]
