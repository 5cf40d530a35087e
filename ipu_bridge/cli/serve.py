"""Serve models by the Open Inference Protocol (KServe v2), and generators by OpenAI's API."""

from __future__ import annotations

import argparse
import asyncio
import ipaddress
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from ipu_bridge.base.checks import whole
from ipu_bridge.base.files import as_path, real_path
from ipu_bridge.base.overwriting import note_read
from ipu_bridge.cli import flags, opening, served_generators
from ipu_bridge.cli.progress import progress
from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.serving.limits import Limits
from ipu_bridge.serving.listening import Listener, Tls, listen

if TYPE_CHECKING:
    from ipu_bridge.serving.service import Service

_TOKEN_VARIABLE = "IPU_BRIDGE_TOKEN"
_LIMITS = {
    "max_body_bytes": "of a request, also after decompression",
    "max_answer_bytes": "of the outputs of a request; a value in JSON counts as 32",
    "max_queue": "requests that may wait for one model",
    "max_wait_ms": "how long a request waits for its batch to fill",
    "max_shapes": "shapes compiled for a model with free dimensions",
    "body_timeout": "seconds for a client to send its body, or to read more of its answer",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "any model, an .ipub, or a generator's folder or OWNER/NAME; named by its stem"
    parser.add_argument("models", nargs="+", metavar="[NAME=]MODEL", help=text)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    text = "serve gRPC too, on this port; 0 takes a free one"
    parser.add_argument("--grpc-port", type=int, metavar="PORT", help=text)
    text = f"holds the bearer token that clients must send; or set {_TOKEN_VARIABLE}"
    parser.add_argument("--token-file", type=as_path, metavar="FILE", help=text)
    parser.add_argument("--tls-cert", type=os.path.expanduser, metavar="FILE")
    parser.add_argument("--tls-key", type=os.path.expanduser, metavar="FILE")
    group = parser.add_argument_group("limits")
    for name, text in _LIMITS.items():
        default, flag = getattr(Limits, name), f"--{name.replace('_', '-')}"
        group.add_argument(
            flag, type=type(default), default=default, metavar="N", help=f"{text} ({default})"
        )
    served_generators.add_arguments(parser)
    flags.add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    try:
        from ipu_bridge.serving.endpoint import Endpoint
        from ipu_bridge.serving.http.listener import HttpListener, bound_socket
        from ipu_bridge.serving.http.routes import routes
        from ipu_bridge.serving.metrics import Metrics
        from ipu_bridge.serving.openai.routes import routes as openai_routes
        from ipu_bridge.serving.service import Service
        from ipu_bridge.serving.text_endpoint import TextEndpoint
    except ModuleNotFoundError as error:
        raise OptionError(f"Serving needs ipu_bridge's `serve` extra: {error}.") from None

    limits = Limits(**{field.name: getattr(arguments, field.name) for field in fields(Limits)})
    paths, token = _by_name(arguments.models), _token(arguments.token_file)
    if arguments.tls_key and not arguments.tls_cert:
        raise OptionError("--tls-key needs --tls-cert.")
    tls = Tls(arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    metrics, endpoints, generators = Metrics(), {}, {}
    only_executables = all(map(opening.is_executable, paths.values()))
    if arguments.precision == "auto" and not only_executables:
        raise OptionError(
            "--precision auto needs sample inputs. Give them to `ipu-bridge compile`, and "
            "serve the .ipub that it writes."
        )
    served_generators.check_flags(arguments, paths.values())
    grpc_listener = _grpc_listener(arguments.host, arguments.grpc_port)
    with bound_socket(arguments.host, whole("--port", arguments.port, 0, 65535)) as bound:
        for name, path in paths.items():
            if served_generators.is_generator(path):
                generator = served_generators.open_generator(arguments, path)
                generators[name] = TextEndpoint(name, generator, limits, metrics)
                continue
            with progress(f"Loading {name}"):
                executable, build = opening.executable(arguments, path, only_executables)
                device = opening.device(arguments)
                endpoints[name] = Endpoint(name, executable, build, device, limits, metrics)
            endpoints[name].model.device.announce()
        if not token and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            print("No token is set, so anyone who can reach this port can use it.", file=sys.stderr)

        def on_ready(addresses: list[str]) -> None:
            fields = {"url": addresses[0], "models": list(paths)}
            line = f"Serving {', '.join(paths)} at {addresses[0]}"
            if grpc_listener:
                fields["grpc"] = addresses[1]
                line += f" and grpc{'s' if tls else ''}://{addresses[1]}"
            print(json.dumps(fields) if arguments.json else line, flush=True)

        service = Service(endpoints, generators, limits, metrics, token)
        all_routes = [*routes(service), *openai_routes(service)]
        listeners: list[Listener] = [HttpListener(service, bound, tls, all_routes)]
        if grpc_listener:
            listeners.append(grpc_listener(service, tls))
        asyncio.run(listen(listeners, on_ready))
    for endpoint in endpoints.values():
        endpoint.close()
    for text_endpoint in generators.values():
        text_endpoint.close()


def _grpc_listener(host: str, port: int | None) -> Callable[[Service, Tls | None], Listener] | None:
    """What makes the listener. A missing extra or a busy port shows before the models compile."""
    if port is None:
        return None
    # gRPC would log each failed TLS handshake, so a client could fill a disk.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        from ipu_bridge.serving.grpc.listener import GrpcListener
        from ipu_bridge.serving.http.listener import bound_socket
    except ModuleNotFoundError as error:
        raise OptionError(f"--grpc-port needs ipu_bridge's `grpc` extra: {error}.") from None
    with bound_socket(host, whole("--grpc-port", port, 0, 65535)) as trial:
        address = trial.getsockname()[0]
    return lambda service, tls: GrpcListener(service, address, port, tls)


def _by_name(models: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for model in models:
        name, _, path = model.partition("=")
        if not path or as_path(model).exists():
            given = as_path(model) if as_path(model).stem not in ("", "..") else real_path(model)
            name, path = given.stem if given.is_file() else given.name, model
        if name in paths or not name.strip(".") or not name.isprintable() or "/" in name:
            raise OptionError(
                f"The name {name!r} is taken or cannot be in a URL. Write NAME={path}"
            )
        paths[name] = path
        note_read(as_path(path), "the model")  # before another model's --dump could remove it
    return paths


def _token(file: Path | None) -> str | None:
    try:
        token = os.environ.get(_TOKEN_VARIABLE) if file is None else file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FileError(f"Cannot read the token in {file}: {error}") from None
    if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
        raise OptionError("The token must be one word of ASCII characters, and not empty.")
    return token and token.strip()
