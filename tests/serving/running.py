"""The real `ipu-bridge serve`, in a process of its own on a free loopback port."""

import contextlib
import http.client
import json
import subprocess
import sys
from dataclasses import dataclass

import onnx


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    grpc: str | None = None

    @property
    def address(self):
        return self.url.partition("://")[2]

    def connection(self):
        return http.client.HTTPConnection(self.address, timeout=60)

    def request(self, path, body=None, headers=None):
        with contextlib.closing(self.connection()) as connection:
            body = json.dumps(body) if isinstance(body, dict | list) else body
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def metric(self, name):
        lines = self.request("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextlib.contextmanager
def serving(folder, models, *flags):
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    paths = (folder / f"{name}.onnx" for name in models)
    command = [
        sys.executable,
        "-m",
        "ipu_bridge",
        "serve",
        *paths,
        "--port=0",
        "--json",
        *map(str, flags),
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, (folder / "log").read_text()
            ready = json.loads(line)
            yield Server(process, ready["url"], ready.get("grpc"))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert "Traceback" not in (folder / "log").read_text()
