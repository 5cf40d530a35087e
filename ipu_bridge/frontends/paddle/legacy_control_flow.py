"""Legacy branches and loops, which assign to outer variables, as PIR's, which return values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipu_bridge.frontends.paddle.program import Block, Operation


def loop(name: str, condition: str, written: Sequence[str], body: Block) -> Operation:
    carried = list(dict.fromkeys([*written, condition]))
    block = Block(carried, body.operations, [condition, *carried])
    return Operation("while", [condition, *carried], list(carried), {}, name, [block])


class Branches:
    """Paddle 2 writes a branch as two `conditional_block`s, then a `select_input` per result."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        self._writers: dict[str, Operation] = {}
        self._selection: Operation | None = None  # the latest, which further results may join

    def conditional(self, name: str, condition: str, written: Sequence[str], body: Block) -> None:
        """If the condition fails, the variables stay as they were."""
        blocks = [Block([], body.operations, list(written)), Block([], [], list(written))]
        self._operations.append(Operation("if", [condition], list(written), {}, name, blocks))
        self._writers.update(dict.fromkeys(written, self._operations[-1]))

    def select(self, name: str, mask: str, otherwise: str, then: str, result: str) -> None:
        bodies = [self._taken_from_writer(choice) for choice in (then, otherwise)]
        last = self._selection
        if last is None or not self._can_join(last, mask, bodies):
            last = self._selection = Operation("if", [mask], [], {}, name, [Block(), Block()])
            self._operations.append(last)
        last.outputs.append(result)
        for block, body, choice in zip(last.blocks, bodies, (then, otherwise), strict=True):
            block.operations = block.operations or body
            block.results.append(choice)

    def _can_join(self, last: Operation, mask: str, bodies: Sequence[list[Operation]]) -> bool:
        pairs = zip((block.operations for block in last.blocks), bodies, strict=True)
        same = all(old is new or not old or not new for old, new in pairs)
        return same and last is self._operations[-1] and last.inputs == [mask]

    def _taken_from_writer(self, variable: str) -> list[Operation]:
        writer = self._writers.get(variable)
        if writer is None:
            return []
        lists: list[list[Any]] = [writer.outputs, *(block.results for block in writer.blocks)]
        for names in lists:
            if variable in names:
                names.remove(variable)
        return writer.blocks[0].operations
