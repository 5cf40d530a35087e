"""Torch modules to train, each with a batch, and eager torch's training as the reference."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import ipu_bridge


def cnn(width=8, size=8, rows=8):
    module = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.GroupNorm(4, 2 * width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, 4),
    )
    return module, torch.randn(rows, 3, size, size), torch.randint(4, (rows,))


class LstmClassifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(50, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 4)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


def lstm(width=8, length=6, rows=8):
    tokens = torch.randint(50, (rows, length))
    tokens[::2, :2] = 0
    return LstmClassifier(width), tokens, torch.randint(4, (rows,))


def bert(width=16, length=8, rows=4):
    import transformers

    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=4 * width,
        max_position_embeddings=length,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        num_labels=4,
    )
    tokens = torch.randint(1, 50, (rows, length))
    tokens[::2, -2:] = 0
    inputs = (tokens, (tokens > 0).long())
    return transformers.BertForSequenceClassification(config), inputs, torch.randint(4, (rows,))


NETS = {"cnn": cnn, "lstm": lstm, "bert": bert}


def eager_step(module, optimizer, inputs, labels=None):
    """Without labels, the module's first output is the loss."""
    optimizer.zero_grad()
    result = module(*inputs) if isinstance(inputs, tuple) else module(inputs)
    first = result if isinstance(result, torch.Tensor) else result[0]
    loss = first.mean() if labels is None else functional.cross_entropy(first, labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def check_training(module, inputs, steps=3, reference=None):
    """Train a module that returns its loss, and compare all that it holds with eager torch."""
    reference = reference or copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    trainer = ipu_bridge.Trainer(
        module, loss="output", optimizer=ipu_bridge.SGD(0.1), example_inputs=inputs
    )
    for _ in range(steps):
        expected = eager_step(reference, optimizer, inputs)
        np.testing.assert_allclose(trainer.step(inputs), expected, rtol=1e-4, atol=1e-5)
    trainer.write_back()
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    return trainer
