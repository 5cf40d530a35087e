"""A decoder's step as PopART is given it: what it holds, and what crosses to the host."""

import functools

import numpy as np
import pytest
import torch

from ipu_bridge.base.options import Options
from ipu_bridge.generation.building import build_generator
from ipu_bridge.generation.decoder import Chunks, Decoder, Sizes
from ipu_bridge.runtime import devices
from tests.generation.models import tiny_llama
from tests.popart_double.backend import Device
from tests.support import assert_close

pytestmark = pytest.mark.own_device
CHUNK, LENGTH = 4, 16
VOCABULARY_SIZE = 320  # torch's exporter makes a transposed copy of a smaller table
CASES = [
    pytest.param(2, Options(num_ipus=2), 1e-4, id="sharded"),
    pytest.param(1, Options(), 1e-4, id="one row", marks=pytest.mark.slow),
    pytest.param(3, Options(precision="fp16"), 3e-2, id="half", marks=pytest.mark.slow),
]


@functools.cache
def model():
    return tiny_llama(tie_word_embeddings=True, vocab_size=VOCABULARY_SIZE)


def reference(tokens):
    with torch.no_grad():
        return model()(torch.from_numpy(tokens).long()).logits[:, -1].numpy()


@pytest.mark.parametrize(("rows", "options", "tolerance"), CASES)
def test_a_step_keeps_its_weights_and_its_cache_on_the_device(rows, options, tolerance, machine):
    machine.devices += [Device(1), Device(2)]
    compiled = build_generator(model(), Sizes(rows, CHUNK, LENGTH), options, {})
    decoder = Decoder(compiled.executable, compiled.sizes, devices.choose("ipu"))
    tokens = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(rows, LENGTH), dtype=np.int32)

    def chunks(start):
        starts, lasts = (np.full(rows, n, np.int32) for n in (start, CHUNK - 1))
        return Chunks(tokens[:, start : start + CHUNK].copy(), starts, lasts)

    starts = range(0, LENGTH - CHUNK, CHUNK)
    for start in starts:
        logits, ids = decoder.candidates(chunks(start))
        expected = reference(tokens[:, : start + CHUNK])
        assert_close(logits.astype(np.float32), np.take_along_axis(expected, ids, 1), tolerance)
        assert_close(logits.max(1).astype(np.float32), expected.max(1), tolerance)
    (session,) = machine.sessions
    assert session.streamed_bytes < 1000 * rows * len(starts)
    assert session.calls.count("weights_from_host") == 1
    assert "weights_to_host" not in session.calls

    operators = [node.op_type for node in session.proto.graph.node]
    assert operators.count("ScatterReduce") == len(compiled.executable.variables)
    assert "TopK" in operators
    assert "Sort" not in operators

    constants = [n.attribute[0].t for n in session.proto.graph.node if n.op_type == "Constant"]
    held = sum(np.prod(tensor.dims) for tensor in constants)
    # The norms' weights are ones, which lowering drops.
    matrices = sum(weight.numel() for weight in model().parameters() if weight.ndim > 1)
    assert 1 <= held / matrices < 1.1
    graph = decoder.variant.device_segments[0].model.graph
    shape = model().lm_head.weight.shape
    (table,) = (v for v in graph.initializers.values() if sorted(v.shape) == sorted(shape))
    assert sorted(node.op_type for node in table.consumers()) == ["Gather", "Gemm"]
    assert len({node.attributes.get_int("__ipu_number") for node in table.consumers()}) == 1
    assert not session.options["enableConstantFoldingOfMultipleConsumers"]
    assert session.patterns == {"TiedGather": True}

    # The graph with all the logits takes the cache over.
    everything = decoder.logits(chunks(LENGTH - CHUNK))
    assert_close(everything.astype(np.float32), reference(tokens), tolerance)
