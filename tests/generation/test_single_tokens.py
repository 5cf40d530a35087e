"""The graph for chunks of one token gives transformers' logits, from the same weights and cache."""

import numpy as np
import pytest
import torch

from ipu_bridge.dialect.first_position import first_position_only
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.values import dims
from ipu_bridge.generation.decoder import Chunks, Sizes
from tests.generation.models import tiny_llama
from tests.generation.test_families import decoder_of, prompts_of
from tests.support import assert_close


def product_elements(model):
    return sum(np.prod(dims(n.outputs[0])) for n in model.graph if n.op_type in MATRIX_PRODUCTS)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_single_tokens_and_chunks_take_turns(precision, tolerance):
    model, texts = tiny_llama(num_hidden_layers=1), np.array(prompts_of(12, 12), np.int32)
    decoder = decoder_of(model, Sizes(2, 4, 16), precision=precision)
    wanted = model(torch.tensor(texts)).logits.detach().numpy()
    starts = np.zeros(2, np.int32)
    for counts in ([3, 1], [1, 1], [1, 1], [1, 4], [1, 1]):
        tokens = np.stack([text[at : at + 4] for text, at in zip(texts, starts, strict=True)])
        lasts = np.array(counts, np.int32) - 1
        logits = decoder.logits(Chunks(tokens, starts, lasts))
        assert_close(logits, wanted[[0, 1], starts + lasts], tolerance)
        starts = starts + lasts + 1
    (segment,) = decoder.variant.device_segments
    narrow = first_position_only(segment.model, segment.streamed_inputs[0], axis=1)
    assert product_elements(narrow) < product_elements(segment.model) / 3
