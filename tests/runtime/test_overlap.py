"""How graphs stream: from the planner's choice, through a file, to PopART's session."""

import json
import zipfile

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.planner.constants import fitted_constants
from ipu_bridge.planner.targets import TARGETS
from ipu_bridge.planner.transfers import Streams, host_seconds
from ipu_bridge.selftest import checks
from tests.popart_double.backend import Device
from tests.support import normal, parse

pytestmark = pytest.mark.own_device
W = normal(256, 256) / 16
BODY = "a = MatMul(x, w) b = Relu(a) y = MatMul(b, w)"
MODEL = parse(f"g (float[256, 256] x) => (y) {{ {BODY} }}", w=W)
X = normal(8 * 256, 256)
SERIAL = {"numIOTiles": 0}


@pytest.fixture
def pod(machine):
    machine.devices.append(Device(1))
    return machine


def report(source=MODEL, batches_per_step=8, **options):
    model = ipu_bridge.compile(
        source, device="simulator", batches_per_step=batches_per_step, **options
    )
    return model.report()


def assert_right(model):
    np.testing.assert_allclose(model(X), np.maximum(X @ W, 0) @ W, atol=1e-4)


@pytest.mark.parametrize("compute_s", [1e-6, 1e-4, 1e-2])
def test_overlapped_time_is_that_of_a_timeline(compute_s):
    """The link and the compute tiles each take one micro-batch at a time."""
    target, constants = TARGETS["mk2"], fitted_constants()._replace(call_seconds=0, phase=0)
    link_s, copy_s = 10**6 / target.host_bytes_per_second, 10**6 / (64 * 4) / target.hertz
    loaded = computed = 0.0
    for _ in range(10):
        loaded += link_s
        computed = max(loaded, computed) + compute_s
    host_s = host_seconds(Streams(10**6, 0), 10, 10 * compute_s, target, constants, 64)
    assert 10 * compute_s + host_s == pytest.approx(computed + 10 * copy_s)


def test_overlap_costs_cycles_and_memory_and_saves_time():
    overlapped, serial = report(), report(popart_options=SERIAL)
    assert overlapped.io_tiles >= 32 and not serial.io_tiles
    assert overlapped.latency_s < serial.latency_s
    assert overlapped.cycles > serial.cycles
    assert overlapped.peak_tile_bytes > serial.peak_tile_bytes
    assert f"{overlapped.io_tiles} I/O tiles" in str(overlapped)


LOOP = """g (float[256, 256] x) => (y) {
    n = Constant<value = int64 {40}>() go = Constant<value = bool {1}>()
    y = Loop(n, go, x)<body = b (int64 i, bool c, float[256, 256] h) => (bool d, k) {
        d = Identity(c) k = Tanh(h) }> }"""
STATEFUL = f"g (float[256, 256] x, float[1] s) => (y, t) {{ {BODY} t = Neg(s) }}"
LITTLE_TO_HIDE = "g (float[1, 256] x) => (y) { a = MatMul(x, w) y = MatMul(a, w) }"
TOO_MUCH_TO_HOLD = "g (float[4096, 1024] x) => (y) { y = Tanh(x) }"


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (MODEL, {"batches_per_step": 2}),
        (MODEL, {"num_ipus": 2}),
        (MODEL, {"popart_options": {"enableExplicitMainLoops": False}}),
        (MODEL, {"popart_options": {"numIOTiles": 33}}),
        (parse(LOOP), {}),
        (parse(STATEFUL, w=W), {"state": {"s": "t"}}),
        (parse(LITTLE_TO_HIDE, w=W), {}),
        (parse(TOO_MUCH_TO_HOLD), {}),
    ],
)
def test_what_does_not_overlap(source, options):
    assert report(source, **options).io_tiles == 0


def test_overlap_never_costs_the_fit(monkeypatch):
    serial = report(popart_options=SERIAL)
    just_enough = serial.peak_tile_bytes
    monkeypatch.setattr(type(serial), "fits", property(lambda r: r.peak_tile_bytes <= just_enough))
    assert report().io_tiles == 0


def test_the_session_overlaps_after_saving_and_loading(pod, tmp_path):
    ipu_bridge.compile(MODEL, batches_per_step=8, device="simulator").save(tmp_path / "m.ipub")
    model = ipu_bridge.load(tmp_path / "m.ipub")
    assert_right(model)
    (session,) = pod.sessions
    assert session.overlapped_inputs == ["x"]
    assert session.anchor_type == "All IO OverlapInnerLoop"
    assert session.options["numIOTiles"] == model.report().io_tiles
    assert session.options["defaultBufferingDepth"] == 2
    assert not session.options["rearrangeAnchorsOnHost"]


def test_the_users_options_win(pod, tmp_path):
    own = {"numIOTiles": 48, "defaultBufferingDepth": 3, "rearrangeAnchorsOnHost": True}
    with ipu_bridge.compile(MODEL, batches_per_step=8, popart_options=own) as model:
        assert_right(model)
        model.save(tmp_path / "m.ipub")
    assert model.report().io_tiles == 48
    assert {name: pod.sessions[0].options[name] for name in own} == own
    assert_right(ipu_bridge.load(tmp_path / "m.ipub", popart_options=SERIAL))
    assert pod.sessions[1].anchor_type == "All" and not pod.sessions[1].overlapped_inputs
    assert pod.sessions[1].options["groupHostSync"]


def test_an_older_file_keeps_poparts_defaults(pod, tmp_path):
    def without_new_keys(found):
        new = ("io_tiles", "buffering_depth", "fast_streams", "large_streams")
        return {key: value for key, value in found.items() if key not in new}

    ipu_bridge.compile(MODEL, batches_per_step=8, device="simulator").save(tmp_path / "new.ipub")
    with zipfile.ZipFile(tmp_path / "new.ipub") as new:
        members = {name: new.read(name) for name in new.namelist()}
    with zipfile.ZipFile(tmp_path / "old.ipub", "w") as old:
        for name, data in members.items():
            if name.endswith(".json"):
                data = json.dumps(json.loads(data, object_hook=without_new_keys))
            old.writestr(name, data)
    assert_right(ipu_bridge.load(tmp_path / "old.ipub"))
    options = pod.sessions[0].options
    assert options["rearrangeAnchorsOnHost"] and options["defaultBufferingDepth"] == 1
    assert not options["useHostCopyOps"] and not options["groupHostSync"]


def test_the_selftests_model_overlaps(pod):
    assert checks._overlapped({"device": "ipu"}).status == "passed"
    assert pod.sessions[0].overlapped_inputs == ["x0"]


def test_layers_are_shown_without_overlap(pod):
    ipu_bridge.compile(MODEL, batches_per_step=8).run({"x": X}, on_layer=lambda *_: None)
    assert [session.anchor_type for session in pod.sessions] == ["All"]


@pytest.mark.parametrize(("rows", "is_too_large"), [(8192, False), (8193, True)])
def test_a_stream_above_poplars_limit_is_warned_of(caplog, rows, is_too_large):
    found = report(parse(f"g (float[{rows}, 4096] x) => (y) {{ y = ReduceMax(x) }}"), 1)
    assert [stream.name for stream in found.large_streams] == ["x"] * is_too_large
    for text in (caplog.text, str(found)):
        assert ("Too large to transfer: input 'x'" in text) == is_too_large
