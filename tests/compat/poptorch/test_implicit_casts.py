"""Types that PopTorch mixes, against torch with the casts written out."""

import copy

import torch
from torch.nn import functional
from torch.testing import assert_close

from ipu_bridge.compat import poptorch


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 2))

    def forward(self, x, labels):
        logits = x @ self.weight + torch.einsum("bi,io->bo", x, self.weight)
        logits = logits + functional.one_hot(labels, 2)
        return logits, functional.cross_entropy(logits, labels)


def test_int32_labels_and_half_operands_are_widened():
    torch.manual_seed(0)
    model, x, labels = Mixed(), torch.randn(4, 3).half(), torch.randint(2, (4,))
    logits, loss = model(x.float(), labels)
    updated = model.weight - 0.01 * torch.autograd.grad(loss, model.weight)[0]

    assert_close(poptorch.inferenceModel(model)(x, labels.int()), (logits, loss))
    assert_close(poptorch.trainingModel(model)(x, labels.int()), (logits, loss))
    assert_close(model.weight, updated)


class Normalized(torch.nn.Sequential):
    def forward(self, x, labels):
        return functional.cross_entropy(super().forward(x), labels)


def test_a_half_model_with_norms_takes_float32_inputs():
    torch.manual_seed(0)
    model = Normalized(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)).half()
    reference, x, labels = copy.deepcopy(model).float(), torch.randn(8, 3), torch.randint(4, (8,))
    loss = reference(x, labels)
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()

    wrapped = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))

    assert_close(wrapped(x, labels), loss, atol=2e-3, rtol=0)
    assert_close(model.state_dict(), reference.half().state_dict(), atol=2e-3, rtol=0)
