"""The engine cache, pruning, sharing IPUs, faults and the offline device, against the double."""

import asyncio

import aiohttp
import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, DeviceError, OptionError, Trainer
from ipu_bridge.cli import main
from ipu_bridge.executable import archive
from ipu_bridge.runtime import devices
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.http.listener import HttpListener, bound_socket
from ipu_bridge.serving.http.routes import routes
from ipu_bridge.serving.limits import Limits
from ipu_bridge.serving.metrics import Metrics
from ipu_bridge.serving.service import Service
from tests.popart_double import backend
from tests.popart_double.backend import Device, NeedsIpuReset, NeedsPartitionReset, Unrecoverable
from tests.support import assert_close, normal, parse

pytestmark = pytest.mark.own_device
X, W, TARGETS = normal(2, 4), normal(4, 4), normal(2, 4)
STATE = {"state": {"h": "next"}}


def net(w=W, rows=2):
    text = f"g (float[{rows}, 4] x) => (y) {{ a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }}"
    return parse(text, w=w, v=W)


def expected(x, w=W):
    return np.tanh(x @ w) @ W


def summing(w=W):
    text = "g (float[2, 4] x, float[2, 4] h) => (y, next) "
    return parse(text + "{ a = MatMul(x, w) next = Add(h, a) y = Neg(next) }", w=w)


def trainer(model=None, **options):
    return Trainer(model or net(), loss="mse", optimizer=SGD(0.1), **options)


def hits(pod):
    return [session.is_from_cache for session in pod.sessions]


@pytest.fixture
def pod(machine):
    machine.devices += [Device(1), Device(2), Device(4)]
    return machine


class TestTheEngineCache:
    @pytest.mark.parametrize("way", ["cache_dir", "POPART_CACHE_DIR", "POPXL_CACHE_DIR"])
    def test_other_weights_miss_and_the_same_ones_hit(self, way, pod, tmp_path, monkeypatch):
        options = {way: tmp_path} if way == "cache_dir" else {}
        if not options:
            monkeypatch.setenv(way, str(tmp_path))
        for w in (W, W + 1, W):
            with ipu_bridge.compile(net(w), **options) as model:
                assert_close(model(X), expected(X, w))
        assert hits(pod) == [False, False, True]

    def test_state_is_not_in_the_key_but_its_constants_are(self, pod, tmp_path):
        for w, h in [(W, X), (W, X + 1), (W + 1, X)]:
            with ipu_bridge.compile(
                summing(w), initial_state={"h": h}, cache_dir=tmp_path, **STATE
            ) as model:
                assert_close(model(X), -(h + X @ w))
        assert hits(pod) == [False, True, False]

    @pytest.mark.parametrize(("frozen", "hit"), [("v", True), ("w", False)])
    def test_trained_weights_are_not_in_the_key_but_frozen_ones_are(
        self, frozen, hit, pod, tmp_path
    ):
        for w in (W, W + 1):
            with trainer(net(w), frozen=frozen, cache_dir=tmp_path) as learner:
                loss = np.mean((expected(X, w) - TARGETS) ** 2)
                assert learner.evaluate(X, TARGETS) == pytest.approx(loss, rel=1e-5)
                learner.step(X, TARGETS)
        assert hits(pod) == [False, False, hit, hit]

    def test_options_that_popart_leaves_out_of_its_key(self, pod, tmp_path):
        for options in ({}, {"matmulOptions.use128BitConvUnitLoad": True}):
            with ipu_bridge.compile(net(), cache_dir=tmp_path, popart_options=options) as model:
                model(X)
        assert hits(pod) == [False, False]

    def test_a_folder_that_cannot_be_made(self, pod, tmp_path):
        (tmp_path / "file").touch()
        with pytest.raises(ipu_bridge.FileError, match="engine cache"):
            ipu_bridge.compile(net(), cache_dir=tmp_path / "file")(X)


class TestPruning:
    def test_an_unused_input(self, pod):
        source = parse("g (float[2, 4] x, float[2, 4] unused) => (y) { y = Neg(x) }")
        assert_close(ipu_bridge.compile(source)(X, X), -X)
        assert pod.sessions[0].pruned == {"unused"}

    def test_state_that_nothing_reads_is_still_updated(self, pod):
        source = parse("g (float[2, 4] x, float[2, 4] h) => (y, next) { next = Abs(x) y = Neg(x) }")
        model = ipu_bridge.compile(source, **STATE)
        assert_close(model(X), -X)
        assert_close(model.read_state()["h"], abs(X))

    def test_a_variable_that_popart_drops_stays_on_the_host(self, pod, monkeypatch):
        monkeypatch.setattr(backend.Session, "_pruned", lambda self: {"v"})
        with Trainer(net(), loss="mse", optimizer=ipu_bridge.Adam(0.1)) as learner:
            learner.step(X, TARGETS)
            assert_close(learner.weights["v"], W, 0)
            assert not np.array_equal(learner.weights["w"], W)


class TestSharingIpus:
    def test_graphs_planned_for_different_counts_take_turns(self, pod):
        with trainer(replicas=2, timeout=0) as learner:
            x, targets = normal(4, 4), normal(4, 4)
            for _ in range(2):
                learner.step(x, targets)
                w, v = learner.weights["w"], learner.weights["v"]
                loss = np.mean((np.tanh(x @ w) @ v - targets) ** 2)
                assert learner.evaluate(x, targets) == pytest.approx(loss, rel=1e-4)
        assert [session.device.ipus for session in pod.sessions] == [2, 1]
        assert not any(device.attached for device in pod.devices)

    def test_another_model_of_the_process_is_named(self, pod):
        with ipu_bridge.compile(net(), num_ipus=2) as first:
            first(X)
            with pytest.raises(DeviceError, match=r"this process hold \d+; close"):
                ipu_bridge.compile(net(), timeout=0)(X)

    def test_all_buckets_are_compiled_before_attaching_and_loaded_when_used(self, pod):
        model = ipu_bridge.compile(net(rows="N"), buckets={"N": [2, 4, 8]})
        for _ in range(2):
            assert_close(model(X), expected(X))
        assert not any(session.was_compiled_attached for session in pod.sessions)
        assert sorted(session.calls.count("load") for session in pod.sessions) == [0, 0, 1]

    def test_writing_the_state_does_not_reload(self, pod):
        model = ipu_bridge.compile(summing(), **STATE)
        model(X)
        model.reset_state()
        assert_close(model(X), -X @ W)
        calls = pod.sessions[0].calls
        assert [calls.count(c) for c in ("load", "weights_from_host", "weights_to_host")] == [
            1,
            2,
            0,
        ]


class TestFaults:
    def test_a_call_without_state_is_repeated_after_a_reload(self, pod, caplog):
        model = ipu_bridge.compile(net())
        for _ in range(2):
            pod.failures["run"] = [NeedsIpuReset("parity error")]
            assert_close(model(X), expected(X))
        assert caplog.text.count("parity error") == 2

    @pytest.mark.parametrize("fault", [NeedsIpuReset, NeedsPartitionReset, Unrecoverable])
    def test_a_fault_that_stays_ends_the_model_and_frees_the_ipus(self, fault, pod):
        model, pod.failures = ipu_bridge.compile(net()), {"run": fault("link down")}
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"link down.*Have the IPUs reset"):
                model(X)
            pod.failures = {}
        assert not pod.devices[0].attached

    @pytest.mark.parametrize("call", ["run", "weights_to_host"])
    def test_lost_state_is_never_replaced_by_an_older_copy(self, call, pod):
        model = ipu_bridge.compile(summing(), **STATE)
        model(X)
        pod.failures[call] = [NeedsIpuReset("parity error")]
        with pytest.raises(DeviceError, match=r"parity error.*is lost"):
            model(X) if call == "run" else model.read_state()
        for use in (lambda: model(X), model.read_state):
            with pytest.raises(DeviceError, match=r"'h' was lost.*reset_state"):
                use()
        model.write_state({"h": X})
        assert_close(model(X), -(X + X @ W))

    def test_state_that_the_host_has_is_kept_but_the_call_is_not_repeated(self, pod):
        model = ipu_bridge.compile(summing(), **STATE)
        model(X)
        model.read_state()
        pod.failures["run"] = [NeedsIpuReset("parity error")]
        with pytest.raises(DeviceError, match="as it was before this call"):
            model(X)
        assert_close(model(X), -2 * X @ W)

    @pytest.mark.parametrize("call", ["run", "weights_to_host"])
    def test_a_trainer_goes_back_to_its_snapshot(self, call, pod):
        learner = trainer()
        learner.step(X, TARGETS)
        snapshot = learner.weights["w"]
        learner.step(X, TARGETS)
        second = pod.sessions[0].on_device["w"].copy()
        pod.failures[call] = [NeedsIpuReset("parity error")]
        with pytest.raises(DeviceError, match=r"parity error.*after step 1"):
            (learner.step if call == "run" else learner.evaluate)(X, TARGETS)
        assert learner.steps == 1
        assert_close(learner.weights["w"], snapshot, 0)
        learner.step(X, TARGETS)
        assert_close(learner.weights["w"], second, 0)

    def test_a_server_is_not_ready_after_a_fatal_fault(self, pod, tmp_path):

        ipu_bridge.compile(net()).save(tmp_path / "m.ipub")
        limits, metrics, executable = Limits(), Metrics(), archive.load(tmp_path / "m.ipub")
        endpoint = Endpoint("m", executable, None, devices.choose("ipu"), limits, metrics)
        service = Service({"m": endpoint}, {}, limits, metrics, None)

        async def probe():
            listener = HttpListener(service, bound_socket("127.0.0.1", 0), None, routes(service))
            async with aiohttp.ClientSession(await listener.start()) as client:
                paths = ("health/live", "health/ready", "models/m/ready")
                statuses = [(await client.get(f"/v2/{path}")).status for path in paths]
            await listener.stop()
            return statuses

        assert pod.devices[0].attached
        assert asyncio.run(probe()) == [200, 200, 200]
        pod.failures["run"] = Unrecoverable("link down")
        with pytest.raises(DeviceError):
            endpoint.model(X)
        assert asyncio.run(probe()) == [200, 503, 503]


class TestOffline:
    @pytest.mark.parametrize("options", [{"buckets": {"N": [2, 4]}, "num_ipus": 2}, STATE])
    def test_it_warms_the_cache_for_a_file_that_hardware_loads(self, options, pod, tmp_path):
        source = summing() if options is STATE else net(rows="N")
        model = ipu_bridge.compile(source, device="offline", cache_dir=tmp_path, **options)
        count = len(pod.sessions)
        assert count == (1 if options is STATE else 2)
        with pytest.raises(DeviceError, match="only compiles"):
            model(X)
        assert not any(device.attached for device in pod.devices)
        model.save(tmp_path / "m.ipub")
        result = ipu_bridge.load(tmp_path / "m.ipub", cache_dir=tmp_path)(X)
        assert_close(result, -X @ W if options is STATE else expected(X))
        assert hits(pod) == [False] * count + [True] * count

    def test_a_trainer_compiles_both_of_its_graphs(self, pod, tmp_path):
        with pytest.raises(DeviceError, match="only compiles"):
            trainer(device="offline", cache_dir=tmp_path).step(X, TARGETS)
        learner = trainer(cache_dir=tmp_path)
        learner.step(X, TARGETS)
        learner.evaluate(X, TARGETS)
        assert hits(pod) == [False, False, True, True]

    def test_the_command_gives_poplars_verdict_without_ipus(self, machine, tmp_path, capsys):
        (tmp_path / "m.onnx").write_bytes(net().SerializeToString())
        command = ["compile", str(tmp_path / "m.onnx"), "--device", "offline", "--target", "c600"]
        assert main(command) == 0
        assert "it fits" in capsys.readouterr().out
        assert machine.sessions[0].device.architecture == "ipu21"
        machine.failures["prepare"] = MemoryError("tile 7")
        assert main(command) != 0
        assert "does not fit" in capsys.readouterr().err

    @pytest.mark.parametrize("make", [ipu_bridge.compile, trainer])
    def test_free_dimensions_leave_nothing_to_compile(self, make, machine):
        with pytest.raises(OptionError, match="input_shapes"):
            make(net(rows="N"), device="offline")
