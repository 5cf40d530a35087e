"""Many clients at once, on loopback."""

import asyncio
import contextlib
import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.serving.batcher import Batcher
from ipu_bridge.serving.limits import Limits, Rejection
from tests.serving.running import serving
from tests.support import parse

CLIENTS, INFER = 32, "/v2/models/lookup/infer"
LOOKUP = parse("g (int64[N] ids) => (y) { y = Gather(table, ids) }", table=np.arange(2**16) * 3)


def message(ids):
    return json.dumps(
        {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [len(ids)], "data": ids}]}
    )


def misbehave(server, kind):
    if kind < 4:
        bad = [("{", 400), (bytes(70_000), 413), (message([2**16]), 400), (message([2**40]), 400)]
        assert server.request(INFER, bad[kind][0])[0] == bad[kind][1]
        return
    with contextlib.closing(server.connection()) as connection:  # and leave without the answer
        whole = message([1])
        connection.request(
            "POST", INFER, whole[: 9 if kind == 4 else None], {"Content-Length": str(len(whole))}
        )


def test_ten_thousand_requests_each_get_their_own_answer(tmp_path):
    with serving(
        tmp_path, {"lookup": LOOKUP}, "--batch-size=8", "--max-body-bytes=65536"
    ) as server:
        remote = ipu_bridge.connect(server.url, "lookup")

        def call(number):
            if number % 10 == 0:
                misbehave(server, number // 10 % 6)
            ids = number + np.arange(1 + number % 3 + 9 * (number % 97 == 0))
            return np.array_equal(remote(ids), ids * 3)

        with ThreadPoolExecutor(CLIENTS) as clients:
            assert all(clients.map(call, range(3000)))
            before = server.metric("process_resident_memory_bytes")
            assert all(clients.map(call, range(3000, 10_000)))
        assert server.metric("process_resident_memory_bytes") < before + 5e6
        assert server.metric("ipu_bridge_batch_requests_count") < 0.8 * server.metric(
            "ipu_bridge_batch_requests_sum"
        )


def test_sigterm_answers_every_accepted_request(tmp_path):
    whole = message([5])
    with serving(tmp_path, {"lookup": LOOKUP}, "--batch-size=64", "--max-wait-ms=300") as server:
        connections = [server.connection() for _ in range(CLIENTS)]
        for connection in connections:
            connection.request("POST", INFER, whole[:9], {"Content-Length": str(len(whole))})
        server.request("/v2/health/live")  # by now it has read the others' headers
        server.process.terminate()
        with pytest.raises(ConnectionError):
            for _ in range(100_000):
                server.request("/v2/health/live")
        for connection in connections:
            connection.send(whole[9:].encode())
        for connection in connections:
            assert json.load(connection.getresponse())["outputs"][0]["data"] == [15]
        assert server.process.wait(60) == 0


def test_the_queue_is_bounded_and_joins_only_what_fits_together():
    released, batches = threading.Event(), []

    def run(inputs):
        assert released.wait(60)
        batches.append(inputs["x"].shape)
        return {"y": -inputs["x"]}

    async def scenario():
        batcher, tasks = Batcher(run, lambda: {"y": 0}, 4, Limits(max_queue=4), lambda _: None), []
        inputs = [
            np.full(shape, i) for i, shape in enumerate([(1, 2), (2, 2), (1, 5), (3, 2), (2, 2)])
        ]
        for x in inputs:
            tasks.append(asyncio.create_task(batcher.submit({"x": x})))
            await asyncio.sleep(0.01)
        with pytest.raises(Rejection) as full:
            await batcher.submit({"x": inputs[0]})
        released.set()
        for x, result in zip(inputs, await asyncio.gather(*tasks), strict=True):
            assert np.array_equal(result["y"], -x)
        return full.value.status

    assert asyncio.run(scenario()) == 429
    assert batches == [(1, 2), (4, 2), (1, 5), (3, 2)]


def test_a_refused_request_is_freed_without_the_collector():
    def run(inputs):
        raise ipu_bridge.InputError("An index is outside its axis.")

    async def scenario():
        batcher, x = Batcher(run, dict, 0, Limits(), lambda _: None), np.zeros(3)
        kept = weakref.ref(x)
        with contextlib.suppress(Rejection):
            await batcher.submit({"x": x})
        return kept

    gc.disable()
    try:
        kept = asyncio.run(scenario())
        for _ in range(1000):  # until the batcher's thread has ended
            if kept() is not None:
                time.sleep(0.01)
        assert kept() is None
    finally:
        gc.enable()
