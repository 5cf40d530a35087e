"""Forking, pickling and copying, and a host that runs out of memory."""

import copy
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import errors
from tests.popart_double.backend import Device
from tests.serving.running import serving
from tests.support import assert_close, normal, parse

X, W = normal(2, 4), normal(4, 4)
MODEL = parse("g (float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }", w=W)


def trainer(**options):
    return ipu_bridge.Trainer(MODEL, loss="mse", optimizer=ipu_bridge.SGD(0.1), **options)


def in_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def run_script(script):
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, start_new_session=True) as parent:
        try:
            assert parent.wait(60) == 0
        except subprocess.TimeoutExpired:
            os.killpg(parent.pid, signal.SIGKILL)
            raise


@pytest.mark.parametrize("imports", ["ipu_bridge, onnxruntime", "onnxruntime, ipu_bridge"])
def test_a_forked_child_runs_and_exits(imports, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    run_script(f"""if True:
        import os, sys, {imports}
        from tests.support import assert_close, normal, parse
        x, w = normal(256, 512), normal(512, 512)
        source = parse("g (float[256,512] x) => (y) {{ y = MatMul(x, w) }}", w=w)
        model, expected = ipu_bridge.compile(source, device="simulator"), x @ w
        model(x)
        for use in (lambda: None, model.close, lambda: assert_close(model(x), expected)):
            if os.fork() == 0:
                use()
                sys.exit(3)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        assert_close(model(x), expected)""")


@pytest.mark.own_device
def test_a_child_does_not_wait_for_its_parents_threads():
    source = parse("g (float[n,4] x, float[2,4] h) => (y, next) { next = Add(x, h) y = Neg(next) }")
    model = ipu_bridge.compile(source, state={"h": "next"}, device="simulator")
    model(X)
    held, done = threading.Event(), threading.Event()

    def hold_every_lock():
        runner = model._runner
        with model._state._lock, model._inspection_lock, runner._compile_lock, runner._cache_lock:
            held.set()
            done.wait()

    def call():
        assert_close(model(X), -2 * X)
        assert_close(model.run({"x": X}, on_layer=lambda *_: None)["y"], -3 * X)

    threading.Thread(target=hold_every_lock).start()
    held.wait()
    try:
        in_child(call)
    finally:
        done.set()
    assert_close(model(X), -2 * X)


@pytest.mark.own_device
def test_a_child_trains_its_own_copy():
    parents, unforked = trainer(device="simulator"), trainer(device="simulator")
    parents.step(X, X)
    second_loss = [unforked.step(X, X) for _ in range(2)][1]
    in_child(lambda: assert_close(parents.step(X, X), second_loss))
    assert parents.steps == 1


@pytest.mark.own_device
def test_a_child_is_refused_its_parents_ipus(machine):
    machine.devices.append(Device(1))
    model = ipu_bridge.compile(MODEL, device="ipu")
    model(X)

    def call():
        with pytest.raises(ipu_bridge.DeviceError, match="forked"):
            model(X)
        model.close()
        assert model.device._held is not None

    in_child(call)
    assert_close(model(X), X @ W)


def test_a_remote_model_connects_anew_in_a_child_and_is_not_pickled(tmp_path):
    with serving(tmp_path, {"m": MODEL}) as server, ipu_bridge.connect(server.url, "m") as remote:
        parents = remote._transport._pool

        def call():
            assert remote._transport._pool is not parents
            assert_close(remote(X), X @ W)

        in_child(call)
        assert_close(remote(X), X @ W)
        with pytest.raises(ipu_bridge.Error, match="connect again"):
            pickle.dumps(remote)


@pytest.mark.parametrize("action", [pickle.dumps, copy.copy, copy.deepcopy])
def test_copying_names_the_way_out(action):
    with pytest.raises(ipu_bridge.Error, match=r"ipu_bridge\.load"):
        action(ipu_bridge.compile(MODEL))
    with pytest.raises(ipu_bridge.Error, match="save_checkpoint"):
        action(trainer())


def test_results_and_errors_pickle():
    model = ipu_bridge.compile(MODEL, batch_size=2)
    remote = errors.RemoteError("refused")
    remote.status = 429
    special = [
        remote,
        errors.CompileError([errors.Problem("n", "Op", "cause", "Way out.")]),
        errors.InternalError("A pass failed", KeyError("k")),
        errors.Refusal("cause", "Way out."),
    ]
    kinds = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
    plain = [kind("message") for kind in kinds if kind not in map(type, special)]
    for original in (model.signature, model.report(), *special, *plain):
        copied = pickle.loads(pickle.dumps(original))
        assert (type(copied), str(copied)) == (type(original), str(original))
        assert vars(copied) == vars(original)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its own size in /proc")
def test_too_little_memory_is_our_error(tmp_path):
    run_script(f"""if True:
        import resource, numpy, onnx, pytest, ipu_bridge
        from ipu_bridge.cli import main
        from tests.support import parse
        path, x = {str(tmp_path / "m.onnx")!r}, numpy.ones((4096, 4096))
        onnx.save(parse("g (double[4096,4096] x) => (y) {{ y = Add(x, w) }}", w=x), path)
        small = parse("g (double[n,4096] x) => (y) {{ y = Neg(x) }}")
        model = ipu_bridge.compile(small, device="simulator", example_inputs=[x])
        model(x)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**24, resource.RLIM_INFINITY))
        for action in (lambda: ipu_bridge.compile(path), lambda: model(x)):
            with pytest.raises(ipu_bridge.Error, match="too little memory"):
                action()
        assert main(["compile", path]) == 2""")


def test_the_log_shows_names_as_text(caplog):
    source = parse("g (float[2] x) => (y) { y = Neg(x) }")
    source.graph.input[0].name = source.graph.node[0].input[0] = "x\x1b[2J"
    ipu_bridge.compile(source, precision="fp16")(np.float32([1e9, 0]))
    logging.getLogger("ipu_bridge").warning("The weight %s is idle.", "w\x1b[2J\n")
    assert caplog.messages[-1] == r"The weight w\x1b[2J\n is idle."
    assert all(map(str.isprintable, caplog.messages))
