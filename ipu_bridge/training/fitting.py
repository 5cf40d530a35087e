"""The loop of `Trainer.fit`: epochs, progress, checkpoints and Ctrl-C."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from tqdm import tqdm

from ipu_bridge.base.checks import count, flag
from ipu_bridge.base.files import StrPath
from ipu_bridge.errors import OptionError
from ipu_bridge.runtime.processes import processes
from ipu_bridge.training.checkpoint import require_writable
from ipu_bridge.training.interruption import Interruption
from ipu_bridge.training.variables import Variables

_END = object()
_log = logging.getLogger("ipu_bridge")


def fit(
    variables: Variables,
    step: Callable[[Any], float | None],
    batches: Iterable[Any],
    epochs: int,
    checkpoint: StrPath | None,
    checkpoint_every: int,
    progress: bool,
) -> list[float]:
    """`step` trains on one batch and returns its loss, or None if it skips the batch."""
    count("checkpoint_every", checkpoint_every, 2**62)
    count("epochs", epochs)
    if not isinstance(batches, Iterable) or (epochs > 1 and isinstance(batches, Iterator)):
        raise OptionError("batches must be an iterable, and for several epochs not an iterator.")
    shown = flag("progress", progress) and processes().rank == 0
    done = variables.batches_seen = _resume(variables, checkpoint)
    losses, interruption = [], Interruption()
    with (
        contextlib.nullcontext() if checkpoint is None else interruption.deferred(),
        tqdm(total=_length(batches, epochs), initial=done, unit="batch", disable=not shown) as bar,
    ):
        for batch in itertools.islice(_in_step(batches, epochs, interruption), done, None):
            if (loss := step(batch)) is not None:
                losses.append(loss)
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            variables.batches_seen += 1
            bar.update()
            if checkpoint is not None and variables.batches_seen % checkpoint_every == 0:
                variables.save(checkpoint)
        if checkpoint is not None:
            variables.save(checkpoint)
        elif processes().size > 1:
            variables.checkpoint()  # so that one process can then read the weights by itself
        # A process that raises ends the job, so all wait here until the first has saved.
        if not processes().all(not interruption.is_requested):
            raise KeyboardInterrupt
    if done and variables.batches_seen == done:
        _log.warning("Nothing was trained: %s has seen %d batches already.", checkpoint, done)
    return losses


def _resume(variables: Variables, checkpoint: StrPath | None) -> int:
    """Load the checkpoint if there is one, and return the number of batches that it has seen."""
    if checkpoint is None:
        return 0
    processes().from_first(lambda: require_writable(checkpoint))
    return variables.batches_seen if variables.load(checkpoint, missing_ok=True) else 0


def _in_step(batches: Iterable[Any], epochs: int, interruption: Interruption) -> Iterator[Any]:
    """An epoch ends for all processes when it ends for one, and so does the run on Ctrl-C."""
    for _ in range(epochs):
        epoch = itertools.chain(batches)  # starts the loader only when a batch is asked for
        while True:
            batch = _END
            if not interruption.is_requested:
                with interruption.allowed():
                    batch = next(epoch, _END)
            if not processes().all(batch is not _END):
                break
            yield batch
        if not processes().all(not interruption.is_requested):
            return


def _length(batches: Iterable[Any], epochs: int) -> int | None:
    try:
        return len(batches) * epochs if isinstance(batches, Sized) else None
    except (TypeError, ValueError):  # a loader over a stream has the method, but no length
        return None
