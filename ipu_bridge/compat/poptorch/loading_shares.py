"""Divide a dataset among the processes that train together."""

from __future__ import annotations

from typing import Any

import torch

from ipu_bridge.compat.poptorch.errors import Misuse, require
from ipu_bridge.compat.poptorch.options import Options


class Share(torch.utils.data.Dataset):  # type: ignore[misc]
    """This process's elements. With `drop_last`, every process has as many whole batches."""

    def __init__(
        self,
        dataset: Any,
        options: Options,
        batch_rows: int | None,
        drop_last: bool,
        shuffle: bool | None,
    ) -> None:
        if batch_rows is None:
            raise Misuse("batch_size=None is not allowed with auto_distributed_partitioning.")
        require(
            not shuffle or options.exists("random_seed"),
            "auto_distributed_partitioning needs Options.randomSeed(), so that all processes "
            "shuffle alike.",
        )
        self._dataset = dataset
        self._rank, self._count = options.Distributed.processId, options.Distributed.numProcesses
        self._seed = options.random_seed if shuffle else None
        self._epoch = 0
        self._spare = len(dataset) % (batch_rows * self._count) if drop_last else 0
        self._left_out = torch.arange(0)
        # In shared memory, so that workers which are kept between epochs see each new order.
        used = torch.arange(len(dataset) - self._spare)
        self._indices = self._own_part(used).clone().share_memory_()

    def start_epoch(self) -> None:
        """Shuffle as every other process does. No element is left out of two epochs in a row."""
        if self._seed is None:
            return
        seed = hash((self._seed, self._epoch))  # of integers, so the same in every process
        order = torch.randperm(len(self._dataset), generator=torch.Generator().manual_seed(seed))
        self._epoch += 1
        if len(self):
            self._left_out = order[~torch.isin(order, self._left_out)][: self._spare]
            self._indices.copy_(self._own_part(order[~torch.isin(order, self._left_out)]))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._indices[index])]

    def _own_part(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.tensor_split(self._count)[self._rank]
