"""`connect`: a served model, called like a local one."""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import urllib3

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
from ipu_bridge.serving.http import messages

_KEPT_CONNECTIONS = 32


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
        url: such as "http://127.0.0.1:8000".
        name: the model's name there.
        timeout: seconds to wait for a connection, and for the server to say something.
        token: the server's bearer token.
        ca_file: certificates to trust for https, in place of the system's.
    """
    if not (isinstance(url, str) and isinstance(name, str) and name):
        raise OptionError(f"connect needs a URL and a model's name; got {url!r} and {name!r}.")
    if token is not None and not (
        isinstance(token, str) and token.isascii() and token.isprintable()
    ):
        raise OptionError("token must be one line of ASCII text.")
    base = (url if "://" in url else f"http://{url}").rstrip("/")
    pool = urllib3.PoolManager(
        maxsize=_KEPT_CONNECTIONS,
        timeout=number("timeout", timeout, 0.001, 86_400),
        retries=False,  # nor redirects, which could take the token elsewhere
        ca_certs=None if ca_file is None else str(as_path(ca_file)),
    )
    try:
        return RemoteModel(pool, f"{base}/v2/models/{urllib.parse.quote(name, safe='')}", token)
    except RemoteError:
        pool.clear()
        raise


class RemoteModel(Callee):
    """It has a local model's `signature`, `run`, call and `close`, and may be shared by threads."""

    def __init__(self, pool: urllib3.PoolManager, url: str, token: str | None) -> None:
        self._pool: urllib3.PoolManager | None = pool
        self._url, self._credentials = url, {"authorization": f"Bearer {token}"} if token else {}
        try:
            metadata = json.loads(self._request("GET", "").data)
            signature, self._batching, self._is_exact = _described(metadata)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise RemoteError(
                f"{url} does not describe a model of numeric tensors ({error!r})."
            ) from None
        super().__init__(signature)
        in_forked_child(self, RemoteModel._after_fork)

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.clear()

    def __repr__(self) -> str:
        return f"<ipu_bridge model at {self._url}>"

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            "A remote model cannot be pickled or copied, since it holds connections and maybe a "
            "token. Call ipu_bridge.connect again."
        )

    def _after_fork(self) -> None:
        """On its parent's connections, a child could get the answer to another's request."""
        if self._pool is not None:
            self._pool = urllib3.PoolManager(**self._pool.connection_pool_kw)

    @reporting_host_faults
    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        specs = self._signature.inputs
        inputs = {
            spec.name: spec.checked(x).numpy() for spec, x in zip(specs, tensors, strict=True)
        }
        shapes = tuple(array.shape for array in inputs.values())
        self._batching.micro_batch_shapes(shapes)
        fields = {"parameters": {"binary_data_output": True}}
        response = self._request("POST", "/infer", *messages.pack(fields, "inputs", inputs, inputs))
        rows = shapes[0][0] if self._batching.step_rows else None
        # Sources often declare their outputs wrongly, and a local model does not hold them to it.
        expected = {
            spec.name: self._batching.call_spec(spec, rows)
            if self._is_exact
            else TensorSpec(spec.name, None, None)
            for spec in self._signature.outputs
        }
        try:
            length = response.headers.get(messages.JSON_LENGTH_HEADER)
            _, results = messages.unpack(response.data, length, "outputs", expected)
        except InputError as error:
            raise RemoteError(f"The answer from {self._url} is wrong. {error}") from None
        return [results[name].copy() for name in self._output_names]  # writable, like local ones

    def _request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> urllib3.BaseHTTPResponse:
        if (pool := self._pool) is None:
            raise RemoteError("The model is closed.")
        headers = {**self._credentials, **(headers or {})}
        send = functools.partial(
            pool.urlopen, method, self._url + path, False, body=body, headers=headers
        )
        try:
            try:
                response = send()
            except urllib3.exceptions.ProtocolError:
                # The server may have closed a kept connection just as it was used again.
                pool.clear()
                response = send()
        except urllib3.exceptions.HTTPError as error:
            raise RemoteError(f"No answer from {self._url}: {error}") from None
        if response.status == 200:
            return response
        try:
            cause = str(json.loads(response.data)["error"])[:2000]
        except (LookupError, TypeError, ValueError, RecursionError):
            cause = response.reason or ""
        refusal = RemoteError(f"{self._url} answered {response.status}: {cause}")
        refusal.status = response.status
        raise refusal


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
                messages.DTYPES[e["datatype"]],
            )
            for e in metadata[side]
        )
        for side in ("inputs", "outputs")
    )
    return Signature(inputs, outputs), Batching(inputs), True
