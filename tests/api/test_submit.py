"""`Model.submit`, and the conversions that overlap the steps of a large call."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import DeviceError, InputError
from ipu_bridge.api.submissions import MAX_UNFINISHED
from ipu_bridge.base.tensors import IArray
from ipu_bridge.interface.rows import in_steps
from ipu_bridge.interface.staging import Staged
from tests.support import normal, parse

W = normal(4, 4)
PRODUCT = parse("g (float[2, 4] x) => (y) { y = MatMul(x, w) }", w=W)
DIGITS = parse(
    "g (int32[1] x, int32[1] s) => (y, t) { m = Mul(s, ten) t = Add(m, x) y = Identity(t) }",
    ten=np.array([10], np.int32),
)
X = normal(2, 4)
PATIENCE = 30


def digit(value):
    return {"x": np.array([value], np.int32)}


def held(model):
    """Keep the model's calls from starting until the returned event is set."""
    release, run = threading.Event(), model.run
    model.run = lambda inputs: release.wait(PATIENCE) and run(inputs)
    return release


def test_threads_get_their_own_results():
    inputs = [X + index for index in range(40)]
    with ipu_bridge.compile(PRODUCT) as model, ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda x: model.submit({"x": x}), inputs))
    for x, future in zip(inputs, futures, strict=True):
        assert isinstance(future, Future)
        np.testing.assert_allclose(future.result(0)["y"], x @ W, atol=1e-4)


def test_the_buffer_can_be_reused():
    model, buffer = ipu_bridge.compile(PRODUCT), X.copy()
    release = held(model)
    future = model.submit({"x": buffer})
    buffer[:] = 0
    release.set()
    np.testing.assert_allclose(future.result()["y"], X @ W, atol=1e-5)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda model: model(**digit(4)), 1234),
        (lambda model: model.read_state(), 123),
        (lambda model: model.reset_state(), 0),
        (lambda model: model.write_state({"s": np.array([7], np.int32)}), 7),
    ],
)
def test_state_follows_the_order_of_the_program(then, expected):
    model = ipu_bridge.compile(DIGITS, state={"s": "t"})
    release = held(model)
    futures = [model.submit(digit(value)) for value in (1, 2, 3)]
    threading.Timer(0.02, release.set).start()
    then(model)
    assert [future.result(0)["y"][0] for future in futures] == [1, 12, 123]
    assert model.read_state()["s"][0] == expected


@pytest.mark.parametrize("inputs", [X, {}, {"z": X}, {"x": X[:1]}, {"x": X.astype(np.float64)}])
def test_bad_arguments_raise_at_once(inputs):
    with pytest.raises(InputError):
        ipu_bridge.compile(PRODUCT).submit(inputs)


def test_a_bad_value_fails_only_its_own_future():
    model = ipu_bridge.compile(parse("g (int64[1] i) => (y) { y = Gather(w, i) }", w=W))
    bad, good = (model.submit({"i": np.array([index])}) for index in (9, 1))
    assert isinstance(bad.exception(), InputError)
    np.testing.assert_array_equal(good.result()["y"], W[1:2])


def test_a_cancelled_call_leaves_the_state_alone():
    model = ipu_bridge.compile(DIGITS, state={"s": "t"})
    release = held(model)
    _, second, third = (model.submit(digit(value)) for value in (1, 2, 3))
    assert second.cancel()
    release.set()
    assert third.result()["y"][0] == 13


def test_a_full_queue_makes_the_caller_wait():
    model = ipu_bridge.compile(PRODUCT)
    release = held(model)
    for _ in range(MAX_UNFINISHED):
        model.submit({"x": X})
    with ThreadPoolExecutor(1) as pool:
        one_more = pool.submit(model.submit, {"x": X})
        with pytest.raises(TimeoutError):
            one_more.result(0.05)
        release.set()
        assert one_more.result().result()["y"].shape == (2, 4)


def test_a_callback_may_use_and_close_the_model():
    model, later = ipu_bridge.compile(DIGITS, state={"s": "t"}), []
    release = held(model)

    def callback(_):
        later.extend(model.submit(digit(0)) for _ in range(MAX_UNFINISHED))
        model.close()

    model.submit(digit(1)).add_done_callback(callback)
    second = model.submit(digit(2))
    release.set()
    assert second.result(PATIENCE)["y"][0] == 12
    assert later[-1].result(PATIENCE)["y"][0] == 12 * 10**MAX_UNFINISHED
    with pytest.raises(DeviceError, match="closed"):
        model.submit(digit(1))


def test_an_idle_model_has_no_thread_that_keeps_it_alive():
    model = ipu_bridge.compile(PRODUCT)
    model.submit({"x": X}).result()
    for thread in threading.enumerate():
        if thread.name == "ipu_bridge-submit":
            thread.join(PATIENCE)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.own_device
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_queue_of_its_own():
    model = ipu_bridge.compile(PRODUCT, device="simulator")
    release = held(model)
    futures = [model.submit({"x": X}) for _ in range(2)]
    if not (child := os.fork()):
        try:
            for future in futures:
                with pytest.raises(DeviceError, match="forked"):
                    future.result(PATIENCE)
            del model.run
            result = model.submit({"x": X}).result(PATIENCE)["y"]
            model.close()
            os._exit(0 if np.allclose(result, X @ W, atol=1e-5) else 1)
        finally:
            os._exit(1)
    release.set()
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_allclose(futures[1].result()["y"], X @ W, atol=1e-5)


def test_calls_that_are_queued_at_exit_still_run():
    program = """
import numpy as np, onnx, ipu_bridge
source = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    g (int64[n, 65536] x) => (int64[n, 65536] y) { y = Add(x, x) }''')
model = ipu_bridge.compile(source, batch_size=1, device="simulator")
for _ in range(3):
    future = model.submit({"x": np.ones((20, 65536), np.int64)})
    future.add_done_callback(lambda done: print(done.result()["y"].min()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * 3, done.stderr


def test_the_next_step_is_converted_while_one_runs():
    prepared = [threading.Event() for _ in range(3)]

    def prepare(inputs):
        prepared[inputs[0].numpy()[0]].set()
        return inputs

    def run(inputs):
        assert prepared[min(inputs[0].numpy()[0] + 1, 2)].wait(PATIENCE)
        return [inputs[0].numpy() * 2]

    (result,) = in_steps(Staged(prepare, run, list, 2**30), 1, [IArray(np.arange(3))])
    assert result.tolist() == [0, 2, 4]


def test_a_small_call_stays_on_its_thread():
    threads = set()

    def note(tensors):
        threads.add(threading.current_thread())
        return tensors

    in_steps(Staged(note, lambda x: [x[0].numpy()], note, 1000), 1, [IArray(np.arange(3))])
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(("last", "axes"), [("Identity", (0, 1)), ("Transpose", (1, 0))])
def test_a_large_call_has_the_rows_of_numpy(last, axes):
    source = parse(f"g (int64[n, 40000] x) => (y) {{ d = Add(x, x) y = {last}(d) }}")
    model, x = ipu_bridge.compile(source, batch_size=2), np.arange(7 * 40000).reshape(7, -1)
    np.testing.assert_array_equal(model(x), (2 * x).transpose(axes))
    x[4, 0] = 2**40
    with pytest.raises(InputError, match="cannot go to the device"):
        model(x)
