"""A server with --grpc-port, through tritonclient.grpc and through `connect`."""

import contextlib
import queue
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme
from tritonclient import grpc as triton
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.serving.grpc.calls import MAX_STREAMS
from ipu_bridge.serving.limits import BODIES_IN_MEMORY
from tests.serving.running import serving
from tests.serving.test_protocol import EVERY_TYPE, TYPED
from tests.support import assert_close, normal, parse

Code = grpc.StatusCode
X, W, WIDTH = normal(2, 3), normal(3, 5), 2**18
LINEAR = parse("g (float[rows, 3] x) => (float[rows, 5] y) { y = MatMul(x, w) }", w=W)
MODELS = {
    "linear": LINEAR,
    "types": EVERY_TYPE,
    "fixed": parse("g (int32[2, 2] x) => (int32[2, 2] y) { y = Identity(x) }"),
    "image": parse("g (float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalMaxPool(x) }"),
    "negate": parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"),
    "wide": parse(
        f"g (float[N, 1] x) => (float[N, {WIDTH}] y) {{ y = Mul(x, w) }}", w=np.ones(WIDTH, "f4")
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = ["--max-body-bytes=6000000", "--max-answer-bytes=9000000", "--body-timeout=1.5"]
    with serving(tmp_path_factory.mktemp("served"), MODELS, "--grpc-port=0", *limits) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as opened:
        yield opened


def given(**arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def request(model, x, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[x.tobytes()], **fields
    ).SerializeToString()


@contextlib.contextmanager
def by_hand(server):
    """Gives a function that starts a call, and returns it with the queue of what it sends."""
    queues = []

    def start(method, *first):
        queues.append(sending := queue.SimpleQueue())
        for message in first:
            sending.put(message)
        call = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
        return call(iter(sending.get, None), timeout=60), sending

    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        try:
            yield start
        finally:
            for sending in queues:
                sending.put(None)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_what_tritonclient_asks_about_the_server(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("linear") and client.is_model_ready("linear", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("linear", "2")
    assert "classification" in client.get_server_metadata().extensions
    y = client.get_model_metadata("linear").outputs[0]
    assert (y.name, y.datatype, y.shape) == ("y", "FP32", [-1, 5])
    index = client.get_model_repository_index().models
    assert [(m.name, m.version, m.state) for m in index] == [(n, "1", "READY") for n in MODELS]
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.unload_model("linear")


def test_dims_leave_out_the_batch_axis_only_if_there_is_a_batch_size(client):
    image, types = (client.get_model_config(name).config for name in ("image", "types"))
    assert image.max_batch_size > 0
    assert (image.input[0].dims, image.output[0].dims) == ([3, 8, 8], [3, 1, 1])
    assert image.input[0].format == model_config_pb2.ModelInput.FORMAT_NCHW
    assert (types.max_batch_size, types.input[0].dims) == (0, [2, 3])
    for x in types.input:  # each is named after its datatype
        assert model_config_pb2.DataType.Name(x.data_type) == f"TYPE_{x.name}"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_infers(client, compression):
    harmless = {"priority": 1, "timeout": 10**6, "parameters": {"trace": "on"}}
    result = client.infer(
        "linear", given(x=X), request_id="7", compression_algorithm=compression, **harmless
    )
    assert_close(result.as_numpy("y"), X @ W)
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("7", "linear", "1")


def test_classes_are_for_each_row_or_else_for_the_whole_tensor(client):
    def classes(model, x, count):
        wanted = [triton.InferRequestedOutput("y", count)]
        return client.infer(model, given(x=x), outputs=wanted).as_numpy("y").tolist()

    x = np.zeros((2, 3, 8, 8), "f4")
    x[:, :, 0, 0] = [[0.5, 2, 1], [3, 0, 3]]
    assert classes("image", x, 2) == [
        [b"2.000000:1", b"1.000000:2"],
        [b"3.000000:0", b"3.000000:2"],
    ]
    x = np.array([[-(2**31), 4], [9, -1]], "i4")
    assert classes("fixed", x, 99) == [b"9:2", b"4:1", b"-1:3", b"-2147483648:0"]


def test_refusals_have_their_codes_and_are_counted(server, client):
    shared = triton.InferRequestedOutput("y")
    shared.set_shared_memory("region", 40)
    row, too_long = np.ones((1, 1), "f4"), np.zeros(2_000_000, "f4")
    classes = triton.InferRequestedOutput("y", WIDTH)
    long_name = triton.InferRequestedOutput("é" * 9999)
    cases = [
        ("NOT_FOUND.*'other'", "other", X, {}),
        ("INVALID_ARGUMENT.*datatype FP32", "linear", X.astype("f8"), {}),
        ("INVALID_ARGUMENT.*must have shape", "linear", X.T, {}),
        ("INVALID_ARGUMENT.*sequence_id", "linear", X, {"sequence_id": 3}),
        ("INVALID_ARGUMENT.*shared_memory", "linear", X, {"outputs": [shared]}),
        ("INVALID_ARGUMENT.*'é", "linear", X, {"outputs": [long_name]}),
        ("RESOURCE_EXHAUSTED.*limit is 9,000,000", "wide", row.repeat(9, 0), {}),
        ("RESOURCE_EXHAUSTED.*limit is 9,000,000", "wide", row, {"outputs": [classes]}),
        ("RESOURCE_EXHAUSTED", "negate", too_long, {}),
        ("RESOURCE_EXHAUSTED", "negate", too_long, {"compression_algorithm": "gzip"}),
    ]
    metric = 'ipu_bridge_requests_total{model="linear",status="400"}'
    before = server.metric(metric)
    for cause, model, x, options in cases:
        with pytest.raises(InferenceServerException, match=cause):
            client.infer(model, given(x=x), **options)
    assert server.metric(metric) - before == 5
    with by_hand(server) as start:
        for sent in ([b"\xff"], [None]):
            assert start("ModelInfer", *sent)[0].code() == Code.INVALID_ARGUMENT


def test_a_stream_answers_in_order_and_outlives_a_refusal(client):
    heard = queue.SimpleQueue()
    client.start_stream(lambda result, error: heard.put(error or result))
    for number, x in enumerate((X, X.T, -X)):
        client.async_stream_infer("linear", given(x=x), request_id=str(number))
    client.stop_stream()
    first, refusal, last = (heard.get(timeout=30) for _ in range(3))
    assert_close(first.as_numpy("y"), X @ W)
    assert "must have shape" in str(refusal)
    assert_close(last.as_numpy("y"), -X @ W)
    assert last.get_response().id == "2" and heard.empty()


def test_clients_that_send_nothing_are_limited_and_hold_nobody_up(server, client):
    with by_hand(server) as start:
        streams = [start("ModelStreamInfer", request("linear", X))[0] for _ in range(MAX_STREAMS)]
        assert all(next(stream) for stream in streams)
        assert start("ModelStreamInfer")[0].code() == Code.UNAVAILABLE
        calls = [start("ModelInfer")[0] for _ in range(BODIES_IN_MEMORY + 4)]
        assert_close(client.infer("linear", given(x=X)).as_numpy("y"), X @ W)
        codes = [call.code() for call in calls]
        assert set(codes) <= {Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE}
        assert codes.count(Code.DEADLINE_EXCEEDED) >= BODIES_IN_MEMORY
        assert all(stream.is_active() for stream in streams)


def test_unread_answers_count_until_their_client_goes(server):
    x = np.ones((8, 1), "f4")
    remote = ipu_bridge.connect(f"grpc://{server.grpc}", "wide")

    def status():
        try:
            return 200 if remote(x).all() else None
        except ipu_bridge.RemoteError as error:
            return error.status

    assert status() == 200
    with by_hand(server) as start:
        unread = []
        while status() == 200:
            unread.append(start("ModelInfer", request("wide", x)))
            assert len(unread) < 30
        eventually(lambda: status() == 503)
    eventually(lambda: status() == 200)


def test_connect_is_the_same_as_over_http(server):
    url = f"grpc://{server.grpc}"
    for name in MODELS:
        assert (
            ipu_bridge.connect(url, name).signature
            == ipu_bridge.connect(server.url, name).signature
        )
    results = ipu_bridge.connect(url, "types").run(TYPED)
    for name, x in TYPED.items():
        y = results[f"{name}.T"]
        assert y.dtype == x.dtype and np.array_equal(y, x.T) and y.flags.writeable
    with ipu_bridge.connect(url, "negate") as remote:
        large = normal(1_200_000)  # over gRPC's default limit
        assert np.array_equal(remote(large), -large)
        inputs = [normal(4) + n for n in range(64)]
        with ThreadPoolExecutor(8) as threads:
            assert np.array_equal(list(threads.map(remote, inputs)), -np.array(inputs))
        with pytest.raises(ipu_bridge.RemoteError) as refusal:
            remote(np.zeros(2_000_000, "f4"))
        assert refusal.value.status == 413
    with pytest.raises(ipu_bridge.RemoteError, match="closed"):
        remote(large)
    with pytest.raises(ipu_bridge.RemoteError, match="No model 'other'") as refusal:
        ipu_bridge.connect(url, "other")
    assert refusal.value.status == 404


def test_connect_says_why_it_cannot():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"grpc://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ipu_bridge.RemoteError, match="No answer") as failure:
            ipu_bridge.connect(url, "m", timeout=0.05)
        assert failure.value.status is None
        for wrong in ("grpc://127.0.0.1", "grpc://127.0.0.1:x", f"{url}/path"):
            with pytest.raises(ipu_bridge.OptionError, match="HOST:PORT"):
                ipu_bridge.connect(wrong, "m")


def test_grpc_is_imported_only_when_asked_for_and_named_when_missing(server):
    program = f"""
import sys, ipu_bridge, ipu_bridge.cli
ipu_bridge.connect({server.url!r}, "linear")
ipu_bridge.cli.main(["serve", "missing.onnx", "--port=0"])
assert "grpc" not in sys.modules
sys.modules["grpc"] = None
ipu_bridge.cli.main(["serve", "missing.onnx", "--port=0", "--grpc-port=0"])
try:
    ipu_bridge.connect("grpc://{server.grpc}", "linear")
except ipu_bridge.OptionError as error:
    sys.exit(str(error))
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.count("`grpc` extra") == 2 and "Traceback" not in errors


def test_a_busy_port_is_an_error_before_any_model_loads(server, capsys):
    port = server.grpc.rpartition(":")[2]
    assert main(["serve", "missing.onnx", "--port=0", "--grpc-port", port]) == 2
    assert f"Cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err


def test_a_token_tls_and_batches(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    (token_file := tmp_path / "token").write_text("sesame")
    flags = ["--grpc-port=0", "--token-file", token_file, "--tls-cert", own, "--batch-size=4"]
    with serving(tmp_path, {"m": LINEAR}, *flags) as server:
        url, x = f"grpcs://{server.grpc}", normal(9, 3)
        with ipu_bridge.connect(url, "m", token="sesame", ca_file=ca_file) as remote:
            assert_close(remote(x), x @ W)
        for options, status in (
            ({"token": "sesame"}, None),
            ({"ca_file": ca_file}, 401),
            ({"ca_file": ca_file, "token": "sesam"}, 401),
        ):
            with pytest.raises(ipu_bridge.RemoteError) as refusal:
                ipu_bridge.connect(url, "m", **options)
            assert refusal.value.status == status
        with triton.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=ca_file
        ) as client:
            assert client.is_server_ready()
            headers = {"authorization": "Bearer sesame"}
            assert client.get_model_config("m", headers=headers).config.max_batch_size == 4096
            for call in (client.get_model_repository_index, lambda: client.infer("m", given(x=x))):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    call()
        with pytest.raises(ipu_bridge.RemoteError):
            ipu_bridge.connect(f"grpc://{server.grpc}", "m")
    assert "Handshake" not in (tmp_path / "log").read_text()


def until_refused(start):
    with pytest.raises(grpc.RpcError) as refusal:
        while True:
            assert len(list(start("ModelInfer", request("linear", X), None)[0])) == 1
    return refusal.value.code()


def test_stopping_answers_what_was_accepted_and_waits_for_no_idle_client(tmp_path):
    flags = ["--grpc-port=0", "--body-timeout=5"]
    with serving(tmp_path, MODELS, *flags) as server, by_hand(server) as start:
        stream = start("ModelStreamInfer", request("linear", X))[0]
        unread = start("ModelInfer", request("wide", np.ones((8, 1), "f4")))[0]
        eventually(lambda: server.metric("ipu_bridge_requests_total") == 2)
        begun = [start("ModelInfer") for _ in range(8)]
        with ThreadPoolExecutor(8) as threads:
            busy = [threads.submit(until_refused, start) for _ in range(8)]
            eventually(lambda: server.metric("ipu_bridge_requests_total") > 20)
            server.process.terminate()
        assert {thread.result() for thread in busy} == {Code.UNAVAILABLE}
        for _, sending in begun:
            sending.put(request("linear", X))
        for call, _ in begun:
            response = service_pb2.ModelInferResponse.FromString(next(call))
            assert_close(triton.InferResult(response).as_numpy("y"), X @ W)
        assert next(stream) and stream.code() == Code.UNAVAILABLE
        assert server.process.wait(30) == 0
        unread.cancel()
