"""The torch nets of the tests at a larger size, each with its training step here and in torch."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import ipu_bridge

sys.path.append(str(Path(__file__).parents[1]))
from tests.training.torch_nets import bert, cnn, eager_step, lstm

set_threads = torch.set_num_threads
NETS = {
    "conv + two norms": partial(cnn, width=16, size=32, rows=32),
    "LSTM": partial(lstm, width=128, length=32, rows=32),
    "BERT": partial(bert, width=128, length=64, rows=8),
}


def steps(name: str) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    module, inputs, labels = NETS[name]()
    reference = copy.deepcopy(module)
    ours, theirs = (torch.optim.Adam(each.parameters(), 1e-4) for each in (module, reference))
    trainer = ipu_bridge.Trainer(
        module, example_inputs=inputs, loss="cross_entropy", optimizer=ours
    )
    return {
        "ours": partial(trainer.step, inputs, labels),
        "peer": partial(eager_step, reference, theirs, inputs, labels),
    }
