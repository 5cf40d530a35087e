"""What the optimizer and the kind of call add to a training step's estimates."""

import pytest

from ipu_bridge import Trainer
from ipu_bridge.autodiff.optimizers import LAMB, SGD, AdamW, RMSprop
from ipu_bridge.planner import targets
from tests.support import normal, parse

LAYERS, WEIGHT_BYTES = 8, 512 * 512 * 4
SIZE = LAYERS * WEIGHT_BYTES
MODEL = parse(
    "g (float[4, 512] h0) => (h8) { "
    + " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(LAYERS))
    + "}",
    **{f"w{i}": normal(512, 512, seed=i) for i in range(LAYERS)},
)


def report(optimizer=None, **options):
    optimizer = optimizer or AdamW()
    return Trainer(MODEL, loss="output", optimizer=optimizer, num_ipus=1, **options).report()


@pytest.mark.parametrize("replicas", [1, 2])
def test_offloaded_state_leaves_the_tiles_and_is_streamed_by_every_replica(replicas):
    options = {"gradient_accumulation": 4, "replicas": replicas}
    on, off = report(**options), report(offload_optimizer_state=True, **options)
    assert (on.ipus[0].optimizer_bytes, off.ipus[0].optimizer_bytes) == (3 * SIZE, SIZE)
    assert 2 * (SIZE - WEIGHT_BYTES) <= on.memory_bytes - off.memory_bytes <= 2 * SIZE
    rate = targets.TARGETS["mk2"].host_bytes_per_second
    assert off.device_s - on.device_s >= 2 * 2 * SIZE / rate


def test_without_accumulation_all_the_state_returns_for_the_update():
    off = report(offload_optimizer_state=True)
    assert off.ipus[0].optimizer_bytes == 0
    assert 3 * SIZE < off.memory_bytes < report().memory_bytes


def test_offloading_is_advised_where_it_makes_the_model_fit(monkeypatch):
    on, off = (report(gradient_accumulation=4, offload_optimizer_state=x) for x in (False, True))
    limits = {
        (on.peak_tile_bytes + off.peak_tile_bytes) // 2: True,
        off.peak_tile_bytes // 2: False,
    }
    for limit, would_fit in limits.items():
        small = targets.TARGETS["mk2"]._replace(tile_bytes=limit)
        monkeypatch.setitem(targets.TARGETS, "mk2", small)
        full = report(gradient_accumulation=4)
        offloaded = report(gradient_accumulation=4, offload_optimizer_state=True)
        assert (full.fits, offloaded.fits) == (False, would_fit)
        assert full.offloaded_tile_bytes == offloaded.peak_tile_bytes
        tried = {tuple(remedy.arguments): remedy for remedy in full.remedies}
        assert tried["offload_optimizer_state",].fits == would_fit
        assert tried["offload_optimizer_state",].peak_tile_bytes == offloaded.peak_tile_bytes
        assert "offload" not in repr(offloaded)


def test_each_moment_and_lambs_norms_cost_time():
    optimizers = [SGD(), RMSprop(), AdamW(), RMSprop(momentum=0.9, centered=True)]
    reports = list(map(report, optimizers))
    assert [r.ipus[0].optimizer_bytes for r in reports] == [0, SIZE, 2 * SIZE, 3 * SIZE]
    assert reports[0].device_s < reports[1].device_s < reports[2].device_s < reports[3].device_s
    assert report(LAMB()).device_s > reports[2].device_s


def test_several_updates_share_one_calls_overhead():
    one, four = report(), report(batches_per_step=4)
    assert four.device_s == pytest.approx(4 * one.device_s)
    assert four.transfer_bytes == 4 * one.transfer_bytes
    assert one.throughput < four.throughput
    kept = report(batches_per_step=4, keep_gradients="w0")
    assert kept.transfer_bytes - four.transfer_bytes == 4 * WEIGHT_BYTES
