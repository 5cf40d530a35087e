"""Whole torch models follow eager torch's losses with each of torch's optimizers."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import ipu_bridge
from tests.training.torch_nets import NETS, cnn, eager_step

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.003, weight_decay=0.01),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.003),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=0.001, momentum=0.5),
}


def trainer_of(source, optimizer=None, **options):
    optimizer = optimizer or ipu_bridge.SGD(0.1)
    return ipu_bridge.Trainer(source, loss="cross_entropy", optimizer=optimizer, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("net", NETS)
def test_losses_follow_eager_torch(net, optimizer):
    torch.manual_seed(0)
    module, inputs, labels = NETS[net]()
    reference, make = copy.deepcopy(module), OPTIMIZERS[optimizer]
    trainer = trainer_of(module, make(module.parameters()), example_inputs=inputs)
    theirs = make(reference.parameters())
    expected = [eager_step(reference, theirs, inputs, labels) for _ in range(20)]
    losses = [trainer.step(inputs, labels) for _ in range(20)]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    assert losses[-1] < losses[0]


def test_the_trained_module_is_written_back_compiled_and_resumed(tmp_path):
    torch.manual_seed(0)
    module, images, labels = cnn()
    reference, other = copy.deepcopy(module), cnn()[0]
    theirs = torch.optim.SGD(reference.parameters(), 0.1)
    trainer = trainer_of(module, example_inputs=images)
    for rows in (8, 5):
        trainer.step(images[:rows], labels[:rows])
        eager_step(reference, theirs, images[:rows], labels[:rows])
    trainer.save_checkpoint(tmp_path / "run.npz")
    resumed = trainer_of(module, example_inputs=images)
    resumed.load_checkpoint(tmp_path / "run.npz")
    resumed.write_back(other)
    torch.testing.assert_close(other.state_dict(), reference.state_dict())
    compiled = ipu_bridge.compile(trainer, example_inputs=images[:1])
    torch.testing.assert_close(compiled(images[:1]), reference.eval()(images[:1]))
    with pytest.raises(ipu_bridge.OptionError, match="has no tensor"):
        trainer.write_back(nn.Linear(2, 2))


def test_eval_mode_is_captured_only_when_it_is_needed():
    class OnlyTrains(nn.Linear):
        def forward(self, x):
            assert self.training
            return super().forward(x)

    x, labels = torch.randn(3, 2), torch.tensor([0, 1, 1])
    trainer = trainer_of(OnlyTrains(2, 2), example_inputs=x)
    assert trainer.step(x, labels) > trainer.step(x, labels)
    with pytest.raises(ipu_bridge.CompileError, match="AssertionError"):
        trainer.evaluate(x, labels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "sign"),
    [
        ({"dynamo": True}, "1.running_var"),
        ({"dynamo": False}, "onnx::Conv_"),
        ({"dynamo": True, "optimize": False}, None),
    ],
)
def test_a_folded_onnx_file_gets_a_warning(tmp_path, caplog, settings, sign):
    module, images, _ = cnn()
    torch.onnx.export(module.eval(), (images,), tmp_path / "net.onnx", verbose=False, **settings)
    trainer_of(tmp_path / "net.onnx")
    warnings = [text for text in caplog.messages if "Give Trainer the module itself" in text]
    assert [sign in text for text in warnings] == ([True] if sign else [])
