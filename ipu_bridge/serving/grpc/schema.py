"""The protocol's protobuf messages, with the fields that we read or write.

They are built at run time, so they fit any release of protobuf, and in a pool of their own, so
they do not clash with the copy in a client library.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
_Field = descriptor_pb2.FieldDescriptorProto

_MODEL = {1: "string name", 2: "string version"}
_INFERENCE = {
    1: "string model_name",
    2: "string model_version",
    3: "string id",
    4: "repeated NamedParameter parameters",
    5: "repeated Tensor tensors",  # a request's inputs, or a response's outputs
}
# By field number. On the wire, a map is a list of messages with a key and a value.
_MESSAGES: dict[str, dict[int, str]] = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {1: "bool ready"},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": _MODEL | {3: "repeated string extensions"},
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": {1: "bool ready"},
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated TensorMetadata inputs",
        5: "repeated TensorMetadata outputs",
        6: "repeated Property properties",
    },
    "TensorMetadata": {1: "string name", 2: "string datatype", 3: "repeated int64 shape"},
    "Property": {1: "string key", 2: "string value"},
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": {1: "ModelConfig config"},
    "ModelConfig": {
        1: "string name",
        2: "string platform",
        4: "int32 max_batch_size",
        5: "repeated InputConfig input",
        6: "repeated OutputConfig output",
        17: "string backend",
    },
    "InputConfig": {
        1: "string name",
        2: "DataType data_type",
        3: "Format format",
        4: "repeated int64 dims",
        8: "bool optional",
    },
    "OutputConfig": {1: "string name", 2: "DataType data_type", 3: "repeated int64 dims"},
    "RepositoryIndexRequest": {2: "bool ready"},
    "RepositoryIndexResponse": {1: "repeated ModelIndex models"},
    "ModelIndex": _MODEL | {3: "string state"},
    "ModelInferRequest": _INFERENCE
    | {6: "repeated RequestedOutput outputs", 7: "repeated bytes raw_contents"},
    "ModelInferResponse": _INFERENCE | {6: "repeated bytes raw_contents"},
    "ModelStreamInferResponse": {1: "string error_message", 2: "ModelInferResponse infer_response"},
    "RequestedOutput": {1: "string name", 2: "repeated NamedParameter parameters"},
    "Tensor": {
        1: "string name",
        2: "string datatype",
        3: "repeated int64 shape",
        4: "repeated NamedParameter parameters",
        5: "Contents contents",
    },
    "Contents": {
        1: "repeated bool bool_contents",
        2: "repeated int32 int_contents",
        3: "repeated int64 int64_contents",
        4: "repeated uint32 uint_contents",
        5: "repeated uint64 uint64_contents",
        6: "repeated float fp32_contents",
        7: "repeated double fp64_contents",
        8: "repeated bytes bytes_contents",
    },
    "NamedParameter": {1: "string key", 2: "Parameter value"},
    "Parameter": {
        1: "oneof bool bool_param",
        2: "oneof int64 int64_param",
        3: "oneof string string_param",
        4: "oneof double double_param",
        5: "oneof uint64 uint64_param",
    },
}
# Numbered from 0.
_ENUMS = {
    "DataType": (
        "TYPE_INVALID TYPE_BOOL TYPE_UINT8 TYPE_UINT16 TYPE_UINT32 TYPE_UINT64 TYPE_INT8 "
        "TYPE_INT16 TYPE_INT32 TYPE_INT64 TYPE_FP16 TYPE_FP32 TYPE_FP64 TYPE_STRING TYPE_BF16"
    ),
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
}


def _add_field(message: descriptor_pb2.DescriptorProto, number: int, declaration: str) -> None:
    *modifiers, kind, name = declaration.split()
    label = _Field.LABEL_REPEATED if "repeated" in modifiers else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if kind in _MESSAGES or kind in _ENUMS:
        field.type = _Field.TYPE_MESSAGE if kind in _MESSAGES else _Field.TYPE_ENUM
        field.type_name = f".inference.{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if "oneof" in modifiers:
        field.oneof_index = 0
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="inference.proto", package="inference", syntax="proto3"
    )
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            _add_field(message, number, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"inference.{name}"))
        for name in _MESSAGES
    }


CLASSES = _classes()
