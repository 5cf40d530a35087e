"""Loaders whose batches fill a whole call. Loading ahead is left to torch's worker processes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch.utils import data

from ipu_bridge.compat.poptorch.enums import DataLoaderMode, SharingStrategy
from ipu_bridge.compat.poptorch.errors import Error, require, require_type
from ipu_bridge.compat.poptorch.loading_batches import in_groups, rebatched
from ipu_bridge.compat.poptorch.loading_shares import Share
from ipu_bridge.compat.poptorch.logs import logger
from ipu_bridge.compat.poptorch.options import Options

_START_METHODS = {
    SharingStrategy.SharedMemory: "spawn",
    SharingStrategy.FileSystem: "spawn",
    SharingStrategy.Fork: "fork",
    SharingStrategy.ForkServer: "forkserver",
}


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """torch's loader, where `batch_size` is the rows of one micro-batch.

    A batch has those of every device iteration, replica and accumulated gradient. In the two
    asynchronous modes there is at least one worker. `AsyncRebatched` also joins the workers'
    batches, of `rebatched_worker_size` rows, so that only the last of an epoch can be short.
    """

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        require_type("options", options, Options)
        require_type("mode", mode, DataLoaderMode)
        options._freeze()
        self._options, self._mode, self._drops_last = options, mode, drop_last
        groups = options.replication_factor // options.input_group_size
        micro_batches = options.device_iterations * groups * options.Training.gradient_accumulation
        is_shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        is_iterable = isinstance(dataset, data.IterableDataset)

        self._group_size = 1  # how many of a batch sampler's batches make one of ours
        if batch_sampler is not None:
            _check_batch_sampler(batch_size, shuffle, is_shared)
            batch_size, self._group_size = getattr(batch_sampler, "batch_size", 1), micro_batches
        self._rows = None if batch_size is None else batch_size * micro_batches
        if is_shared:
            require(not is_iterable, "auto_distributed_partitioning needs a map-style dataset.")
            dataset, shuffle = Share(dataset, options, self._rows, drop_last, shuffle), False

        joins_workers = mode == DataLoaderMode.AsyncRebatched or (
            mode == DataLoaderMode.Async and not drop_last
        )
        # The workers of a map-style dataset give whole batches, unless they are told otherwise.
        may_be_short = is_iterable or rebatched_worker_size is not None
        has_own_batches = batch_sampler is None and self._rows is not None
        self._rebatches = joins_workers and may_be_short and has_own_batches
        if batch_sampler is not None:
            kwargs |= {"batch_sampler": batch_sampler}
        elif self._rebatches:
            kwargs |= {"batch_size": _worker_rows(rebatched_worker_size, self._rows)}
        else:
            kwargs |= {"batch_size": self._rows, "drop_last": drop_last and has_own_batches}
        if mode != DataLoaderMode.Sync:
            num_workers = max(num_workers, 1)
            kwargs = _worker_keywords(**(async_options or {})) | kwargs
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )
        self._warn_of_surprises(is_iterable, has_own_batches)

    @property
    def combinedBatchSize(self) -> int | None:
        """The rows of a batch."""
        return self._rows

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """End the workers that are kept between epochs."""
        _end_workers(self)

    def __len__(self) -> int:
        if self._rebatches and self._rows:
            whole, rest = divmod(len(self.dataset), self._rows)
        else:
            whole, rest = divmod(super().__len__(), self._group_size)
        return whole + 1 if rest and not self._drops_last else whole

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.dataset, Share):
            self.dataset.start_epoch()
        batches = super().__iter__()
        if self._rebatches and self._rows:
            return rebatched(batches, self._rows, self._drops_last)
        if self._group_size > 1:
            return in_groups(batches, self._group_size, self._drops_last)
        return batches

    def _warn_of_surprises(self, is_iterable: bool, has_own_batches: bool) -> None:
        keeps_rest = has_own_batches and not self._drops_last
        if is_iterable:
            if self.num_workers > 1 and self.worker_init_fn is None:
                logger.warning(
                    "Each of the %d workers goes through the whole IterableDataset, unless it or a "
                    "worker_init_fn divides the elements among them.",
                    self.num_workers,
                )
        elif self._rows and keeps_rest and (rest := len(self.dataset) % self._rows):
            logger.warning(
                "With drop_last=False the last batch has %d rows and not %d, and a model takes "
                "only the shape that it was compiled for.",
                rest,
                self._rows,
            )


class AsynchronousDataAccessor:
    """Goes through a dataset or a loader in another process, ahead of the program."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy | None = None,
        rebatched_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader) and dataset._mode != DataLoaderMode.Sync:
            raise Error("The DataLoader is already asynchronous. Use it as it is.")
        require(
            rebatched_size is None or rebatched_size > 1,
            "rebatched_size must be None or greater than 1.",
        )
        self._dataset, self.rebatched_size = dataset, rebatched_size
        self._loader = dataset
        if not isinstance(dataset, data.DataLoader) or dataset.num_workers == 0:
            self._loader = data.DataLoader(
                _Stream(dataset),
                batch_size=None,
                num_workers=1,
                collate_fn=_unchanged,
                persistent_workers=True,
                **_worker_keywords(buffer_size, sharing_strategy=sharing_strategy),
            )
        try:
            batches = self._new_epoch()
            self._batches: Iterator[Any] = itertools.chain(
                list(itertools.islice(batches, 1)), batches
            )
        except Exception as error:  # the dataset's own, of any type
            self.terminate()
            raise Error(f"The worker thread failed to start loading: {error}") from error
        self._is_at_start = True

    def terminate(self) -> None:
        self._batches, self._is_at_start = iter(()), False
        _end_workers(self._loader)

    def __len__(self) -> int:
        if self.rebatched_size is None:
            return len(self._dataset)
        if not isinstance(self._dataset, data.DataLoader) or self._dataset.batch_size is None:
            raise TypeError("The number of rows to rebatch is not known.")
        rows = min(len(self._dataset.dataset), len(self._dataset) * self._dataset.batch_size)
        whole, rest = divmod(rows, self.rebatched_size)
        return whole + 1 if rest and not self._drops_last else whole

    def __iter__(self) -> Self:
        if not self._is_at_start:
            self._batches, self._is_at_start = self._new_epoch(), True
        return self

    def __next__(self) -> Any:
        self._is_at_start = False
        return next(self._batches)

    @property
    def _drops_last(self) -> bool:
        return getattr(self._dataset, "drop_last", True)

    def _new_epoch(self) -> Iterator[Any]:
        if self.rebatched_size is None:
            return iter(self._loader)
        return rebatched(self._loader, self.rebatched_size, self._drops_last)


class _Stream(data.IterableDataset):  # type: ignore[misc]
    """Any dataset or loader, as one that a single worker goes through in order."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._source, Iterable):
            return iter(self._source)
        return (self._source[index] for index in range(len(self._source)))


def _unchanged(batch: Any) -> Any:
    return batch


def _worker_keywords(
    buffer_size: int = 3,
    miss_sleep_time_in_ms: float = 0.1,
    load_indefinitely: bool = True,
    early_preload: bool = False,
    sharing_strategy: SharingStrategy | None = None,
) -> dict[str, Any]:
    """torch's keywords for `async_options`. Its workers never poll, and start with each epoch."""
    method = None if sharing_strategy is None else _START_METHODS[sharing_strategy]
    return {"prefetch_factor": buffer_size, "multiprocessing_context": method}


def _worker_rows(given: int | None, combined: Any) -> int:
    require(
        given is None or given <= combined,
        f"The rebatched_worker_size ({given}) must be <= the combined batch size ({combined}).",
    )
    return combined if given is None else given


def _check_batch_sampler(batch_size: int | None, shuffle: bool | None, is_shared: bool) -> None:
    if batch_size != 1 or shuffle:
        raise Error("batch_sampler is mutually exclusive with batch_size and shuffle.")
    if is_shared:
        raise Error("batch_sampler is mutually exclusive with auto_distributed_partitioning=True.")


def _end_workers(loader: data.DataLoader) -> None:
    """torch has no public way to do this."""
    with contextlib.suppress(AttributeError):  # there are none
        loader._iterator._shutdown_workers()
    loader._iterator = None
