"""Loaders give every row once, in batches that fill a call."""

import pytest
import torch
from torch.utils import data

from ipu_bridge.compat import poptorch

MODES = poptorch.DataLoaderMode
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Strided(data.IterableDataset):
    def __len__(self):
        return 21

    def __iter__(self):
        worker = data.get_worker_info()
        return ({"x": torch.tensor(n)} for n in range(worker.id, len(self), worker.num_workers))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_batch_has_the_rows_of_a_whole_call(mode, drop_last):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.Training.gradientAccumulation(3)
    loader = poptorch.DataLoader(
        options, range(50), 2, drop_last=drop_last, mode=mode, rebatched_worker_size=5
    )
    expected = [x.tolist() for x in data.DataLoader(range(50), 24, drop_last=drop_last)]
    next(iter(loader))  # an epoch that is cut short leaves nothing behind
    assert [x.tolist() for x in loader] == expected
    assert (len(loader), loader.combinedBatchSize) == (len(expected), 24)
    loader.terminate()


def test_rebatching_joins_what_the_workers_have_left():
    loader = poptorch.DataLoader(
        poptorch.Options(), Strided(), 4, num_workers=2, drop_last=False, mode=MODES.AsyncRebatched
    )
    batches = [batch["x"] for batch in loader]
    assert list(map(len, batches)) == [4, 4, 4, 4, 4, 1]
    assert len(loader) == 6
    assert sorted(torch.cat(batches).tolist()) == list(range(21))


def test_the_batches_of_a_sampler_are_joined_unless_they_hold_text():
    options, sampler = poptorch.Options().deviceIterations(2), [[3, 1], [0, 2], [4, 5]]
    loader = poptorch.DataLoader(options, range(6), batch_sampler=sampler)
    assert ([x.tolist() for x in loader], len(loader)) == ([[3, 1, 0, 2]], 1)
    with pytest.raises(poptorch.Error, match="not tensors"):
        list(poptorch.DataLoader(options, list(enumerate("abcdef")), batch_sampler=sampler))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_processes_share_a_new_order_in_each_epoch(num_workers):
    loaders = []
    for rank in range(2):
        options = poptorch.Options().randomSeed(0)
        options.Distributed.configureProcessId(rank, 2)
        loaders.append(poptorch.DataLoader(options, range(15), 4, True, num_workers))
    epochs = [[int(n) for loader in loaders for x in loader for n in x] for _ in range(2)]
    assert [len(set(epoch)) for epoch in epochs] == [8, 8]
    assert {*epochs[0], *epochs[1]} == set(range(15))


def test_an_accessor_goes_through_a_loader_again_and_again():
    accessor = poptorch.AsynchronousDataAccessor(data.DataLoader(range(7), 2), rebatched_size=3)
    for _ in range(2):
        assert [x.tolist() for x in accessor] == [[0, 1, 2], [3, 4, 5], [6]]
    assert len(accessor) == 3
    accessor.terminate()
