"""Make a live layer's assignments to `stop_gradient` readable in its saved program.

An assignment affects only later readers of the tensor, but saving keeps one flag for all of them.
So the later readers get a detached copy instead.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle


class _Stop(NamedTuple):
    value: Any
    detached: Any
    earlier_readers: set[int]  # the ids of operations

    def apply(self) -> None:
        for reader in self.value.all_used_ops():
            if reader.id() not in self.earlier_readers:
                for operand in reader.operands():
                    if operand.source().is_same(self.value):
                        operand.set_source(self.detached)


@contextlib.contextmanager
def made_explicit(layer: Any) -> Iterator[None]:
    if not paddle.framework.use_pir_api():  # the older format records no such flags
        yield
        return
    flag, stops = paddle.pir.Value.stop_gradient, list[_Stop]()

    def stop_of(value: Any) -> _Stop | None:
        return next((stop for stop in stops if stop.value.is_same(value)), None)

    def read(value: Any) -> bool:
        return stop_of(value) is not None or flag.__get__(value)

    def write(value: Any, is_stopped: bool) -> None:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("paddle.") or not _is_computed_here(value):
            flag.__set__(value, is_stopped)
        elif is_stopped == read(value):
            return
        elif is_stopped:
            stops.append(_stop(value))
        elif stop := stop_of(value):
            stop.apply()
            stops[:] = [other for other in stops if other is not stop]
        else:  # it was computed without gradients, and now begins a path of its own
            leaves.append(_stop(value))
            flag.__set__(value, False)

    def apply_all(layer: Any, inputs: Any, results: Any) -> None:
        for pending in (stops, leaves):
            while pending:
                pending.pop().apply()

    leaves: list[_Stop] = []
    paddle.pir.Value.stop_gradient = property(read, write)
    hook = layer.register_forward_post_hook(paddle.jit.not_to_static(apply_all))
    try:
        yield
    finally:
        hook.remove()
        paddle.pir.Value.stop_gradient = flag


def _stop(value: Any) -> _Stop:
    detached = value.detach()
    return _Stop(value, detached, {reader.id() for reader in value.all_used_ops()})


def _is_computed_here(value: Any) -> bool:
    """Whether it is a tensor of the block being written, so all its readers can see a copy."""
    producer = value.get_defining_op()
    if producer is None or not producer.num_operands() or not value.is_dense_tensor_type():
        return False
    block = paddle.base.libpaddle.pir.get_current_insertion_point().block()
    return bool(producer.get_parent_block() == block)
