"""A Paddle program, whichever format it was read from."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MAX_PROGRAM_BYTES = 256 * 2**20
MAX_NESTING = 32  # of blocks
MAX_RANK = 32


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # -1 for a free dimension


class Literal(NamedTuple):
    """An operand that a legacy program holds as an attribute."""

    value: Any


# A variable's name, a list of them, a literal, or nothing.
Operand = str | list[str] | Literal | None


class GradientNote(enum.Enum):
    STOPPED = enum.auto()
    UNTRACKED = enum.auto()


@dataclass
class Operation:
    type: str  # without PIR's dialect prefix or in-place suffix
    inputs: list[Operand]
    outputs: list[str | list[str] | None]
    attributes: dict[str, Any]
    name: str  # the path of the layer that made it, where the file has one
    blocks: list[Block] = field(default_factory=list)
    # Only on an `assign` that a reader adds: the gradient stops here, or cannot be followed.
    gradient: GradientNote | None = None


@dataclass
class Block:
    """It may read variables of enclosing blocks. A later write to a name replaces the earlier."""

    arguments: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


@dataclass
class Program:
    main: Block = field(default_factory=Block)  # its arguments are the model's inputs
    types: dict[str, TensorType] = field(default_factory=dict)  # of tensors, by variable
    parameters: list[str] = field(default_factory=list)  # those with a record in the weights file
    frozen: set[str] = field(default_factory=set)  # parameters that training leaves alone
    output_names: list[str] = field(default_factory=list)


class MalformedProgram(Exception):
    """The file breaks its format. Whoever knows the file's name reports it."""


def tensor_type(dtype: str, shape: Any) -> TensorType:
    sizes = tuple(shape)
    if len(sizes) > MAX_RANK or not all(type(size) is int and size < 2**63 for size in sizes):
        raise MalformedProgram(f"{str(sizes)[:80]} is not a shape")
    return TensorType(np.dtype(dtype), tuple(max(size, -1) for size in sizes))
