"""Where to end a program so that the operations that cannot be converted are left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ipu_bridge.frontends.paddle.execution_order import ExecutionOrder, names
from ipu_bridge.frontends.paddle.program import Block, Operation, Program


def cut_before(
    failed: Iterable[Operation], program: Program, main: Block, order: ExecutionOrder
) -> list[str]:
    """The tensors that the host needs for the rest, other than inputs and constants."""
    operations = order.needed(main)
    users: defaultdict[str, list[Operation]] = defaultdict(list)
    computed = set(program.main.arguments)
    for operation in operations:
        read, written = order.reads(operation), list(names(operation.outputs))
        # A name stands for its last value, so an overwritten variable's earlier writers go too.
        for name in (*read, *written):
            users[name].append(operation)
        if not computed.isdisjoint(read):
            computed.update(written)

    tail: set[int] = set()
    pending = list(failed)
    while pending:
        operation = pending.pop()
        if id(operation) not in tail:
            tail.add(id(operation))
            for name in names(operation.outputs):
                computed.discard(name)
                pending += users.pop(name, ())

    computed.difference_update(program.main.arguments)
    crossing = (name for op in operations if id(op) in tail for name in order.reads(op))
    wanted = dict.fromkeys([*main.results, *crossing])
    return [name for name in wanted if name in computed and name in program.types]
