"""Requests that are too large, too slow or left, and what they must not cost."""

import asyncio
import contextlib
import http.client
import json
import signal
import socket
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.serving.batcher import Batcher
from ipu_bridge.serving.http import messages
from ipu_bridge.serving.limits import Limits
from ipu_bridge.serving.service import status_of
from tests.serving.running import serving
from tests.support import parse

WIDTH, INFER = 2**14, "/v2/models/wide/infer"
MODELS = {
    "wide": parse("g (float[N, 1] x) => (y) { y = Mul(x, w) }", w=np.ones(WIDTH, "f4")),
    "pair": parse("g (float[N, L] a, float[N, L] b) => (y) { y = Add(a, b) }"),
}
HEAD = f"POST {INFER} HTTP/1.1\r\nhost: localhost\r\n".encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--max-body-bytes=1000000", "--max-answer-bytes=40000000", "--body-timeout=1"]
    with serving(tmp_path_factory.mktemp("served"), MODELS, "--batch-size=4", *flags) as running:
        yield running


def opened(server, data):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20)
    connection.sendall(data)
    return connection


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response, json.loads(response.read())


def ones(rows, binary):
    fields = {"parameters": {"binary_data_output": binary}}
    return messages.pack(fields, "inputs", {"x": np.ones((rows, 1), "f4")}, ())[0]


def whole(body):
    return HEAD + b"content-length: %d\r\n\r\n" % len(body) + body


def test_an_answer_over_the_limit_is_refused_before_it_is_computed(server):
    status, text = server.request(INFER, ones(4096, True))
    assert status == 413 and f"['x'] take {4096 * WIDTH * 4:,} bytes" in text
    status, text = server.request(INFER, ones(100, False))
    assert status == 413 and "['y']" in text
    x = np.arange(100, dtype="f4")[:, None]
    assert np.array_equal(ipu_bridge.connect(server.url, "wide")(x), x.repeat(WIDTH, 1))


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,", b'"ab",'])
def test_json_that_would_swell_is_not_parsed(server, item):
    status, text = server.request(INFER, b'{"inputs": [' + item * 150_000 + b"0]}")
    assert status == 413 and "['x'] as binary" in text


@pytest.mark.parametrize(
    ("a", "b", "status", "cause"),
    [
        ([1, 2], [2, 2], 400, "'b': (2, 2)"),
        ([1, 2], [1, 3], 400, "'L' is 2 in the input 'a', but 3 in 'b'"),
        ([0, 2], [0, 2], 400, "'a' has no rows"),
        ([0, 2**30], [0, 2**30], 413, "'a' has too large a shape"),
    ],
)
def test_inputs_that_disagree_are_named(server, a, b, status, cause):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": shape, "data": [0] * (shape[0] * shape[1])}
        for name, shape in {"a": a, "b": b}.items()
    ]
    got, text = server.request("/v2/models/pair/infer", {"inputs": inputs})
    assert got == status and cause in text


def test_a_clients_text_cannot_break_the_refusal(server):
    nested = ("[" * depth + "]" * depth for depth in range(940, 1000))
    for datatype in ('"\\ud800"', *nested):
        body = f'{{"inputs": [{{"name": "x", "datatype": {datatype}}}]}}'
        assert server.request(INFER, body)[0] == 400
    assert server.request(INFER, "{}", {"Content-Length": "0" * 5000 + "2"})[0] == 400


def test_a_client_that_is_still_sending_hears_the_refusal(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, status in ((INFER, 413), ("/v2/models/other/infer", 404)):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            direct.open(server.url + path, bytes(20_000_000), 20)
        assert refusal.value.code == status


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"expect: 100-continue\r\ncontent-length: 2000000\r\n\r\n", 413),
        (b"content-length: 5\r\n\r\n{", 408),
        (b"x-unfinished: ", 408),
        (b"x-endless: " + b"a" * 2**16, 431),
    ],
    ids=["expect", "slow body", "slow head", "long head"],
)
def test_a_request_that_never_ends_is_refused_and_its_connection_closed(server, rest, status):
    with opened(server, HEAD + rest) as connection:
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 %d" % status
        assert answer(connection)[0].will_close
        assert connection.recv(1) == b""


def test_tiny_chunks_and_an_offer_to_upgrade(server):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in ones(1, False) + b" " * 30_000)
    with opened(server, HEAD + b"transfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n") as c:
        assert answer(c)[1]["outputs"][0]["data"] == [1] * WIDTH
    status, text = server.request(
        INFER, ones(1, False), {"Connection": "Upgrade", "Upgrade": "h2c"}
    )
    assert status == 200 or "Send no Upgrade header" in text


def test_stopping_answers_a_begun_head_and_gives_up_on_a_client_that_does_not_read(tmp_path):
    with (
        serving(tmp_path, MODELS, "--batch-size=4", "--body-timeout=3") as server,
        opened(server, whole(ones(600, True))) as deaf,
    ):
        assert deaf.recv(12) == b"HTTP/1.1 200"
        with opened(server, (message := whole(ones(1, False)))[:20]) as slow:
            server.request("/v2/health/live")  # by now it has read that
            server.process.send_signal(signal.SIGINT)
            with contextlib.suppress(ConnectionError):
                for _ in range(2000):
                    server.request("/v2/health/live")
                    time.sleep(0.01)
            slow.sendall(message[20:])
            assert answer(slow)[0].status == 200
        assert server.process.wait(60) == 0


def test_abandoned_requests_are_not_run_and_leave_the_queue():
    ran, started, released = [], threading.Event(), threading.Event()

    def run(inputs):
        started.set()
        assert released.wait(60)
        ran.append(int(inputs["x"]))
        return inputs

    async def scenario():
        batcher, tasks = Batcher(run, dict, 0, Limits(max_queue=2), lambda _: None), []
        for number in range(6):
            tasks.append(asyncio.create_task(batcher.submit({"x": np.array(number)})))
            await asyncio.sleep(0)
            await asyncio.to_thread(started.wait, 60)  # the first runs, and the others wait
            if number in (1, 3):
                tasks[number].cancel()
        tasks[2].cancel()  # this one is still in the queue when its turn comes
        released.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        return [status_of(x) if isinstance(x, BaseException) else 200 for x in outcomes]

    assert asyncio.run(scenario()) == [200, 499, 499, 499, 200, 429]
    assert ran == [0, 4]
