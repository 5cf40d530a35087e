"""What a request may say besides its tensors.

A parameter that is not known here cannot change a result, so it is ignored.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping

from ipu_bridge.errors import InputError

MAX_ID_LENGTH = 4096
# To ignore one of these would be to answer another request than was meant.
_REFUSED = {
    **dict.fromkeys(
        ("sequence_id", "sequence_start", "sequence_end"),
        "the server keeps no state between requests",
    ),
    **dict.fromkeys(
        ("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"),
        "tensors must travel in the messages",
    ),
}


def check_parameters(parameters: Mapping[str, object]) -> None:
    """Those of a request, an input or an output. Use it under `tensors.about`."""
    for key, reason in _REFUSED.items():
        if parameters.get(key):  # 0, false and "" ask for nothing
            raise InputError(f"has the parameter {key!r}, which is not supported: {reason}")


def class_count(parameters: Mapping[str, object]) -> int:
    """How many classes an output's parameters ask for; 0 for the tensor itself."""
    count = parameters.get("classification", 0)
    if type(count) is not int or count < 0:
        raise InputError(f'needs "classification" to be a count; got {reprlib.repr(count)}')
    return count


def checked_id(given: object) -> str:
    if not isinstance(given, str) or len(given) > MAX_ID_LENGTH:
        raise InputError(f'"id" must be a string of at most {MAX_ID_LENGTH} characters.')
    return given
