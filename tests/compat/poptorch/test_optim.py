"""poptorch.optim's classes give a trainer the update that they make on the CPU."""

import copy
import pickle

import numpy as np
import pytest
import torch

import ipu_bridge
from ipu_bridge.compat.poptorch import optim


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "max_grad_norm": 0.1}),
        (optim.Adam, {"betas": (0.8, 0.9), "eps": None}),
        (optim.AdamW, {"accum_type": torch.half}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True, "alpha": 0.9}),
        (optim.LAMB, {"max_weight_norm": 0.5}),
        (optim.LAMB, {"bias_correction": False}),
    ],
)
def test_the_device_follows_the_step_on_the_cpu(kind, settings):
    torch.manual_seed(0)
    module, x, y = torch.nn.Linear(3, 2), torch.randn(4, 3), torch.randn(4, 2)
    twin = copy.deepcopy(module)
    ours, eager = (kind(m.parameters(), 0.05, weight_decay=0.1, **settings) for m in (module, twin))
    with ipu_bridge.Trainer(module, loss="mse", optimizer=ours, example_inputs=x) as trainer:
        for _ in range(4):
            trainer.step(x.numpy(), y.numpy())
            eager.zero_grad()
            torch.nn.functional.mse_loss(twin(x), y).backward()
            torch.nn.utils.clip_grad_norm_(twin.parameters(), settings.get("max_grad_norm", 1e9))
            eager.step()
        for name, weight in twin.state_dict().items():
            np.testing.assert_allclose(trainer.weights[name], weight, atol=1e-5)


def test_given_settings_are_variable_and_survive_pickling():
    made = optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1, momentum=0.0, loss_scaling=8.0)
    made.variable_attrs.markAsConstant("lr")
    optimizer = pickle.loads(pickle.dumps(made))
    names = ["lr", "momentum", "dampening", "loss_scaling"]
    assert list(map(optimizer.variable_attrs.isConstant, names)) == [True, False, True, False]
    assert optimizer.loss_scaling == 8.0
    with pytest.raises(AssertionError, match="Unknown attribute"):
        optimizer.variable_attrs.markAsVariable("rate")


def test_the_state_of_a_torch_optimizer_is_refused():
    weights = list(torch.nn.Linear(1, 1).parameters())
    optimizer = optim.Adam(weights, lr=0.5)
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(torch.optim.Adam(weights).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
