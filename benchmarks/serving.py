"""A served text model under load, against the same model in process.

    python benchmarks/serving.py FOLDER NAME

The case's inputs must be [batch, tokens]. Each request is one row of 128 tokens, and the batch size
is 16. The clients send a message that was coded once, since they share the server's processors.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import grpc
import numpy as np
from harness import Case, best_seconds, case_parser, chosen_cases

import ipu_bridge
from ipu_bridge.serving.grpc.messages import add_tensors
from ipu_bridge.serving.grpc.schema import CLASSES, SERVICE
from ipu_bridge.serving.http.messages import pack

BATCH, TOKENS, CLIENTS = 16, 128, 48
Row = dict[str, np.ndarray]


@contextlib.contextmanager
def served(case: Case, row: Row) -> Iterator[tuple[str, str]]:
    """The addresses for HTTP and for gRPC."""
    command = [sys.executable, "-m", "ipu_bridge", "serve", f"m={case.model}", "--json"]
    flags = ["--port=0", "--grpc-port=0", f"--batch-size={BATCH}"]
    shapes = [f"--shape={name}={BATCH},{TOKENS}" for name in row]
    with subprocess.Popen([*command, *flags, *shapes], stdout=subprocess.PIPE) as process:
        try:
            ready = json.loads(process.stdout.readline())
            yield ready["url"].removeprefix("http://"), ready["grpc"]
        finally:
            process.terminate()


async def http_client(address: str, row: Row, requests: int) -> None:
    body, headers = pack({"parameters": {"binary_data_output": True}}, "inputs", row, row)
    headers |= {"host": address, "content-length": str(len(body))}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    message = f"POST /v2/models/m/infer HTTP/1.1\r\n{fields}\r\n".encode() + body
    reader, writer = await asyncio.open_connection(*address.split(":"), limit=2**20)
    for _ in range(requests):
        writer.write(message)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 200"), head
        await reader.readexactly(int(head.split(b"\ncontent-length: ")[1].split()[0]))
    writer.close()


async def grpc_client(address: str, row: Row, requests: int) -> None:
    request = CLASSES["ModelInferRequest"](model_name="m")
    add_tensors(request, row)
    message = request.SerializeToString()
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        for _ in range(requests):
            await infer(message)


def under_load(client: Callable[[], Awaitable[None]]) -> None:
    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(all_clients())


def measure(case: Case, requests: int, rounds: int) -> None:
    """`requests` are those of each client in one round."""
    row = {name: np.resize(x[0], (1, TOKENS)) for name, x in case.inputs().items()}
    batch = {name: x.repeat(BATCH, 0) for name, x in row.items()}
    model, rows = ipu_bridge.compile(case.model, example_inputs=batch), CLIENTS * requests
    expected = model.run(batch)

    def in_process() -> None:
        for _ in range(rows // BATCH):
            model.run(batch)

    with served(case, row) as (http_address, grpc_address):
        for url in (f"http://{http_address}", f"grpc://{grpc_address}"):
            with ipu_bridge.connect(url, "m") as remote:
                for name, y in remote.run(row).items():
                    np.testing.assert_allclose(y, expected[name][:1], atol=1e-5)
        rivals = {
            "in process": in_process,
            "HTTP": partial(under_load, partial(http_client, http_address, row, requests)),
            "gRPC": partial(under_load, partial(grpc_client, grpc_address, row, requests)),
        }
        seconds = best_seconds(rivals, rounds, calls=1, pause=0.5)
    local = seconds.pop("in process")
    shares = ", ".join(f"{local / taken:.1%} of that by {name}" for name, taken in seconds.items())
    print(f"{case.name}: {rows / local:.0f} rows/s in process, {shares}")


if __name__ == "__main__":
    parser = case_parser(__doc__)
    parser.add_argument("--requests", type=int, default=20, help="of each client in one round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (cases := chosen_cases(arguments, "onnx", "pir", "legacy")):
        parser.error(f"{arguments.folder} has no such case")
    for one in cases:
        measure(one, arguments.requests, arguments.rounds)
