"""Unusual models and values, through both clients."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper
from tritonclient import http as triton

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.serving.http import messages
from ipu_bridge.serving.inference.tensors import DATATYPES, DTYPES
from tests.serving.running import serving
from tests.support import assert_close, normal, parse

ODD = "a b?c#d%41é"
EXTREMES = {
    "FP16": [65504, np.nan, -np.inf],
    "BF16": [2.0**100, np.nan, np.inf],
    "FP32": [np.inf, np.nan, -np.inf],
    "UINT64": [0, 7, 2**31 - 1],
}


def identity(datatype, source="x"):
    code = helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    ports = ([helper.make_tensor_value_info(name, code, [3])] for name in (source, "y"))
    node = helper.make_node("Identity", [source], ["y"])
    return helper.make_model(helper.make_graph([node], "g", *ports))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "scalar": parse("g (float x) => (float y) { y = Neg(x) }"),
        "constant": parse("g () => (y) { y = Neg(w) }", w=[1.0, 2.0]),
        "cache": parse(
            "g (float[2, N] past, float[2, 1] x) => (y) { y = Concat<axis = 1>(past, x) }"
        ),
        "misdeclared": parse("g (float[N, 2] x) => (float[1, 7, 7] y) { y = Neg(x) }"),
        "mistyped": parse("g (float[N, 2] x) => (float[N, 2] y) { y = Cast<to = 6>(x) }"),
        ODD: identity("FP32", 'in/"é":0'),
        **{datatype: identity(datatype) for datatype in EXTREMES},
    }
    with serving(tmp_path_factory.mktemp("served"), models) as running:
        yield running


def through_triton(server, model, inputs, binary):
    given = [
        triton.InferInput(name, x.shape, DATATYPES[x.dtype]).set_data_from_numpy(x, binary)
        for name, x in inputs.items()
    ]
    with triton.InferenceServerClient(server.address) as client:
        wanted = [triton.InferRequestedOutput("y", binary)]
        return client.infer(model, given, outputs=wanted).as_numpy("y")


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("scalar", {"x": np.array(2, "f4")}, np.array(-2, "f4")),
        ("constant", {}, np.float32([-1, -2])),
        ("cache", {"past": normal(2, 0), "x": normal(2, 1)}, normal(2, 1)),
        ("misdeclared", {"x": normal(3, 2)}, -normal(3, 2)),
        (ODD, {'in/"é":0': normal(3)}, normal(3)),
        *(
            (name, {"x": x}, x)
            for name, values in EXTREMES.items()
            for x in [np.array(values, DTYPES[name])]
        ),
    ],
)
def test_both_clients_get_the_answer(server, model, inputs, expected):
    results = [ipu_bridge.connect(server.url, model).run(inputs)["y"]]
    for binary in (True,) if model == "BF16" else (True, False):  # tritonclient's own limit
        results.append(through_triton(server, model, inputs, binary))
    for result in results:
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_array_equal(result.astype(float), expected.astype(float))


def test_a_wrongly_declared_dtype_is_as_in_a_local_model(server):
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Cast<to = 6>(x) }")
    x = normal(3, 2) * 9
    assert_close(ipu_bridge.connect(server.url, "mistyped")(x), ipu_bridge.compile(model)(x), 0)


@pytest.mark.parametrize(("datatype", "value"), [("BF16", 3.4e38), ("FP16", 1e5), ("UINT64", -1)])
def test_a_value_out_of_range_is_refused(server, datatype, value):
    entry = {"name": "x", "datatype": datatype, "shape": [3], "data": [value] * 3}
    status, text = server.request(f"/v2/models/{datatype}/infer", {"inputs": [entry]})
    assert (status, "'x' has values" in text) == (400, True)


def test_buffers_and_torch_tensors(server):
    remote, x, out = ipu_bridge.connect(server.url, "FP32"), normal(6), np.zeros(6, "f4")
    remote(x[::2], out=out[1::2])
    assert_close(out[1::2], x[::2], 0)
    torch = pytest.importorskip("torch")
    strided = torch.tensor(x, requires_grad=True)[::2]
    assert torch.equal(remote(strided), strided)


def test_joined_requests_are_split_along_each_outputs_own_batch_axis(tmp_path):
    text = "g (float[N, {}] x) => (y, z) {{ y = Transpose(x) z = Neg(x) }}"
    models = {"fixed": parse(text.format(3)), "free": parse(text.format("M"))}
    with serving(tmp_path, models, "--batch-size=4", "--replicas=2") as server:
        for name in models:
            remote = ipu_bridge.connect(server.url, name)
            inputs = [
                normal(1 + seed % 2 + 9 * (seed % 50 == 0), 3, seed=seed) for seed in range(200)
            ]
            with ThreadPoolExecutor(8) as clients:
                for x, (y, z) in zip(inputs, clients.map(remote, inputs), strict=True):
                    assert np.array_equal(y, x.T) and np.array_equal(z, -x)
        runs = server.metric("ipu_bridge_batch_requests_count")
        assert runs < server.metric("ipu_bridge_batch_requests_sum")


def test_the_client_sends_again_once_if_its_connection_is_closed_under_it():
    port = {"name": "x", "datatype": "FP32", "shape": [1], "data": [5]}
    answers = [True, False, True, False, False]

    class Closing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            if answers.pop(0):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"inputs": [port], "outputs": [port]}).encode())

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Closing) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        remote = ipu_bridge.connect(f"127.0.0.1:{other.server_port}", "m")
        assert remote(normal(1)) == 5
        with pytest.raises(ipu_bridge.RemoteError, match="No answer"):
            remote(normal(1))
        other.shutdown()
    assert not answers


@pytest.mark.parametrize(
    ("flag", "cause"), [("--precision=auto", "serve the .ipub"), ("--batch-size=2", "no inputs")]
)
def test_what_no_request_could_run_is_refused_at_the_start(tmp_path, capsys, flag, cause):
    path = tmp_path / "m.onnx"
    path.write_bytes(parse("g () => (y) { y = Neg(w) }", w=[1.0, 2.0]).SerializeToString())
    assert main(["serve", str(path), "--port=0", flag]) == 2
    assert cause in capsys.readouterr().err


def test_a_repeated_head_gives_each_requests_own_values_and_is_still_checked(server):
    def send(seed, binary, extra=b""):
        inputs = {"x": normal(2, 1, seed=seed), "past": normal(2, 3, seed=seed)}  # not in order
        body, headers = messages.pack({}, "inputs", inputs, binary)
        status, text = server.request("/v2/models/cache/infer", body + extra, headers)
        if status == 200:
            expected = np.concatenate([inputs["past"], inputs["x"]], 1)
            assert json.loads(text)["outputs"][0]["data"] == expected.ravel().tolist()
        return status

    for binary in (["x", "past"], ["x"]):
        assert [send(seed, binary) for seed in (1, 2, 1)] == [200] * 3
        assert send(1, binary, b"\0") == 400
