"""The client's end of gRPC, for one model."""

from __future__ import annotations

import json
import ssl
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.forks import never_free_in_child
from ipu_bridge.errors import OptionError, RemoteError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.grpc import messages
from ipu_bridge.serving.grpc.parsing import parse
from ipu_bridge.serving.grpc.schema import CLASSES, SERVICE
from ipu_bridge.serving.grpc.statuses import STATUS_TRAILER, STATUSES

_MAX_REQUEST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for names and shapes
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # the default is 4 MiB
    # As over HTTP, only the address that was given is contacted.
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
]


class GrpcTransport:
    def __init__(
        self, url: str, name: str, timeout: float, token: str | None, ca_file: Path | None
    ) -> None:
        scheme, address = _scheme_and_address(url)
        self.location, self._target = f"{scheme}://{address}/{name}", f"dns:///{address}"
        self._name, self._timeout = name, timeout
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._credentials = _credentials(ca_file) if scheme == "grpcs" else None
        self._channel: grpc.Channel | None = self._new_channel()

    def metadata(self) -> dict[str, Any]:
        answer = self._call("ModelMetadata", CLASSES["ModelMetadataRequest"](name=self._name))
        own = {x.key: json.loads(x.value) for x in answer.properties if x.key == "ipu_bridge"}
        return own | {
            side: [{"name": x.name, "datatype": x.datatype, "shape": x.shape} for x in tensors]
            for side, tensors in (("inputs", answer.inputs), ("outputs", answer.outputs))
        }

    def infer(
        self, inputs: Mapping[str, Array], expected: Mapping[str, TensorSpec]
    ) -> dict[str, Array]:
        if sum(x.nbytes for x in inputs.values()) > _MAX_REQUEST_BYTES:
            raise RemoteError("The inputs pass gRPC's limit of 2 GiB. Send fewer rows.")
        request = CLASSES["ModelInferRequest"](model_name=self._name)
        messages.add_tensors(request, inputs)
        return messages.read_tensors(self._call("ModelInfer", request), "output", expected)

    def after_fork(self) -> None:
        """gRPC does not promise to work after a fork, so a call could wait for ever."""
        self._channel = None

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _new_channel(self) -> grpc.Channel:
        if self._credentials:
            channel = grpc.secure_channel(self._target, self._credentials, _OPTIONS)
        else:
            channel = grpc.insecure_channel(self._target, _OPTIONS)
        never_free_in_child(channel)
        return channel

    def _call(self, method: str, request: Any) -> Any:
        data = request.SerializeToString()
        try:
            try:
                answer = self._send(method, data)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or _status(error):
                    raise
                # The server may have restarted, and a channel that has failed waits ever longer
                # to connect again. The old one closes when the last thread has left it.
                self._channel = self._new_channel()
                answer = self._send(method, data)
        except grpc.RpcError as error:
            raise self._failure(error) from None
        return parse(f"{method}Response", answer)

    def _send(self, method: str, data: bytes) -> bytes:
        if (channel := self._channel) is None:
            raise RemoteError(
                "A model connected over gRPC cannot be used after a fork. Start the child with "
                '"spawn" and connect there, or connect over HTTP.'
            )
        try:
            call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
            return call(data, timeout=self._timeout, metadata=self._metadata)
        except ValueError:  # another thread has just closed the channel
            raise RemoteError("The model is closed.") from None

    def _failure(self, error: grpc.RpcError) -> RemoteError:
        cause = f"{error.code().name}: {(error.details() or '')[:2000]}"
        if (status := _status(error)) is None:
            return RemoteError(f"No answer from {self.location}: {cause}")
        refusal = RemoteError(f"{self.location} answered {cause}")
        refusal.status = status
        return refusal


def _status(error: grpc.RpcError) -> int | None:
    """In HTTP's numbers, or None if the server gave no answer."""
    trailers: Any = error.trailing_metadata() or ()
    given = dict(trailers).get(STATUS_TRAILER, "")
    return int(given) if len(given) == 3 and given.isdecimal() else STATUSES.get(error.code())


def _scheme_and_address(url: str) -> tuple[str, str]:
    try:
        parts = urllib.parse.urlsplit(url)
        if parts.hostname and parts.port and not (parts.path or parts.query or parts.username):
            return parts.scheme, parts.netloc
    except ValueError:
        pass
    raise OptionError(f"A gRPC address is grpc://HOST:PORT or grpcs://HOST:PORT; got {url!r}.")


def _credentials(ca_file: Path | None) -> grpc.ChannelCredentials:
    """By itself, gRPC trusts the certificates that it ships with, and not the system's."""
    file = ca_file or ssl.get_default_verify_paths().cafile
    try:
        return grpc.ssl_channel_credentials(Path(file).read_bytes() if file else None)
    except OSError as error:
        raise RemoteError(f"Cannot read the certificates in {file}: {error.strerror}.") from None
