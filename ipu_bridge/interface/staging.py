"""Convert the tensors of neighbouring steps while one step runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Staged:
    """A step in three stages, of which only `run` needs the device."""

    prepare: Callable[[Sequence[IArray]], Sequence[IArray]]
    run: Callable[[Sequence[IArray]], list[Array]]
    finish: Callable[[list[Array]], list[Array]]
    converted_bytes: int = 0  # by `prepare` and `finish`

    @classmethod
    def of(cls, step: Callable[[Sequence[IArray]], list[Array]]) -> Staged:
        return step if isinstance(step, Staged) else cls(list, step, list)

    def __call__(self, inputs: Sequence[IArray]) -> list[Array]:
        return self.finish(self.run(self.prepare(inputs)))


def overlapped(
    keys: Sequence[int],
    prepare: Callable[[int], Sequence[IArray]],
    run: Callable[[Sequence[IArray]], list[Array]],
    finish: Callable[[int, list[Array]], None],
) -> None:
    """Run a step for each key, while another thread prepares the next and finishes the last.

    That thread ends with the call, so a forked child has none to miss.
    """
    with ThreadPoolExecutor(1, "ipu_bridge-convert") as helper:
        feeds, finishing = prepare(keys[0]), None
        for key, following in itertools.pairwise(keys):
            preparing = _started(helper, prepare, following)
            outputs = run(feeds)
            if finishing:
                finishing.result()
            finishing = _started(helper, finish, key, outputs)
            feeds = preparing.result()
        outputs = run(feeds)
        if finishing:
            finishing.result()
        finish(keys[-1], outputs)


def _started(
    helper: ThreadPoolExecutor, work: Callable[..., _Result], *arguments: Any
) -> Future[_Result]:
    try:
        return helper.submit(work, *arguments)
    except RuntimeError:  # Python is exiting, or has no thread to give
        helper.shutdown()
        done: Future[_Result] = Future()
        done.set_result(work(*arguments))
        return done
