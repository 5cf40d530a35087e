"""Parse a message without letting it take much more memory than its bytes do.

Parsed, an empty field of two bytes is an object of about sixty, and a one-byte integer takes eight.
So a large message's fields and integers are counted first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from ipu_bridge.errors import InputError
from ipu_bridge.serving.grpc.schema import CLASSES
from ipu_bridge.serving.limits import Rejection

MAX_FIELDS = 4096
SMALL_BYTES = 2**15  # too few to swell to much
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_INTEGERS = (
    FieldDescriptor.TYPE_INT32,
    FieldDescriptor.TYPE_INT64,
    FieldDescriptor.TYPE_UINT32,
    FieldDescriptor.TYPE_UINT64,
)


def parse(kind: str, data: bytes, max_integers: int | None = None) -> Any:
    """`kind` names the message's class. Without `max_integers`, nothing is counted."""
    message_class = CLASSES[kind]
    try:
        if max_integers is not None and len(data) > SMALL_BYTES:
            _check_counts(message_class.DESCRIPTOR, data, max_integers)
        return message_class.FromString(data)
    except (DecodeError, UnicodeError):
        raise InputError(f"The message is not a valid {kind}.") from None


def _check_counts(descriptor: Any, data: bytes, max_integers: int) -> None:
    integers = 0
    for fields, count in enumerate(_integer_counts(descriptor, memoryview(data)), 1):
        integers += count
        if fields > MAX_FIELDS or integers > max_integers:
            raise Rejection(
                413,
                f"The message has over {MAX_FIELDS:,} fields or {max_integers:,} integers. Send "
                "the inputs as raw contents.",
            )


def _integer_counts(descriptor: Any, data: memoryview) -> Iterator[int]:
    """For each field at any depth, how many integers are packed in it."""
    for number, payload in _fields(data):
        field = descriptor.fields_by_number.get(number)
        if field is not None and field.type in _INTEGERS:
            yield int(np.count_nonzero(np.frombuffer(payload, np.uint8) < 0x80))
        else:
            yield 0
        if field is not None and field.message_type is not None:
            yield from _integer_counts(field.message_type, payload)


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number, and its bytes if it is of the kind that states a length."""
    while data:
        tag, data = _varint(data)
        number, wire_type = divmod(tag, 8)
        if not number:
            raise DecodeError("fields are numbered from 1")
        length = 0
        if wire_type == _DELIMITED:
            length, data = _varint(data)
        elif wire_type == _VARINT:
            _, data = _varint(data)
        elif wire_type in _FIXED_BYTES:
            data = data[_FIXED_BYTES[wire_type] :]
        else:
            raise DecodeError("proto3 has no such wire type")
        yield number, data[:length]
        data = data[length:]


def _varint(data: memoryview) -> tuple[int, memoryview]:
    """The number at the start, and the bytes after it."""
    value = 0
    for index, byte in enumerate(data[:10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, data[index + 1 :]
    raise DecodeError("a number does not end")
