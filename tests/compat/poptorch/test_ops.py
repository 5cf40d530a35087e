import logging

import pytest
import torch

from ipu_bridge.compat import poptorch


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Recurrence(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, x):
        (y,) = poptorch.for_loop(3, lambda h: self.layer(h.add_(1)).tanh(), [x])
        return poptorch.identity_loss(y * x, "sum")


def wrapped(function, options=None):
    return poptorch.inferenceModel(Function(function), options)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_loop_works_on_copies_and_can_be_trained():
    torch.manual_seed(0)
    model, x = Recurrence(), random(2, 3)
    h = x
    for _ in range(3):
        h = model.layer(h + 1).tanh()
    expected = (h * x).sum()
    weight = model.layer.weight - 0.1 * torch.autograd.grad(expected, model.layer.weight)[0]
    trained = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(trained(x), expected)
    trained.copyWeightsToHost()
    torch.testing.assert_close(model.layer.weight, weight)


def test_a_branch_is_chosen_at_run_time_and_the_other_leaves_no_trace():
    def choose(flag, x):
        return poptorch.cond(flag, lambda y: y.mul_(2), [x], lambda: x.log(), [])[0] + x

    model, x = wrapped(choose), random(4)
    torch.testing.assert_close(model(torch.tensor([True]), x), 3 * x)
    torch.testing.assert_close(model(torch.tensor([False]), x.abs()), x.abs().log() + x.abs())


@pytest.mark.parametrize(
    ("body", "message"),
    [(lambda x: x[:2].add_(1), "in place"), (lambda x: x[:1], "alike")],
)
def test_branches_that_cannot_both_run_are_refused(body, message):
    model = wrapped(lambda flag, x: poptorch.cond(flag, lambda: body(x), [], lambda: x[:2], []))
    with pytest.raises(poptorch.Error, match=message):
        model(torch.tensor([True]), random(4))


def test_slices_follow_their_start_at_run_time():
    def both(x, new, start):
        part = poptorch.dynamic_slice(x, 1, start, 4, 2)
        return part, poptorch.dynamic_update(x, new, -1, start, 3)

    model, x, new = wrapped(both), random(2, 7), random(2, 3)
    for start in (3, 0):
        part, updated = model(x, new, torch.tensor([start]))
        torch.testing.assert_close(part, x[:, start : start + 4 : 2])
        torch.testing.assert_close(updated, torch.cat([x[:, :start], new, x[:, start + 3 :]], 1))


def test_hints_change_no_result_and_are_logged_once(caplog):
    def hinted(x, w):
        (x,) = poptorch.set_overlap_for_input([x], poptorch.OverlapMode.OverlapAccumulationLoop)
        with poptorch.NameScope("product"), poptorch.MultiConv().cycleBackOff(0.1):
            y = poptorch.serializedMatMul(x, w, poptorch.MatMulSerializationMode.ReducingDim, 2)
        y, x = poptorch.recomputationCheckpoint(poptorch.set_available_memory(y, 0.2), x)
        return poptorch.nop(y) + x

    x, w = random(2, 4), random(4, 4)
    with caplog.at_level(logging.INFO, "ipu_bridge"):
        torch.testing.assert_close(wrapped(hinted)(x, w), x @ w + x)
    assert caplog.text.count("serializedMatMul") == 1


def test_a_tensor_is_printed_for_each_micro_batch(capsys):
    def printing(x):
        return poptorch.ipu_print_tensor(x + 1, "sum", digits=2, float_format="fixed").mul_(2)

    model = wrapped(printing, poptorch.Options().deviceIterations(2))
    x = torch.arange(4.0)
    torch.testing.assert_close(model(x), 2 * (x + 1))
    assert capsys.readouterr().err.endswith("sum: (1.0, 2.0)\nsum: (3.0, 4.0)\n")


def test_a_layer_computes_in_the_type_of_its_input():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(4, 3), random(2, 4).half()
    result = poptorch.inferenceModel(layer)(x)
    torch.testing.assert_close(result, layer.half()(x), rtol=2e-3, atol=2e-3)
