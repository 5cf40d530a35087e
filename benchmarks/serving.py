"""A served model against a bare echo on the same server, and against the model in process.

    python benchmarks/serving.py FOLDER NAME

The case's inputs must have their batch first; it is served at a batch size of 16.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import Case, best_seconds, cases_from_command_line

import ipu_bridge
from ipu_bridge.serving.http import messages as protocol

BATCH, CLIENTS, REQUESTS = 16, 48, 960
# The command itself, with one more route in front of its own.
WITH_ECHO = """
import sys
from starlette.responses import Response
from starlette.routing import Route
from ipu_bridge.cli import main
from ipu_bridge.serving import server

async def echo(request):
    return Response(await request.body())

def serve(app, *rest, real=server.serve):
    app.router.routes.insert(0, Route("/echo", echo, methods=["POST"]))
    real(app, *rest)

server.serve = serve
main(["serve", "--port=0", "--json", *sys.argv[1:]])
"""


@contextlib.contextmanager
def served(*arguments: str) -> Iterator[tuple[str, int]]:
    with subprocess.Popen(
        [sys.executable, "-c", WITH_ECHO, *arguments], stdout=subprocess.PIPE
    ) as process:
        try:
            yield "127.0.0.1", int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
        finally:
            process.terminate()


def request(inputs: dict[str, np.ndarray]) -> tuple[bytes, dict[str, str]]:
    return protocol.pack({"parameters": {"binary_data_output": True}}, "inputs", inputs, inputs)


def latency() -> None:
    text = "g (float[1, 64] x, float[64, 10] w) => (y) { p = MatMul(x, w) y = Softmax(p) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, 10, dtype="f4"), "w"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "small.onnx"))
        with served(f"{folder}/small.onnx") as address:
            connection, message = (
                http.client.HTTPConnection(*address),
                request({"x": np.ones((1, 64), "f4")}),
            )

            def calls(path: str) -> None:
                for _ in range(200):
                    connection.request("POST", path, *message)
                    response = connection.getresponse()
                    assert response.status == 200
                    response.read()

            paths = {"echo": "/echo", "ours": "/v2/models/small/infer"}
            seconds = best_seconds({name: partial(calls, path) for name, path in paths.items()})
    print(
        f"one client: echo {seconds['echo'] / 200 * 1e6:.0f} us, "
        f"model {seconds['ours'] / seconds['echo']:.2f}x"
    )


async def load(address: tuple[str, int], body: bytes, headers: dict[str, str]) -> None:
    """As light a client as can be, since it shares the server's processors."""
    fields = "".join(f"{k}: {v}\r\n" for k, v in {**headers, "content-length": len(body)}.items())
    whole = f"POST /v2/models/m/infer HTTP/1.1\r\nhost: localhost\r\n{fields}\r\n".encode() + body

    async def client() -> None:
        reader, writer = await asyncio.open_connection(*address)
        for _ in range(REQUESTS // CLIENTS):
            writer.write(whole)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200")
            await reader.readexactly(int(head.split(b"\ncontent-length: ")[1].split()[0]))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


def throughput(case: Case) -> None:
    row = {name: x[:1] for name, x in case.inputs().items()}
    batch = {name: x.repeat(BATCH, 0) for name, x in row.items()}
    model = ipu_bridge.compile(case.model, example_inputs=batch)

    def in_process() -> None:
        for _ in range(REQUESTS // BATCH):
            model.run(batch)

    with served(f"m={case.model}", f"--batch-size={BATCH}") as address:
        rivals = {"local": in_process, "served": lambda: asyncio.run(load(address, *request(row)))}
        seconds = best_seconds(rivals, rounds=4, calls=1, pause=0.5)
    print(
        f"{case.name}: {REQUESTS / seconds['local']:.0f} rows/s in process, "
        f"{seconds['local'] / seconds['served']:.0%} of that served"
    )


if __name__ == "__main__":
    cases = cases_from_command_line(__doc__, "onnx", "pir", "legacy")
    latency()
    for one in cases:
        throughput(one)
