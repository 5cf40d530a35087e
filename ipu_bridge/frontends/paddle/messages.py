"""The protobuf messages of Paddle's files, as far as they are read."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "number type name"; a type ending in * is repeated. Enums are read as integers.
_MESSAGES = {
    "Program": "1 Block* blocks",
    "Block": "1 int32 idx, 2 int32 parent_idx, 3 Variable* vars, 4 Operation* ops",
    "Variable": "1 string name, 2 VariableType type, 3 bool persistable, 5 bool is_parameter, "
    "6 bool stop_gradient",
    "VariableType": "1 int32 type, 3 DenseTensor dense_tensor",
    "DenseTensor": "1 Tensor tensor, 2 int32 lod_level",
    "Tensor": "1 int32 data_type, 2 int64* dims",
    "Operation": "1 Slot* inputs, 2 Slot* outputs, 3 string type, 4 Attribute* attrs",
    "Slot": "1 string parameter, 2 string* arguments",
    "Attribute": "1 string name, 2 int32 type, 3 int32 i, 4 float f, 5 bytes s, 6 int32* ints, "
    "7 float* floats, 8 bytes* strings, 10 bool b, 11 bool* bools, 12 int32 block_idx, 13 int64 l, "
    "14 int32* blocks_idx, 15 int64* longs, 16 double* float64s, 17 string var_name, "
    "18 string* vars_name, 19 double float64, 20 Scalar scalar, 21 Scalar* scalars",
    "Scalar": "1 int32 type, 2 bool b, 3 int64 i, 4 double r",
}


def _build() -> descriptor_pool.DescriptorPool:
    described = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", package="paddle")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, kind, name in map(str.split, fields.split(",")):
            label = described.LABEL_REPEATED if kind.endswith("*") else described.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind[0].isupper():
                field.type, field.type_name = described.TYPE_MESSAGE, f".paddle.{kind.rstrip('*')}"
            else:
                field.type = getattr(described, f"TYPE_{kind.rstrip('*').upper()}")
    pool = descriptor_pool.DescriptorPool()  # not the default pool, where Paddle puts its own
    pool.Add(file)
    return pool


_POOL = _build()
ProgramDesc: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("paddle.Program"))
TensorDesc: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("paddle.Tensor"))
