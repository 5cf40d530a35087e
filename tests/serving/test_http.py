"""What Triton's HTTP client asks besides tensors, and the less usual ways to speak HTTP."""

import http.client
import json
import signal
import socket

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from ipu_bridge.serving.http import messages
from tests.serving.running import serving
from tests.support import normal, parse

NEGATE = parse("g (float[N, 5] x) => (float[N, 5] y) { y = Neg(x) }")
MODELS, INFER, X = {"m": NEGATE, "{odd}": NEGATE}, "/v2/models/m/infer", normal(2, 5)
ENTRY = {"name": "x", "datatype": "FP32", "shape": [2, 5], "data": X.tolist()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served"), MODELS, "--batch-size=4") as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as opened:
        yield opened


def triton_inputs():
    return [triton.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)]


def connected(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)


def posting(value, padding=0, header=""):
    """The head and the body of a request whose inputs all have that value."""
    body = json.dumps({"inputs": [ENTRY | {"data": [value] * 10}]}) + " " * padding
    head = f"POST {INFER} HTTP/1.1\r\nhost: localhost\r\n{header}content-length: {len(body)}"
    return f"{head}\r\n\r\n".encode(), body.encode()


def next_value(stream):
    assert stream.readline().split()[1] == b"200"
    body = stream.read(int(http.client.parse_headers(stream)["content-length"]))
    return json.loads(body)["outputs"][0]["data"][0]


def test_the_configuration_and_the_repository_index(server, client):
    config = client.get_model_config("{odd}", "1")
    assert (config["name"], config["max_batch_size"]) == ("{odd}", 4096)
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [5]}]
    index = [{"name": name, "version": "1", "state": "READY"} for name in MODELS]
    assert client.get_model_repository_index() == index
    assert json.loads(server.request("/v2/repository/index", {"ready": True})[1]) == index
    assert server.request("/v2/repository/index", "[")[0] == 400
    with pytest.raises(InferenceServerException, match="No model 'other'"):
        client.get_model_config("other")


@pytest.mark.parametrize("binary", [False, True])
def test_classification(client, binary):
    wanted = [triton.InferRequestedOutput("y", binary, class_count=3)]
    classes = client.infer("m", triton_inputs(), outputs=wanted).as_numpy("y")
    expected = [[f"{-row[i]:f}:{i}" for i in np.argsort(row)[:3]] for row in X]
    assert classes.astype(str).tolist() == expected


def test_only_parameters_that_would_change_the_result_are_refused(server, client):
    result = client.infer("m", triton_inputs(), priority=2, timeout=10, parameters={"trace": "a"})
    assert np.array_equal(result.as_numpy("y"), -X)
    noted = {"parameters": {"note": 1, "classification": None}}
    assert (
        server.request(INFER, {"inputs": [ENTRY | noted], "outputs": [{"name": "y"} | noted]})[0]
        == 200
    )
    with pytest.raises(InferenceServerException, match="'sequence_id'"):
        client.infer("m", triton_inputs(), sequence_id=7)
    shared = triton.InferInput("x", X.shape, "FP32").set_shared_memory("region", X.nbytes)
    with pytest.raises(InferenceServerException, match="'x' has the parameter 'shared_memory"):
        client.infer("m", [shared])


@pytest.mark.parametrize(
    "data",
    [X.T.tolist(), [[0] * 4, [0] * 6], [[0] * 10], X[..., None].tolist(), [[0] * 5, 0, 0, 0, 0, 0]],
    ids=["transposed", "ragged", "one row", "too deep", "mixed"],
)
def test_nested_data_must_agree_with_its_shape(server, data):
    status, text = server.request(INFER, {"inputs": [ENTRY | {"data": data}]})
    assert status == 400 and "'x' has data" in text and "[2, 5]" in text


def test_an_unknown_route_is_refused_in_json(server):
    for path, expected in (("/v3", 404), (INFER, 405)):
        status, text = server.request(path)
        assert status == expected and path in json.loads(text)["error"]


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01 not HTTP\r\n\r\n", b"GET /v2 HTTP/1.1\r\nno colon\r\n\r\n"]
)
def test_malformed_http_is_refused_without_a_traceback_in_the_log(server, sent):
    with connected(server) as connection:
        connection.sendall(sent)
        assert connection.recv(12).split()[1] == b"400"


def test_a_client_that_asks_first_is_invited_to_send_its_body(server):
    head, body = posting(3, header="expect: 100-continue\r\n")
    with connected(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(head)
        assert stream.readline() + stream.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert next_value(stream) == -3


def test_pipelined_bodies_are_not_taken_for_long_heads(server):
    paddings = [0, 70_000, 300_000, 0, 0, 1_000_000, 65_000] * 3
    with connected(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(b"".join(posting(*pair)) for pair in enumerate(paddings)))
        assert [-next_value(stream) for _ in paddings] == list(range(len(paddings)))


def test_large_refused_messages_leave_no_memory_behind(server):
    """An error that held on to its request would keep each of them until the collector ran."""
    body, headers = messages.pack({}, "inputs", {"x": X}, ())
    swollen = body[:-1] + b', "id": [' + b"0.5," * 250_000 + b"0]}"
    sizes = []
    for _ in range(25):
        assert server.request(INFER, swollen, headers)[0] == 400
        sizes.append(server.metric("process_resident_memory_bytes"))
    assert max(sizes) < max(sizes[:5]) + 30e6  # each takes 10 MB while it is parsed


def test_stopping_answers_pipelined_requests(tmp_path):
    with (
        serving(tmp_path, {"m": NEGATE}, "--batch-size=4") as server,
        connected(server) as connection,
        connection.makefile("rb") as stream,
    ):
        connection.sendall(b"".join(b"".join(posting(value)) for value in range(200)))
        assert next_value(stream) == 0
        server.process.send_signal(signal.SIGTERM)
        assert [-next_value(stream) for _ in range(1, 200)] == list(range(1, 200))
        assert server.process.wait(60) == 0
