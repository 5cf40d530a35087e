"""Updates follow torch.optim. The model is ONNX beside a twin in torch, to spare the export."""

import copy
import warnings

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import OptionError, Trainer
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.source import Provider
from tests.popart_double.backend import Device
from tests.support import normal, parse

torch = pytest.importorskip("torch")
optim, schedulers = torch.optim, torch.optim.lr_scheduler
STEPS = 12


class Twin(Provider):
    def __init__(self):
        shapes = {"w": (4, 6), "b": (6,), "v": (6, 3)}
        self.tensors = {n: torch.tensor(normal(*s), requires_grad=True) for n, s in shapes.items()}
        self.w, self.b, self.v = self.all = list(self.tensors.values())

    def _as_source(self, example_inputs, input_shapes):
        text = "g (float[N, 4] x) => (y) { a = Gemm(x, w, b) h = Tanh(a) y = MatMul(h, v) }"
        source = open_source(parse(text, **self.weights()), None, None, None, True)
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        source.names_of = lambda tensors: [names[id(tensor)] for tensor in tensors]
        source.write_back = self.write_back
        return source

    def write_back(self, weights, target):
        for name, weight in weights.items():
            self.tensors[name].data = torch.tensor(weight)

    def weights(self):
        return {name: tensor.detach().numpy().copy() for name, tensor in self.tensors.items()}

    def step(self, optimizer, step):
        x, y = map(torch.tensor, batch(step))
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(torch.tanh(x @ self.w + self.b) @ self.v, y)
        loss.backward()
        optimizer.step()
        return loss.item()


def batch(step):
    return normal(8, 4, seed=step), normal(8, 3, seed=100 + step)


def trainer_of(twin, optimizer, **options):
    return Trainer(twin, loss="mse", optimizer=optimizer, **options)


def assert_same_weights(found, twin):
    for name, weight in found.items():
        np.testing.assert_allclose(weight, twin.weights()[name], rtol=0, atol=1e-5, err_msg=name)


def assert_follows_torch(make, schedule=None, ours=None, **options):
    """`schedule` gives, for an optimizer, what to call after each of its steps."""
    twin, reference = Twin(), Twin()
    optimizers = [make(twin), make(reference)]
    after_step = [schedule(optimizer) for optimizer in optimizers if schedule]
    trainer = trainer_of(twin, ours or optimizers[0], **options)
    for step in range(STEPS):
        expected = reference.step(optimizers[1], step)
        assert trainer.step(*batch(step)) == pytest.approx(expected, rel=1e-5)
        with warnings.catch_warnings(action="error"):
            for call in after_step:
                call()
    assert_same_weights(trainer.weights, reference)
    return trainer


KINDS = {
    "sgd": lambda p: optim.SGD(p, 0.05, dampening=0.5, weight_decay=0.1),
    "dampened": lambda p: optim.SGD(p, 0.05, momentum=0.8, dampening=0.3, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.02, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, torch.tensor(0.02), (0.8, 0.9), 1e-3, weight_decay=0.1),
    "decoupled": lambda p: optim.Adam(p, 0.02, weight_decay=0.3, decoupled_weight_decay=True),
    "adamw": lambda p: optim.AdamW(p, 0.02),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, weight_decay=0.1),
    "rmsprop momentum": lambda p: optim.RMSprop(p, 0.01, 0.9, momentum=0.5),
    "centered": lambda p: optim.RMSprop(p, 0.01, 0.9, centered=True),
    "centered momentum": lambda p: optim.RMSprop(p, 0.01, 0.9, 1e-3, 0.1, 0.5, centered=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_groups_with_their_own_settings(kind):
    def make(twin):
        own = {"params": [twin.b], "lr": 0.003, "weight_decay": 0}
        return KINDS[kind]([{"params": [twin.w, twin.v]}, own])

    assert_follows_torch(make)


@pytest.mark.parametrize("kind", ["dampened", "rmsprop momentum"])
def test_a_group_without_momentum_beside_one_with(kind):
    assert_follows_torch(
        lambda t: KINDS[kind]([{"params": [t.b], "momentum": 0}, {"params": [t.w, t.v]}])
    )


def test_our_rmsprop_is_torchs():
    ours = ipu_bridge.RMSprop(0.01, 0.9, 1e-3, 0.5, True, weight_decay=0.1)
    assert_follows_torch(lambda twin: KINDS["centered momentum"](twin.all), ours=ours)


@pytest.mark.parametrize("kind", ["dampened", "nesterov", "adamw", "centered momentum"])
def test_a_scheduler_changes_rate_and_momentum_without_a_warning(kind):
    assert_follows_torch(
        lambda twin: KINDS[kind](twin.all),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1).step,
    )


@pytest.mark.parametrize("kind", ["dampened", "adamw", "centered momentum"])
def test_scheduled_groups_on_the_double(kind, machine):
    machine.devices.append(Device(1))
    assert_follows_torch(
        lambda t: KINDS[kind]([{"params": [t.w, t.v]}, {"params": [t.b], "weight_decay": 0}]),
        lambda optimizer: schedulers.OneCycleLR(optimizer, [0.02, 0.01], STEPS + 1).step,
        device="ipu",
        gradient_accumulation=2,
    ).close()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("kind", ["dampened", "adam", "adamw", "centered"])
def test_any_number_may_change_even_from_zero(kind, accumulation):
    def make(twin):
        own = {"params": [twin.w, twin.b], "weight_decay": 0, "dampening": 0}
        return KINDS[kind]([own, {"params": [twin.v]}])

    def schedule(optimizer):
        def change():
            group = optimizer.param_groups[0]
            group["weight_decay"] = 0 if group["weight_decay"] else 0.2
            group["dampening"] += 0.05
            group.update(eps=1e-2, betas=(0.5, 0.7), alpha=0.8)

        return change

    assert_follows_torch(make, schedule, gradient_accumulation=accumulation)


def test_decay_may_begin_later_in_half_precision():
    twin = Twin()
    optimizer = optim.SGD(twin.all, 0.0)
    trainer = trainer_of(twin, optimizer, precision="fp16")
    trainer.step(*batch(0))
    optimizer.param_groups[0].update(lr=1e-8, weight_decay=5e7)
    trainer.step(*batch(1))
    np.testing.assert_allclose(trainer.weights["w"], twin.weights()["w"] / 2, atol=1e-6)


def test_a_parameter_in_no_group_is_frozen():
    assert set(assert_follows_torch(lambda t: optim.AdamW([t.w, t.v], 0.02)).weights) == {"w", "v"}


@pytest.mark.parametrize("kind", KINDS)
def test_state_goes_from_torch_to_the_trainer_and_back(kind):
    twin, reference = Twin(), Twin()
    first, second, theirs = (KINDS[kind](t.all) for t in (twin, twin, reference))
    for step in range(9):
        reference.step(theirs, step)
    for step in range(3):
        twin.step(first, step)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    trainer = trainer_of(twin, second)
    for step in range(3, 6):
        trainer.step(*batch(step))
    trainer.write_back()
    for step in range(6, 9):
        twin.step(second, step)
    assert_same_weights(twin.weights(), reference)
    torch.testing.assert_close(second.state_dict()["state"], theirs.state_dict()["state"])


def test_an_optimizer_may_describe_itself_and_raise_its_momentum_from_zero():
    class Described(optim.SGD):
        _ipu_bridge_keeps_velocity = True

        def _ipu_bridge_settings(self, group):
            return ipu_bridge.SGD(group["lr"], group["momentum"], dampening=0.5)

    twin = Twin()
    optimizer = Described(twin.all, 0.1)
    trainer, start = trainer_of(twin, optimizer), twin.weights()["w"]
    trainer.step(*batch(0))
    twin.step(optim.SGD(twin.all, 0.05), 0)
    assert_same_weights(trainer.weights, twin)
    optimizer.param_groups[0]["momentum"] = 0.9
    trainer.step(*batch(1))
    carried = 0.9 * (twin.weights()["w"] - start)
    twin.step(optim.SGD(twin.all, 0.05), 1)
    np.testing.assert_allclose(trainer.weights["w"], twin.weights()["w"] + carried, atol=1e-6)


class Renamed(optim.AdamW):
    pass


class OwnStep(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        pass


def test_a_subclass_that_keeps_torchs_step_is_taken():
    assert_follows_torch(lambda twin: Renamed(twin.all, 0.02))


def with_hook(twin):
    optimizer = optim.SGD(twin.all)
    optimizer.register_step_post_hook(print)
    return optimizer


def with_uneven_steps(twin):
    optimizer = optim.Adam(twin.all)
    twin.step(optimizer, 0)
    optimizer.state[twin.b]["step"] += 1
    return optimizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda t: optim.Adam(t.all, amsgrad=True), "amsgrad"),
        (lambda t: optim.SGD([{"params": t.w}, {"params": t.v, "maximize": True}]), "maximize"),
        (lambda t: optim.Adagrad(t.all), "got Adagrad"),
        (lambda t: optim.RAdam(t.all), "got RAdam"),
        (lambda t: OwnStep(t.all), "OwnStep has a step of its own"),
        (with_hook, "step hook"),
        (with_uneven_steps, "2 steps for 'b'"),
        (lambda t: optim.RMSprop([{"params": t.w}, {"params": t.v, "centered": True}]), "centered"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(make, cause):
    twin = Twin()
    with pytest.raises(OptionError, match=cause):
        trainer_of(twin, make(twin))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda o, t: o.param_groups[0].update(momentum=0.9), "rose from 0"),
        (lambda o, t: o.param_groups[0].update(maximize=True), "maximize"),
        (lambda o, t: o.param_groups[0].update(lr=-1), "learning_rate"),
        (lambda o, t: o.add_param_group({"params": t.b}), "same parameters"),
        (lambda o, t: o.load_state_dict(o.state_dict()), "state was replaced"),
    ],
)
def test_a_change_that_cannot_be_followed_stops_the_step(change, cause):
    twin = Twin()
    optimizer = optim.SGD([twin.w, twin.v])
    trainer = trainer_of(twin, optimizer)
    trainer.step(*batch(0))
    change(optimizer, twin)
    with pytest.raises(OptionError, match=cause):
        trainer.step(*batch(1))
    assert trainer.steps == 1


def test_dampening_is_refused_where_the_first_update_cannot_go_without():
    twin = Twin()
    with pytest.raises(OptionError, match="dampening"):
        trainer_of(twin, KINDS["dampened"](twin.all), batches_per_step=2).step(*batch(0))


@pytest.mark.filterwarnings("error")
def test_three_moments_and_a_scheduler_resume_from_a_checkpoint(tmp_path):
    def made():
        twin = Twin()
        optimizer = KINDS["centered momentum"](twin.all)
        return trainer_of(twin, optimizer, scheduler=schedulers.StepLR(optimizer, 1, 0.7))

    whole, resumed = made(), made()
    for step in range(3):
        whole.step(*batch(step))
    whole.save_checkpoint(tmp_path / "state.npz")
    resumed.load_checkpoint(tmp_path / "state.npz")
    for step in range(3, 6):
        assert resumed.step(*batch(step)) == whole.step(*batch(step))


def test_weights_without_state_beside_others_get_a_warning(caplog):
    twin = Twin()
    optimizer = optim.Adam([twin.w, twin.v])
    twin.step(optimizer, 0)
    optimizer.add_param_group({"params": twin.b})
    trainer_of(twin, optimizer)
    assert "no optimizer state, though others do: b." in caplog.text


def test_a_module_with_tied_weights_and_a_layer_in_no_group():
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(torch.nn.Linear(4, width) for width in (4, 4, 4, 3)))
    module[1].weight = module[0].weight
    reference = copy.deepcopy(module)
    ours, theirs = (
        optim.AdamW([{"params": m[:2].parameters()}, {"params": m[3].parameters(), "lr": 0.05}])
        for m in (module, reference)
    )
    trainer = Trainer(module, example_inputs=batch(0)[0], loss="mse", optimizer=ours)
    for step in range(5):
        x, y = map(torch.tensor, batch(step))
        trainer.step(x, y)
        theirs.zero_grad()
        torch.nn.functional.mse_loss(reference(x), y).backward()
        theirs.step()
    trainer.write_back()
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_a_torch_optimizer_needs_its_module():
    model = parse("g (float[N, 4] x) => (y) { y = MatMul(x, w) }", w=normal(4, 3))
    with pytest.raises(OptionError, match="torch module"):
        trainer_of(model, optim.SGD(Twin().all))
