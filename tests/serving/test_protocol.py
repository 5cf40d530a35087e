import contextlib
import gzip
import http.server
import json
import socket
import threading

import numpy as np
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.http import messages
from ipu_bridge.serving.inference.tensors import DTYPES
from tests.serving.running import serving
from tests.support import assert_close, normal, parse

X, W = normal(2, 3), normal(3, 2)
LINEAR = parse(
    "g (float[2, 3] x) => (y, best) { y = MatMul(x, w) best = ArgMax<axis = 1>(y) }", w=W
)
FREE = parse("g (float[rows, columns] x) => (float[rows, 2] y) { y = MatMul(x, w) }", w=W)
PORTS = [(name, helper.np_dtype_to_tensor_dtype(element)) for name, element in DTYPES.items()]
EVERY_TYPE = helper.make_model(
    helper.make_graph(
        [helper.make_node("Transpose", [name], [f"{name}.T"]) for name, _ in PORTS],
        "g",
        [helper.make_tensor_value_info(name, code, (2, 3)) for name, code in PORTS],
        [helper.make_tensor_value_info(f"{name}.T", code, (3, 2)) for name, code in PORTS],
    )
)
TYPED = {name: (np.arange(6).reshape(2, 3) * 7 % 5).astype(t) for name, t in DTYPES.items()}
GOOD = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": X.tolist()}
INFER, LENGTH = "/v2/models/linear/infer", "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"linear": LINEAR, "free": FREE, "types": EVERY_TYPE}
    flags = ["--max-body-bytes=100000", "--max-shapes=2", "--body-timeout=1"]
    with serving(tmp_path_factory.mktemp("served"), models, *flags) as running:
        yield running


@pytest.mark.parametrize(
    ("binary", "compression"), [(False, None), (True, None), (True, "gzip"), (False, "deflate")]
)
def test_tritonclient(server, binary, compression):
    client, x = triton.InferenceServerClient(server.address), triton.InferInput("x", [2, 3], "FP32")
    x.set_data_from_numpy(X, binary)
    wanted = [
        triton.InferRequestedOutput("best", not binary),
        triton.InferRequestedOutput("y", binary),
    ]
    for outputs in (wanted, None):
        result = client.infer(
            "linear", [x], "1", outputs, "id 7", request_compression_algorithm=compression
        )
        assert_close(result.as_numpy("y"), X @ W)
        assert_close(result.as_numpy("best"), (X @ W).argmax(1)[:, None])
        assert result.get_response()["id"] == "id 7"
    with pytest.raises(InferenceServerException, match="'z' is unknown"):
        client.infer("linear", [x], outputs=[triton.InferRequestedOutput("z")])


def test_health_and_metadata(server):
    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("free")
    assert not client.is_model_ready("other") and not client.is_model_ready("free", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("free")["outputs"] == [
        {"name": "y", "datatype": "FP32", "shape": [-1, 2]}
    ]


def test_every_dtype_in_json_and_in_binary(server):
    inputs = [
        {"name": n, "datatype": n, "shape": [2, 3], "data": x.tolist()} for n, x in TYPED.items()
    ]
    status, text = server.request("/v2/models/types/infer", {"inputs": inputs})
    results = ipu_bridge.connect(server.url, "types").run(TYPED)
    assert status == 200
    for (name, x), entry in zip(TYPED.items(), json.loads(text)["outputs"], strict=True):
        assert (entry["datatype"], entry["data"]) == (name, x.T.ravel().tolist())
        assert_close(results[f"{name}.T"], x.T, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "z"}, "'z' is unknown"),
        ({"datatype": "FP64"}, "'x' must have the datatype FP32"),
        ({"shape": [3, 2]}, "'x' must have shape (2, 3)"),
        ({"shape": [2, True]}, "'x' needs a shape"),
        ({"data": [1, 2]}, "'x' needs 6 values"),
        ({"data": ["1"] * 6}, "'x' has values that are not FP32"),
        ({"data": [None] * 6}, "'x' has values"),
        ({"data": [1e300] * 6}, "'x' has values"),
        ({"parameters": {"binary_data_size": 24}}, "'x' needs 24 bytes"),
    ],
)
def test_a_bad_argument_is_named(server, change, cause):
    status, text = server.request(INFER, {"inputs": [GOOD | change]})
    assert (status, cause in json.loads(text)["error"]) == (400, True)


def test_bad_bodies(server):
    head = json.dumps(
        {
            "inputs": [
                {
                    "name": "x",
                    "datatype": "FP32",
                    "shape": [2, 3],
                    "parameters": {"binary_data_size": 24},
                }
            ]
        }
    ).encode()
    framed, zipped = {LENGTH: str(len(head))}, {"Content-Encoding": "gzip"}
    cases = [
        (200, head + bytes(24), framed),
        (400, head + bytes(23), framed),
        (400, head + bytes(25), framed),
        (400, head, {LENGTH: "-1"}),
        (400, b"[" * 50_000, {}),
        (400, {"inputs": []}, {}),
        (400, {"inputs": [GOOD, GOOD]}, {}),
        (400, gzip.compress(head + bytes(24))[:-9], zipped | framed),
        (413, bytes(100_001), {}),
        (413, iter([bytes(60_000)] * 2), {}),
        (413, gzip.compress(bytes(10**7)), zipped),
        (415, head, {"Content-Encoding": "br"}),
        (408, b"{", {"Content-Length": "2"}),
    ]
    assert [server.request(INFER, body, headers)[0] for _, body, headers in cases] == [
        case[0] for case in cases
    ]
    assert server.metric('ipu_bridge_requests_total{model="linear",status="413"}') == 3


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("binary_data_size"), inner),
)


@settings(max_examples=300)
@given(
    st.sampled_from(list(DTYPES)),
    st.dictionaries(st.sampled_from([*GOOD, "parameters"]), VALUES, max_size=2),
    st.binary(max_size=3),
)
def test_any_message_gives_a_checked_tensor_or_our_error(datatype, change, tail):
    spec = TensorSpec("x", (None,), DTYPES[datatype])
    head = json.dumps(
        {"inputs": [GOOD | {"datatype": datatype, "shape": [2], "data": [1, 0]} | change]}
    ).encode()
    with contextlib.suppress(ipu_bridge.InputError):
        x = messages.unpack(head + tail, str(len(head)), "inputs", {"x": spec})[1]["x"]
        assert (x.dtype, x.ndim) == (spec.dtype, 1)


def test_free_dimensions_compile_up_to_the_limit_and_bad_shapes_do_not_use_it_up(server):
    remote = ipu_bridge.connect(server.url, "free")
    assert remote.signature == ipu_bridge.compile(FREE).signature
    for columns in (4, 5, 6):
        with pytest.raises(ipu_bridge.RemoteError, match="cannot take the shapes"):
            remote(normal(1, columns))
    for rows in (1, 2, 1):
        assert_close(remote(normal(rows, 3)), normal(rows, 3) @ W)
    with pytest.raises(ipu_bridge.RemoteError, match="no more shapes") as refusal:
        remote(normal(3, 3))
    assert refusal.value.status == 400 and "{'x': (3, 3)}" in str(refusal.value)


def test_a_remote_model_is_called_like_a_local_one(server):
    with ipu_bridge.connect(server.address, "linear") as remote:
        assert remote.signature == ipu_bridge.compile(LINEAR).signature
        assert_close(remote(x=X[::-1])[0], X[::-1] @ W)
        assert remote.run({"x": X})["y"].flags.writeable
        for wrong in (X.T, np.float64(X)):
            with pytest.raises(ipu_bridge.InputError, match="'x' must"):
                remote(wrong)
        paddle = pytest.importorskip("paddle")
        assert isinstance(remote(paddle.to_tensor(X, stop_gradient=False))[0], paddle.Tensor)
    with pytest.raises(ipu_bridge.RemoteError, match="closed"):
        remote(X)
    with pytest.raises(ipu_bridge.RemoteError, match=r"404.*'linear'"):
        ipu_bridge.connect(server.url, "other?")


def test_the_client_checks_results_and_does_not_wait_for_ever():
    class Wrong(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            shape = [2, 3] if self.command == "GET" else [6]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"inputs": [GOOD], "outputs": [GOOD | {"shape": shape}]}).encode()
            )

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Wrong) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        with pytest.raises(ipu_bridge.RemoteError, match="output 'x' must have rank 2"):
            ipu_bridge.connect(f"127.0.0.1:{other.server_port}", "m")(X)
        other.shutdown()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(ipu_bridge.RemoteError, match="timed out"),
    ):
        ipu_bridge.connect(f"127.0.0.1:{silent.getsockname()[1]}", "m", timeout=0.05)


def test_an_executable_behind_a_token_and_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "own.pem"
    )
    (tmp_path / "token").write_text("sesame\r\n", "utf-8-sig")
    ipu_bridge.compile(FREE, input_shapes={"x": (4, 3)}, batch_size=4).save(tmp_path / "m.ipub")
    flags = [
        f"named={tmp_path}/m.ipub",
        "--token-file",
        tmp_path / "token",
        "--tls-cert",
        tmp_path / "own.pem",
    ]
    with serving(tmp_path, {}, *flags) as server:
        assert server.url.startswith("https://127.0.0.1:")
        trusting = {"ca_file": tmp_path / "ca.pem"}
        with ipu_bridge.connect(server.url, "named", token="sesame", **trusting) as remote:
            assert_close(remote(X), X @ W)
        for options, cause in (
            ({"token": "sesame"}, "CERTIFICATE"),
            (trusting, "401"),
            (trusting | {"token": "sesam"}, "401"),
        ):
            with pytest.raises(ipu_bridge.RemoteError, match=cause):
                ipu_bridge.connect(server.url, "named", **options)
        with ipu_bridge.connect(server.url, "named", token="sesame", **trusting):
            server.process.terminate()
            assert server.process.wait(20) == 0  # TLS by itself waits 30 s for an idle client


def test_a_server_that_cannot_start_says_why(server, tmp_path, capsys):
    (tmp_path / "empty").touch()
    cases = {
        "Cannot listen": ["m.onnx", "--port", server.address.rpartition(":")[2]],
        "is taken": ["a/m=x.onnx"],
        "not empty": ["m.onnx", "--token-file", str(tmp_path / "empty")],
        "max_queue": ["m.onnx", "--max-queue=0"],
    }
    for cause, words in cases.items():
        assert main(["serve", *words]) == 2
        assert cause in capsys.readouterr().err
