"""From the body of an inference request to the body of its answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ipu_bridge.base.dtypes import Array
from ipu_bridge.serving.coding import LARGE_BYTES, coded
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.http import messages
from ipu_bridge.serving.inference import outputs
from ipu_bridge.serving.inference.parameters import check_parameters, checked_id
from ipu_bridge.serving.inference.tensors import about
from ipu_bridge.serving.limits import Limits, Rejection
from ipu_bridge.serving.service import VERSION, Service


class _Call(NamedTuple):
    inputs: dict[str, Array]
    wanted: outputs.Wanted
    binary: set[str]  # the outputs that are not wanted in JSON
    fields: dict[str, str]  # of the answer, besides its outputs


async def answer(
    service: Service, endpoint: Endpoint, body: bytes, json_length: str | None
) -> tuple[bytes, dict[str, str]]:
    """The answer's body and headers."""
    call = await coded(len(body), _decoded, endpoint, service.limits, body, json_length)
    results = await endpoint.infer(call.inputs, service.answers)
    size = outputs.answer_bytes(endpoint, results, call.wanted, call.wanted.keys() - call.binary)
    service.limits.check_answer(size, f"The outputs {list(call.wanted)}")
    computed = sum(x.nbytes for x in results.values())
    with service.answers.holding(computed):
        return await coded(max(size, computed), _encoded, endpoint, call, results)


def _decoded(endpoint: Endpoint, limits: Limits, body: bytes, json_length: str | None) -> _Call:
    most = limits.max_body_bytes // 8  # so that no dtype makes the tensors larger than a body
    if len(body) > LARGE_BYTES and messages.json_weight(body, json_length) > most:
        raise Rejection(
            413,
            f"The JSON has over {most:,} values and lists. Send the inputs "
            f"{list(endpoint.inputs)} as binary data.",
        )
    message, inputs = messages.unpack(body, json_length, "inputs", endpoint.inputs)
    with about("The request"):
        check_parameters(settings := messages.parameters(message))
        entries = messages.objects(message.get("outputs") or [], "outputs")
    named = []
    for entry in entries:
        with about(f"The output {entry['name'][:200]!r}"):
            named.append((entry["name"], messages.parameters(entry)))
    wanted = outputs.requested(endpoint, named)
    own_settings, by_default = dict(named), settings.get("binary_data_output")
    binary = {name for name in wanted if own_settings.get(name, {}).get("binary_data", by_default)}
    fields = {"model_name": endpoint.name, "model_version": VERSION}
    if message.get("id") is not None:
        fields["id"] = checked_id(message["id"])
    return _Call(inputs, wanted, binary, fields)


def _encoded(
    endpoint: Endpoint, call: _Call, results: Mapping[str, Array]
) -> tuple[bytes, dict[str, str]]:
    tensors = outputs.selected(endpoint, results, call.wanted)
    return messages.pack(call.fields, "outputs", tensors, call.binary)
