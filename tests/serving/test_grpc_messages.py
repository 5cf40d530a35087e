"""Our protobuf definitions and parser, against tritonclient's generated messages."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from ipu_bridge import InputError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.grpc import messages
from ipu_bridge.serving.grpc.parsing import SMALL_BYTES, parse
from ipu_bridge.serving.inference.tensors import DTYPES
from ipu_bridge.serving.limits import Rejection

Request = service_pb2.ModelInferRequest
FIELDS = {
    "bool_contents": ["BOOL"],
    "int_contents": ["INT8", "INT16", "INT32"],
    "int64_contents": ["INT64"],
    "uint_contents": ["UINT8", "UINT16", "UINT32"],
    "uint64_contents": ["UINT64"],
    "fp32_contents": ["FP32"],
    "fp64_contents": ["FP64"],
}


def encoded(datatype, shape, contents=None, raw=(), **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return Request(inputs=[tensor], raw_input_contents=raw, **fields).SerializeToString()


def read(data, datatype, max_integers=1000):
    request = parse("ModelInferRequest", data, max_integers)
    return messages.read_tensors(request, "input", {"x": TensorSpec("x", None, DTYPES[datatype])})


@pytest.mark.parametrize("field", FIELDS)
def test_typed_contents_keep_the_extremes_of_each_datatype(field):
    for datatype in FIELDS[field]:
        element, values = DTYPES[datatype], [False, True]
        if datatype != "BOOL":
            limits = np.finfo(element) if element.kind == "f" else np.iinfo(element)
            values = np.array([limits.min, limits.max], element).tolist()
        x = read(encoded(datatype, [2, 1], {field: values}), datatype)["x"]
        assert (x.dtype, x.shape, x.ravel().tolist()) == (element, (2, 1), values)


@pytest.mark.parametrize(
    ("datatype", "contents", "raw", "cause"),
    [
        ("INT8", {"int_contents": [128]}, [], "values that are not INT8"),
        ("UINT16", {"uint_contents": [2**16]}, [], "values that are not UINT16"),
        ("FP32", {"fp64_contents": [1]}, [], "1 values in fp32_contents; got 1 in fp64_contents"),
        ("FP32", {"fp32_contents": [1, 2]}, [], "got 2 in fp32_contents"),
        ("FP32", None, [], "got none"),
        ("FP16", {"fp32_contents": [1]}, [], "needs raw contents"),
        ("FP32", {"fp32_contents": [1]}, [b"1234"], "both raw and typed"),
        ("FP32", None, [b"12345"], "needs 4 bytes; got 5"),
        ("FP32", None, [b"1234", b""], "raw contents for 2"),
    ],
)
def test_contents_that_contradict_their_tensor_are_refused(datatype, contents, raw, cause):
    with pytest.raises(InputError, match=cause):
        read(encoded(datatype, [1], contents, raw), datatype)


def test_a_message_that_would_swell_is_refused_before_it_is_parsed():
    count = SMALL_BYTES
    integers = encoded("INT64", [count], {"int64_contents": [300] * count})
    assert read(integers, "INT64", count + 1)["x"].sum() == 300 * count  # the shape has one more
    for data in (
        integers,
        Request(inputs=[{}] * count).SerializeToString(),
        encoded("INT64", [1], {"bytes_contents": [b""] * count}),
    ):
        with pytest.raises(Rejection, match="raw contents"):
            read(data, "INT64", count)


@settings(max_examples=300)
@given(
    datatype=st.sampled_from(list(DTYPES)),
    shape=st.lists(st.integers(0, 3), max_size=3),
    is_large=st.booleans(),
    edits=st.lists(st.tuples(st.integers(0, 50), st.integers(0, 2), st.binary(max_size=2))),
)
def test_damaged_bytes_give_what_the_reference_reads_or_our_error(datatype, shape, is_large, edits):
    raw = np.arange(np.prod(shape, dtype=int)).astype(DTYPES[datatype]).tobytes()
    data = bytearray(encoded(datatype, shape, raw=[raw], parameters={"k": {"int64_param": 1}}))
    for start, removed, added in edits[:3]:
        data[start : start + removed] = added
    if is_large:  # so that its fields are counted
        data += Request(id="i" * SMALL_BYTES).SerializeToString()
    with contextlib.suppress(*([InputError, Rejection] if edits else [])):
        x, reference = read(bytes(data), datatype)["x"], Request.FromString(bytes(data))
        assert (x.dtype, x.shape) == (DTYPES[datatype], tuple(reference.inputs[0].shape))
        expected = b"".join(reference.raw_input_contents)
        assert x.tobytes() == (bytes(map(bool, expected)) if datatype == "BOOL" else expected)
