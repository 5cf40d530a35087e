"""A generator whose matrices are held in 4 bits."""

import numpy as np
import torch

import ipu_bridge
from tests.generation.models import tiny_llama


def test_weights_that_lie_on_the_levels_generate_the_same_tokens():
    model = tiny_llama(hidden_size=64, num_hidden_layers=1, tie_word_embeddings=True)
    matrices = [weight.data for weight in model.parameters() if weight.ndim == 2]
    for matrix in matrices:
        matrix.copy_(torch.randint_like(matrix, -8, 8) / -16)
        matrix[:, ::16] = 0.5
    prompt = torch.tensor([[3, 9, 4]])
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    with ipu_bridge.Generator(model, 16, weights="int4", device="simulator") as generator:
        got = generator.generate(prompt, max_new_tokens=8, do_sample=False)
        (variant,) = next(iter(generator._engine.compiled.executable.entries.values())).variants
    np.testing.assert_array_equal(got, expected)
    assert variant.report.ipus[0].weight_bytes < sum(matrix.numel() for matrix in matrices)
