"""`connect`: a served model, called like a local one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from ipu_bridge.base.checks import count, number
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.errors import (
    InputError,
    NotCopyable,
    OptionError,
    RemoteError,
    reporting_host_faults,
)
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.calling import Callee
from ipu_bridge.interface.signature import Signature, TensorSpec
from ipu_bridge.serving.http.transport import HttpTransport
from ipu_bridge.serving.inference.tensors import DTYPES


class Transport(Protocol):
    """How one model is reached. It raises InputError for an answer that is wrong."""

    location: str

    def metadata(self) -> dict[str, Any]:
        """In the form that the protocol has in JSON."""

    def infer(
        self, inputs: Mapping[str, Array], expected: Mapping[str, TensorSpec]
    ) -> dict[str, Array]:
        """An output for each of `expected`, checked against it."""

    def after_fork(self) -> None:
        """Leave the parent's connections to the parent."""

    def close(self) -> None: ...


def connect(
    url: str,
    name: str,
    *,
    timeout: float = 60.0,
    token: str | None = None,
    ca_file: StrPath | None = None,
) -> RemoteModel:
    """The model `name` on a server of the Open Inference Protocol.

    Args:
        url: such as "http://127.0.0.1:8000". The scheme may also be https, grpc or grpcs.
        name: the model's name there.
        timeout: seconds to wait for a connection, and for the server to say something. With
            gRPC, it is for the whole call.
        token: the server's bearer token.
        ca_file: certificates to trust for https and grpcs, in place of the system's.
    """
    if not (isinstance(url, str) and isinstance(name, str) and name):
        raise OptionError(f"connect needs a URL and a model's name; got {url!r} and {name!r}.")
    if token is not None and not (
        isinstance(token, str) and token.isascii() and token.isprintable()
    ):
        raise OptionError("token must be one line of ASCII text.")
    base = (url if "://" in url else f"http://{url}").rstrip("/")
    transport = _transport_for(base)(
        base,
        name,
        number("timeout", timeout, 0.001, 86_400),
        token,
        None if ca_file is None else as_path(ca_file),
    )
    try:
        return RemoteModel(transport)
    except RemoteError:
        transport.close()
        raise


def _transport_for(url: str) -> Callable[..., Transport]:
    if not url.lower().startswith(("grpc://", "grpcs://")):
        return HttpTransport
    try:
        from ipu_bridge.serving.grpc.transport import GrpcTransport
    except ModuleNotFoundError as error:
        raise OptionError(f"{url} needs ipu_bridge's `grpc` extra: {error}.") from None
    return GrpcTransport


class RemoteModel(Callee):
    """It has a local model's `signature`, `run`, call and `close`, and may be shared by threads."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._is_closed = transport, False
        try:
            signature, self._batching, self._is_exact = _described(transport.metadata())
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise RemoteError(
                f"{transport.location} does not describe a model of numeric tensors ({error!r})."
            ) from None
        super().__init__(signature)
        in_forked_child(self, lambda model: model._transport.after_fork())

    def close(self) -> None:
        self._is_closed = True
        self._transport.close()

    def __repr__(self) -> str:
        return f"<ipu_bridge model at {self._transport.location}>"

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            "A remote model cannot be pickled or copied, since it holds connections and maybe a "
            "token. Call ipu_bridge.connect again."
        )

    @reporting_host_faults
    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        if self._is_closed:
            raise RemoteError("The model is closed.")
        specs = self._signature.inputs
        inputs = {
            spec.name: spec.checked(x).numpy() for spec, x in zip(specs, tensors, strict=True)
        }
        shapes = tuple(array.shape for array in inputs.values())
        self._batching.micro_batch_shapes(shapes)
        rows = shapes[0][0] if self._batching.step_rows else None
        # Sources often declare their outputs wrongly, and a local model does not hold them to it.
        expected = {
            spec.name: self._batching.call_spec(spec, rows)
            if self._is_exact
            else TensorSpec(spec.name, None, None)
            for spec in self._signature.outputs
        }
        try:
            results = self._transport.infer(inputs, expected)
        except InputError as error:
            location = self._transport.location
            raise RemoteError(f"The answer from {location} is wrong. {error}") from None
        return [results[name].copy() for name in self._output_names]  # writable, like local ones


def _described(metadata: Mapping[str, Any]) -> tuple[Signature, Batching, bool]:
    """The signature, the batching, and whether the outputs' shapes can be relied on."""
    if own := metadata.get("ipu_bridge"):
        signature, rows = Signature.from_json(own["signature"]), own["batch_size"]
        steps = count("batches_per_step", own["batches_per_step"], 2**30)
        batching = Batching(signature.inputs, steps, rows and count("batch_size", rows))
        return signature, batching, own["outputs_are_exact"]
    # Other servers have only the protocol's own fields.
    inputs, outputs = (
        tuple(
            TensorSpec(
                e["name"],
                tuple(None if n < 0 else n for n in e["shape"]),
                DTYPES[e["datatype"]],
            )
            for e in metadata[side]
        )
        for side in ("inputs", "outputs")
    )
    return Signature(inputs, outputs), Batching(inputs), True
