"""The client's end of HTTP, for one model."""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import urllib3

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import RemoteError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.http import messages

_KEPT_CONNECTIONS = 32


class HttpTransport:
    def __init__(
        self, url: str, name: str, timeout: float, token: str | None, ca_file: Path | None
    ) -> None:
        self.location = f"{url}/v2/models/{urllib.parse.quote(name, safe='')}"
        self._credentials = {"authorization": f"Bearer {token}"} if token else {}
        self._pool = urllib3.PoolManager(
            maxsize=_KEPT_CONNECTIONS,
            timeout=timeout,
            retries=False,  # nor redirects, which could take the token elsewhere
            ca_certs=None if ca_file is None else str(ca_file),
        )

    def metadata(self) -> dict[str, Any]:
        return json.loads(self._request("GET", "").data)

    def infer(
        self, inputs: Mapping[str, Array], expected: Mapping[str, TensorSpec]
    ) -> dict[str, Array]:
        fields = {"parameters": {"binary_data_output": True}}
        response = self._request("POST", "/infer", *messages.pack(fields, "inputs", inputs, inputs))
        length = response.headers.get(messages.JSON_LENGTH_HEADER)
        return messages.unpack(response.data, length, "outputs", expected)[1]

    def after_fork(self) -> None:
        """On its parent's connections, a child could get the answer to another's request."""
        self._pool = urllib3.PoolManager(**self._pool.connection_pool_kw)

    def close(self) -> None:
        self._pool.clear()

    def _request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> urllib3.BaseHTTPResponse:
        headers = {**self._credentials, **(headers or {})}
        send = functools.partial(
            self._pool.urlopen, method, self.location + path, False, body=body, headers=headers
        )
        try:
            try:
                response = send()
            except urllib3.exceptions.ProtocolError:
                # The server may have closed a kept connection just as it was used again.
                self._pool.clear()
                response = send()
        except urllib3.exceptions.HTTPError as error:
            raise RemoteError(f"No answer from {self.location}: {error}") from None
        if response.status == 200:
            return response
        try:
            cause = str(json.loads(response.data)["error"])[:2000]
        except (LookupError, TypeError, ValueError, RecursionError):
            cause = response.reason or ""
        refusal = RemoteError(f"{self.location} answered {response.status}: {cause}")
        refusal.status = response.status
        raise refusal
