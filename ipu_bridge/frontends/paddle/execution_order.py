"""Which operations a program's results need, found in bounded time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.paddle.program import Block, Operand, Operation

# Legacy branches share their bodies, so a small file can stand for exponentially many operations.
MAX_OPERATIONS = 200_000
_MAX_STEPS = 10 * MAX_OPERATIONS  # operations and variables looked at, needed or not


def names(operands: Iterable[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, list):
            yield from operand
        elif isinstance(operand, str):
            yield operand


class _Plan(NamedTuple):
    operations: list[Operation]
    outer_reads: set[str]
    size: int  # with every inner block written out


class ExecutionOrder:
    """For each block of a program, the operations that must run, in order."""

    def __init__(self, main: Block) -> None:
        self.read: set[str] = set()  # by a needed operation, or as a block's result
        self._plans: dict[int, _Plan] = {}
        self._steps = 0
        self._plan(main)

    def needed(self, block: Block) -> list[Operation]:
        return self._plans[id(block)].operations

    def reads(self, operation: Operation) -> list[str]:
        """A needed operation's operands, and the outer variables that its blocks read."""
        inner = (sorted(self._plans[id(body)].outer_reads) for body in operation.blocks)
        return [*names(operation.inputs), *(name for found in inner for name in found)]

    def _plan(self, block: Block) -> _Plan:
        if id(block) in self._plans:
            return self._plans[id(block)]
        wanted, operations, size = set(block.results), [], 0
        self.read.update(wanted)
        for operation in reversed(block.operations):
            written, read = list(names(operation.outputs)), list(names(operation.inputs))
            if not wanted.isdisjoint(written):
                inner = [self._plan(body) for body in operation.blocks]
                read += [name for plan in inner for name in plan.outer_reads]
                wanted.difference_update(written)
                wanted.update(read)
                self.read.update(read)
                operations.append(operation)
                size += 1 + sum(plan.size for plan in inner)
            self._steps += 1 + len(written) + len(read)
            if size > MAX_OPERATIONS or self._steps > _MAX_STEPS:
                cause = (
                    f"written out, the program passes the limit of {MAX_OPERATIONS:,} operations"
                )
                way_out = "Nest fewer branches, or export it with Paddle 3."
                raise CompileError([Problem(operation.name, operation.type, cause, way_out)])
        self._plans[id(block)] = _Plan(operations[::-1], wanted - set(block.arguments), size)
        return self._plans[id(block)]
