import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ipu_bridge
from ipu_bridge._native import convert_dtype
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.errors import InputError

SHARED_TYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2"),
]
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["paddle", "torch"])
def framework(request):
    return pytest.importorskip(request.param)


def assert_holds(tensor, expected):
    np.testing.assert_array_equal(to_iarray(tensor).numpy(), expected, strict=True)


def test_no_framework_is_imported():
    script = (
        "import sys; from ipu_bridge.base.tensors import *; to_iarray(b'a'); from_numpy_like(1);"
        "sys.exit('paddle' in sys.modules or 'torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(ipu_bridge.__path__[0]).parent, check=True
    )


def test_numpy_passes_through():
    wrapped = to_iarray(VALUES)
    assert wrapped.data() == VALUES.ctypes.data
    assert to_iarray(wrapped) is wrapped
    assert from_numpy_like(VALUES)(VALUES) is VALUES
    assert from_numpy_like(VALUES.data)(VALUES) is VALUES


@pytest.mark.parametrize("value", [[1, 2], (1.0,), 3, 2.5, None, "text", {"x": VALUES}])
def test_what_is_no_tensor_is_told_what_is(value):
    with pytest.raises(
        InputError, match=rf"NumPy array, a paddle.Tensor.*got {type(value).__name__}"
    ):
        to_iarray(value)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_paddle_inputs(paddle, dtype):
    tensor, expected = paddle.to_tensor(VALUES).astype(dtype), VALUES.astype(dtype)
    tensor.stop_gradient = False
    assert to_iarray(tensor).data() == tensor.data_ptr()
    assert not tensor.stop_gradient
    assert_holds(tensor, expected)
    assert_holds(tensor.transpose([2, 0, 1]), expected.transpose(2, 0, 1))
    for index in (np.s_[1], np.s_[:, 1:, ::-2], np.s_[1, 2, 3], np.s_[:0]):
        assert_holds(tensor[index], expected[index])


def test_paddle_parameters(paddle):
    weight = paddle.nn.Linear(2, 3).weight
    assert to_iarray(weight).data() == weight.data_ptr()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_paddle_static_graph_tensors(paddle, dtype):
    tensor = paddle.to_tensor(VALUES).astype(dtype)
    assert to_iarray(tensor.get_tensor()).data() == tensor.data_ptr()
    assert_holds(tensor.get_tensor(), VALUES.astype(dtype))


def test_paddle_lod_is_refused(paddle):
    tensor = paddle.ones([3, 1])
    tensor.get_tensor().set_lod([[0, 1, 3]])
    for ragged in (tensor, tensor.get_tensor()):
        with pytest.raises(InputError, match=r"has LoD.*pad"):
            to_iarray(ragged)


def test_paddle_sparse_is_refused(paddle):
    with pytest.raises(InputError, match="sparse"):
        to_iarray(paddle.ones([2, 2]).to_sparse_coo(2))


@pytest.mark.parametrize("name", SHARED_TYPES)
def test_paddle_agrees_with_the_dtype_table(paddle, name):
    spelling = name.replace("float", "fp").replace("bfp", "bf").upper()
    code = int(getattr(paddle.base.core.VarDesc.VarType, spelling))
    assert convert_dtype(name, "numpy", "paddle") == code


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_inputs(torch, dtype):
    tensor = torch.tensor(VALUES, dtype=getattr(torch, dtype), requires_grad=True)
    expected = VALUES.astype(dtype)
    assert to_iarray(tensor).data() == tensor.data_ptr()
    assert_holds(tensor, expected)
    assert_holds(tensor.permute(2, 0, 1), expected.transpose(2, 0, 1))
    assert_holds(tensor[:1].expand(5, 3, 4), expected[[0] * 5])
    for index in (np.s_[1], np.s_[:, 1:, ::2], np.s_[1, 2, 3], np.s_[:0]):
        assert_holds(tensor[index], expected[index])


def test_torch_lazy_conjugates_and_negations(torch):
    values = np.array([1 + 2j, 3 - 4j], np.complex64)
    conjugate = torch.tensor(values).conj()
    assert conjugate.is_conj() and conjugate.imag.is_neg()
    assert_holds(conjugate, values.conj())
    assert_holds(conjugate.imag, -values.imag)


def test_torch_without_dense_memory_is_refused(torch):
    with pytest.raises(InputError, match="meta"):
        to_iarray(torch.ones(2, device="meta"))
    with pytest.raises(InputError, match="strided"):
        to_iarray(torch.ones(2).to_sparse())


def test_an_input_outlives_its_tensor(framework):
    wrapped = to_iarray(framework.full([1000], 7.0))
    others = [framework.zeros([1000]) for _ in range(20)]
    assert wrapped.data() not in [other.data_ptr() for other in others]
    assert (wrapped.numpy() == 7).all()


@pytest.mark.parametrize("dtype", SHARED_TYPES)
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3)])
def test_results_become_the_frameworks_tensors(framework, dtype, shape):
    result = np.ones(shape, dtype)
    tensor = from_numpy_like(framework.ones([1]))(result)
    assert isinstance(tensor, framework.Tensor)
    assert tuple(tensor.shape) == shape
    assert str(tensor.dtype).rpartition(".")[2].lower() == dtype
    if result.size and dtype not in ("uint32", "uint64"):
        assert (tensor.data_ptr() == result.ctypes.data) == (framework.__name__ == "torch")
    assert_holds(tensor, result)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_result_lives_as_long_as_its_tensor(framework, dtype):
    result = VALUES.astype(dtype)
    owner, tensor = weakref.ref(result), from_numpy_like(framework.ones([1]))(result)
    del result
    assert (owner() is not None) == (framework.__name__ == "torch")
    assert tensor.to(framework.float32).tolist() == VALUES.tolist()
    del tensor
    assert owner() is None


def test_results_that_cannot_be_shared_are_copied(framework):
    convert = from_numpy_like(framework.ones([1]))
    assert convert(VALUES[::-1]).tolist() == VALUES[::-1].tolist()
    constant = np.frombuffer(bytes(8), np.float32)
    assert convert(constant).data_ptr() != constant.ctypes.data


@pytest.mark.parametrize("dtype", ["uint16", "float8_e4m3fnuz", "object"])
def test_a_result_type_that_paddle_lacks_is_refused(paddle, dtype):
    with pytest.raises(InputError, match=dtype):
        from_numpy_like(paddle.ones([1]))(np.ones(2, dtype))
