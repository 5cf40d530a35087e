import copy

import pytest
import torch

from ipu_bridge.compat import poptorch


class Net(torch.nn.Module):
    def __init__(self, ipus=(None, None)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(4, 64), torch.nn.Linear(64, 2)
        self.ipus = ipus

    def forward(self, x):
        x = self.first(x)
        with poptorch.Block("gate", self.ipus[0]):
            x = x.tanh()
        with poptorch.Block("head", self.ipus[1]):
            return poptorch.identity_loss(self.last(x).sin(), "sum")


X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def ipus_of(model, *op_types):
    (group,) = model._compiled.engine.runner._groups.values()
    (variant,) = group.variants.values()
    placed = {
        node.op_type: node.attributes.get_int("__ipu_number", 0) for node in variant.device_nodes
    }
    return [placed[op_type] for op_type in op_types]


def options_with(strategy):
    return poptorch.Options().setExecutionStrategy(strategy)


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
@pytest.mark.parametrize(
    ("ipus", "strategy", "expected"),
    [
        ((0, 1), poptorch.PipelinedExecution(), [0, 1]),
        ((1, 1), poptorch.ShardedExecution(), [1, 1]),
        ((None, None), poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement), [1, 2]),
        ((0, 0), poptorch.ShardedExecution("gate", poptorch.Stage("head").ipu(1)), [0, 1]),
    ],
)
def test_blocks_run_on_their_ipus(wrap, ipus, strategy, expected):
    net = Net(ipus)
    loss = net(X)
    model = wrap(net, options_with(strategy))
    torch.testing.assert_close(model(X), loss)
    assert ipus_of(model, "Tanh", "Sin") == expected


def test_begin_block_is_copied_with_its_module_until_it_is_removed():
    net = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 4), torch.nn.Sigmoid())
    poptorch.BeginBlock(net[2], ipu_id=1)
    copied = copy.deepcopy(net)
    poptorch.removeBlocks(net)
    for module, expected in ((copied, [0, 1]), (net, [0, 0])):
        model = poptorch.inferenceModel(module)
        torch.testing.assert_close(model(X), net(X))
        assert ipus_of(model, "Tanh", "Sigmoid") == expected


def test_blocks_that_return_to_an_ipu_are_left_to_the_planner(caplog):
    net = Net((1, 0))
    torch.testing.assert_close(poptorch.inferenceModel(net)(X), net(X))
    assert "[0, 1, 0]" in caplog.text


def test_a_block_that_compiles_to_nothing_is_left_to_the_planner(caplog):
    net = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout()).eval()
    poptorch.BeginBlock(net[1], ipu_id=1)
    torch.testing.assert_close(poptorch.inferenceModel(net)(X), X.tanh())
    assert "cannot begin an IPU" in caplog.text


@pytest.mark.parametrize(
    ("strategy", "message"),
    [(poptorch.ShardedExecution("gate"), "Unknown Block 'head'"), (None, "no IPU was specified")],
)
def test_every_block_needs_a_stage(strategy, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(Net(), strategy and options_with(strategy))(X)
