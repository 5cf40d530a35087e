"""The real driver, built against the test double of PopART."""

import importlib
import json
import logging

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge._native import IArray
from ipu_bridge.cli import main
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.popart import sdk
from tests.popart_double.backend import Device
from tests.support import assert_close, assert_matches, normal, one_node, parse

pytestmark = pytest.mark.own_device
X, W = normal(2, 4), normal(4, 4)
MODEL = parse("g (float[2, 4] x) => (y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }", w=W)


def expected(x):
    return np.tanh(x @ W) @ W


@pytest.fixture
def pod(machine):
    machine.devices += [Device(1), Device(2), Device(4), Device(8)]
    return machine


def test_a_run_with_default_options(pod):
    with assert_matches(MODEL, {"x": X}) as model:
        assert model.device.kind == "ipu"
        assert pod.devices[0].attached
    assert not pod.devices[0].attached
    (session,) = pod.sessions
    assert session.calls == ["prepare", "load", "weights_from_host", "run"]
    assert session.addresses == {"x": X.ctypes.data}
    assert (session.batches, session.anchors, session.anchor_type) == (1, ["y"], "All")
    switched_on = {name for name, value in session.options.items() if value is True}
    popart_defaults = {"constantWeights", "enableConstantFoldingOfMultipleConsumers"}
    assert switched_on == {"enableStableNorm", "groupHostSync", *popart_defaults}
    assert session.options["virtualGraphMode"] == "Off"
    assert session.options["partialsTypeMatMuls"] == "float"


@pytest.mark.parametrize(
    ("host", "streamed"),
    [(name, name) for name in ["?", "i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]]
    + [("i8", "i4"), ("f8", "f4")],
)
def test_every_dtype_is_streamed_as_the_device_holds_it(host, streamed, pod):
    x = (np.arange(6).reshape(3, 2) % 5).astype(host).T
    assert_close(ipu_bridge.compile(one_node("Transpose", x)[0])(x), x.T, 0)
    assert_close(pod.sessions[0].inputs["x0"], x.astype(streamed), 0)


def test_steps_replicas_pipelining_partials_and_the_cache(pod, tmp_path):
    options = {"num_ipus": 3, "batches_per_step": 3, "replicas": 2, "partials": "half"}
    model, x = (
        ipu_bridge.compile(MODEL, precision="fp16", cache_dir=tmp_path, **options),
        normal(12, 4),
    )
    assert_close(model(x), expected(x), 5e-3)
    (session,) = pod.sessions
    assert (session.device.ipus, session.batches, session.inputs["x"].dtype) == (8, 3, "f2")
    assert (
        session.options.items()
        >= {
            "virtualGraphMode": "Manual",
            "enablePipelining": True,
            "replicatedGraphCount": 2,
            "partialsTypeMatMuls": "half",
            "convolutionOptions": {"partialsType": "half"},
            "enableEngineCaching": True,
        }.items()
    )


def test_a_step_too_short_for_the_pipeline_is_only_sharded(pod):
    assert_matches(MODEL, {"x": X}, num_ipus=2)
    assert not pod.sessions[0].options["enablePipelining"]


def test_new_shapes_and_inspection_share_the_one_ipu(pod):
    model, layers = (
        ipu_bridge.compile(parse("g (float[N] x) => (y) { a = Neg(x) y = Relu(a) }"), timeout=0),
        {},
    )
    for x in (normal(2), normal(3)):
        assert_close(model.run({"x": x}, on_layer=layers.__setitem__)["y"], np.maximum(-x, 0))
        assert_close(layers["a"], -x)
    assert {id(session.device) for session in pod.sessions} == {id(pod.devices[0])}


def test_the_driver_checks_every_buffer(pod):
    model = ipu_bridge.compile(MODEL)
    model(X)
    session, y = model._runner.session._resident.driver, IArray(np.empty_like(X))
    for wrong in (X[:1], X.astype("f2"), X.astype("f8")):
        with pytest.raises(ipu_bridge.InputError):
            session.run({"x": IArray(wrong)}, {"y": y})
    assert pod.sessions[0].calls.count("run") == 1


@pytest.mark.parametrize(
    ("call", "raised", "message"),
    [
        ("create", ValueError("no such op"), "SDK failed: no such op"),
        ("prepare", MemoryError("tile 7"), r"does not fit.*ipu-bridge report.*tile 7"),
        ("prepare", OSError("poplibs"), "SDK failed: poplibs"),
        ("run", OSError("link down"), "SDK failed: link down"),
    ],
)
def test_sdk_exceptions_become_ours_and_the_model_recovers(call, raised, message, pod):
    model, pod.failures = ipu_bridge.compile(MODEL, timeout=0), {call: raised}
    with pytest.raises(ipu_bridge.DeviceError, match=message):
        model(X)
    pod.failures = {}
    assert_close(model(X), expected(X))


def test_busy_ipus_are_waited_for_and_never_replaced(pod, caplog):
    pod.busy_for = 2
    assert_matches(MODEL, {"x": X}).close()
    assert caplog.text.count("busy") == 1
    pod.busy_for = float("inf")
    with pytest.raises(ipu_bridge.DeviceError, match=r"came free within 0\.01 s"):
        ipu_bridge.compile(MODEL, timeout=0.01)(X)
    assert "run" not in pod.sessions[1].calls


@pytest.mark.parametrize(("replicas", "message"), [(16, "none that large"), (3, "power of two")])
def test_devices_that_cannot_exist_are_refused_at_once(replicas, message, pod):
    with pytest.raises(ipu_bridge.DeviceError, match=message):
        ipu_bridge.compile(MODEL, replicas=replicas)(normal(2 * replicas, 4))


def test_a_file_for_another_target_is_refused(pod, tmp_path):
    ipu_bridge.compile(MODEL, target="c600", device="simulator").save(tmp_path / "m.ipub")
    with pytest.raises(
        ipu_bridge.DeviceError, match=r"'c600', but the IPUs here are 'mk2' or 'bow'"
    ):
        ipu_bridge.load(tmp_path / "m.ipub")


@pytest.mark.parametrize("failure", [{}, {"enumerate": OSError("no kernel module")}])
def test_without_ipus_auto_takes_the_ipu_model_and_says_so_once(failure, machine, caplog, tmp_path):
    machine.failures = failure
    for _ in range(2):
        model = assert_matches(MODEL, {"x": X}, target="mk1", cache_dir=tmp_path)
    assert model.device.kind == "ipu_model"
    assert machine.devices[0].model_options == {
        "numIPUs": "1",
        "tilesPerIPU": "1216",
        "ipuVersion": "ipu1",
    }
    assert caplog.text.count("Running on Poplar's IPU Model") == 1
    assert ("no kernel module" if failure else "finds no IPU") in caplog.text
    with pytest.raises(ipu_bridge.DeviceError, match="'ipu' is not available"):
        ipu_bridge.compile(MODEL, device="ipu")


@pytest.mark.parametrize(
    ("setting", "kind"),
    [("1", "ipu_model"), ("True", "ipu_model"), ("0", "ipu"), ("false", "ipu"), ("", "ipu")],
)
def test_poplar_ipumodel_is_a_boolean(setting, kind, pod, monkeypatch):
    monkeypatch.setenv("POPLAR_IPUMODEL", setting)
    assert ipu_bridge.compile(MODEL).device.kind == kind
    assert ipu_bridge.compile(MODEL, device="ipu").device.kind == "ipu"
    monkeypatch.setenv("POPLAR_IPUMODEL", "perhaps")
    with pytest.raises(ipu_bridge.OptionError, match="POPLAR_IPUMODEL"):
        ipu_bridge.compile(MODEL)


@pytest.mark.parametrize(
    ("raised", "reason"),
    [(ModuleNotFoundError(), "was not built"), (ImportError("libpopart.so"), "does not load")],
)
def test_without_a_driver_auto_takes_the_simulator(raised, reason, monkeypatch, caplog):
    def fail(name, real=importlib.import_module):
        if name.endswith("_popart"):
            raise raised
        return real(name)

    monkeypatch.setattr(sdk.importlib, "import_module", fail)
    monkeypatch.setattr(devices, "_announced", set())
    assert ipu_bridge.compile(MODEL).device.kind == "simulator"
    assert [(r.levelno, reason in r.message) for r in caplog.records] == [(logging.WARNING, True)]
    for kind in ("ipu", "ipu_model"):
        with pytest.raises(ipu_bridge.DeviceError, match=reason):
            ipu_bridge.compile(MODEL, device=kind)


def test_the_devices_command(pod, capsys):
    assert main(["devices", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["auto"] == "ipu"
    assert printed["devices"][0]["detail"] == "found 1 IPU(s), ipu2 with 1472 tiles"
