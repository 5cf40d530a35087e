"""Everyday torch programs train and evaluate as they do in eager torch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import ipu_bridge
from tests.training.test_torch_semantics import Net, trainer_of
from tests.training.torch_nets import check_training


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_evaluate_keeps_label_smoothing_and_distances():
    def compute(net, x):
        y = net.layer(x)
        loss = functional.cross_entropy(y, torch.arange(4), label_smoothing=0.002)
        return [loss, torch.cdist(y, y[:3]), torch.cdist(y, x, p=1), y.amax()]

    net, x = Net(compute, layer=nn.Linear(4, 4)), torch.randn(4, 4)
    trainer = check_training(net, x)
    assert trainer.evaluate(x) == pytest.approx(net(x).item(), rel=2e-6)


def test_a_transformer_takes_a_causal_mask():
    def compute(net, x):
        mask = nn.Transformer.generate_square_subsequent_mask(3)
        return net.transformer(x, x, src_mask=mask, tgt_mask=mask)

    transformer = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)
    check_training(Net(compute, transformer=transformer), torch.randn(2, 3, 4))


def test_a_weight_on_the_bound_of_a_clamp_is_trained():
    def compute(net, x):
        y = net.weight
        clamped = [y.clamp(0, 1), y.clip(min=0), y.clamp_max(1), (y * 1).clamp_(max=1)]
        return [x * z for z in (*clamped, torch.clamp(y, net.low, torch.ones(4)))]

    weight, low = nn.Parameter(torch.tensor([0.0, 1, -1, 2])), nn.Parameter(torch.zeros(4))
    check_training(Net(compute, weight=weight, low=low), torch.randn(3, 4))


def test_a_language_model_trains_without_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(20, (2, 5))
    batch, reference = {"input_ids": tokens, "labels": tokens}, copy.deepcopy(model)
    trainer, optimizer = trainer_of(model, batch), torch.optim.SGD(reference.parameters(), 0.1)
    loss = reference(**batch).loss
    loss.backward()
    optimizer.step()
    assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.evaluate(batch) == pytest.approx(reference(**batch).loss.item(), rel=1e-5)
    assert model.config.use_cache


def test_later_changes_to_the_module_are_warned_of_once(caplog):
    net, x = Net(lambda net, x: net.layer(x), layer=nn.Linear(4, 4)), torch.randn(2, 4)
    trainer = trainer_of(net, x)

    def warnings_of_a_step():
        caplog.clear()
        trainer.step(x)
        return [line.partition(" changed")[0] for line in caplog.messages if " changed" in line]

    assert warnings_of_a_step() == []
    trainer.write_back()
    net.eval().train().load_state_dict(copy.deepcopy(net.state_dict()))
    assert warnings_of_a_step() == []
    net.layer.eval().bias.requires_grad_(False)
    net.layer.load_state_dict(nn.Linear(4, 4).state_dict())
    assert warnings_of_a_step() == [
        "The train() or eval() mode of layer",
        "The requires_grad of layer.bias",
        "The value of layer.weight",
    ]
    assert warnings_of_a_step() == []


def test_gradients_are_clipped_under_a_torch_optimizer():
    net, x = Net(lambda net, x: net.layer(x), layer=nn.Linear(4, 4)), torch.randn(2, 4)
    reference = copy.deepcopy(net)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (net, reference))
    trainer = ipu_bridge.Trainer(
        net, loss="output", optimizer=ours, max_grad_norm=0.1, example_inputs=x
    )
    for _ in range(3):
        trainer.step(x)
        theirs.zero_grad()
        reference(x).backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.1) > 0.1
        theirs.step()
    trainer.write_back()
    torch.testing.assert_close(net.state_dict(), reference.state_dict())


def test_a_class_axis_in_doubt_is_warned_of(caplog):
    trainer = ipu_bridge.Trainer(
        nn.Conv1d(1, 3, 1),
        loss="cross_entropy",
        optimizer=ipu_bridge.SGD(0.1),
        example_inputs=torch.randn(2, 1, 3),
    )
    assert "movedim" in caplog.text
    with pytest.raises(ipu_bridge.InputError, match="last axis"):
        trainer.step(torch.randn(2, 1, 3), torch.zeros(2, 5, dtype=torch.long))


def test_a_compiled_module_is_refused_by_name():
    with pytest.raises(ipu_bridge.CompileError, match=r"went through torch\.compile"):
        trainer_of(torch.compile(nn.Linear(4, 1), backend="eager"), torch.randn(2, 4))


def test_attention_trains_its_mask():
    def compute(net, x):
        heads = net.layer(x).view(2, 3, 2, 2).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=net.bias * 2)
        return mixed.transpose(1, 2).contiguous().view(2, 3, 4)

    net = Net(compute, layer=nn.Linear(4, 4), bias=nn.Parameter(torch.randn(1, 2, 3, 3)))
    check_training(net, torch.randn(2, 3, 4))


def test_the_scheduler_of_a_later_phase_resumes_at_its_own_step(tmp_path):
    net, x = Net(lambda net, x: net.layer(x), layer=nn.Linear(4, 4)), torch.randn(2, 4)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    net(x).backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    trainer = ipu_bridge.Trainer(
        net, loss="output", optimizer=optimizer, scheduler=scheduler, example_inputs=x
    )
    trainer.step(x)
    trainer.save_checkpoint(tmp_path / "phase.npz")
    trainer.load_checkpoint(tmp_path / "phase.npz")
    assert scheduler.get_last_lr() == [0.05]


def test_padding_in_a_models_own_loss_is_warned_of_and_can_be_ignored(caplog):
    class Tagger(nn.Embedding):
        def forward(self, x, labels):
            return functional.cross_entropy(super().forward(x).transpose(1, 2), labels)

    net, batch = Tagger(5, 5), (torch.randint(5, (2, 3)), torch.randint(5, (2, 3)))
    trainer = trainer_of(net, batch, buckets={1: [4]}, pad_values={"labels": -100})
    assert trainer.step(batch) == pytest.approx(net(*batch).item(), rel=1e-5)
    assert "pad_values" not in caplog.text
    trainer_of(net, batch, buckets={1: [4]})
    assert "pad_values" in caplog.text
