import array
import ctypes
import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from ipu_bridge._native import IArray, convert_dtype
from ipu_bridge.errors import InputError

BF16 = np.dtype(ml_dtypes.bfloat16)
HALF_MAX = 65504
NUMPY_TYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
FLOAT8_TYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
ALL_TYPES = [*NUMPY_TYPES, "bfloat16", *FLOAT8_TYPES]
ALL_16_BITS = np.arange(2**16, dtype=np.uint16)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
both_kernels = pytest.mark.parametrize(
    "astype", [IArray.astype, IArray._astype_portable], ids=["fastest", "portable"]
)


class Versioned:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, *, max_version):
        return self.source.__dlpack__(max_version=max_version)


class Unversioned:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self):
        return self.source.__dlpack__()


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Edited(Unversioned):
    """NumPy's export with some fields replaced, as another producer might fill them."""

    def __init__(self, source, **fields):
        super().__init__(source)
        self.fields = fields

    def __dlpack__(self):
        capsule = super().__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


every_protocol = pytest.mark.parametrize("export", [np.asarray, Versioned, Unversioned, memoryview])


def noise(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(256, size=size, dtype="u1").view(dtype).reshape(shape)


def assert_holds(wrapped, expected):
    result = wrapped.numpy()
    assert (wrapped.shape(), wrapped.dtype) == (expected.shape, expected.dtype)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.flags.c_contiguous and result.flags.aligned
    assert ctypes.string_at(wrapped.data(), expected.nbytes) == expected.tobytes()
    assert result.ctypes.data == wrapped.data()


def assert_same_floats(actual, expected):
    """Bit for bit, so that the sign of zero counts; but one NaN is as good as another."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(~np.isnan(actual), numbers)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual[numbers].view(bits), expected[numbers].view(bits))


class TestDTypes:
    @pytest.mark.parametrize(
        "row",
        [
            ("float32", 1, 5, "f32", (2, 32), "FLOAT"),
            ("float64", 11, 6, "f64", (2, 64), "DOUBLE"),
            ("float16", 10, 4, "f16", (2, 16), "FLOAT16"),
            ("bfloat16", 16, 22, "bf16", (4, 16), "BFLOAT16"),
            ("bool", 9, 0, "bool", (6, 8), "BOOL"),
            ("uint8", 2, 20, "ui8", (1, 8), "UINT8"),
            ("int64", 7, 3, "i64", (0, 64), "INT64"),
        ],
    )
    def test_every_system_converts_to_every_other(self, row):
        names = dict(zip(["numpy", "onnx", "paddle", "pir", "dlpack", "popart"], row, strict=True))
        for source, value in names.items():
            assert {target: convert_dtype(value, source, target) for target in names} == names

    @pytest.mark.parametrize("name", ALL_TYPES)
    def test_onnx_agrees(self, name):
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
        assert convert_dtype(name, "numpy", "onnx") == code
        assert convert_dtype(np.int32(code), "onnx", "numpy") == name
        assert convert_dtype(np.dtype(name), "numpy", "onnx") == code

    def test_paddle_types_may_be_named(self):
        assert convert_dtype("bfloat16", "paddle", "onnx") == 16

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (("uint32", "numpy", "pir"), "PIR has no counterpart of uint32"),
            ((17, "onnx", "popart"), "PopART has no counterpart of float8_e4m3fn"),
            ((8, "onnx", "numpy"), "ONNX type 8 is unknown"),
            ((True, "onnx", "numpy"), "ONNX type True"),
            ((None, "pir", "numpy"), "type None"),
            (("float8_e5m2fnuz", "paddle", "numpy"), "Paddle type 'float8_e5m2fnuz'"),
            ((1, "onnx", "jax"), "'jax'; the systems are numpy, onnx"),
        ],
    )
    def test_faults(self, arguments, message):
        with pytest.raises(InputError, match=message):
            convert_dtype(*arguments)


class TestWrapping:
    def test_popart_interface(self):
        wrapped = IArray(np.zeros((2, 3, 4), np.float32))
        assert (wrapped.dataType(), wrapped.rank(), wrapped.nelms()) == ("FLOAT", 3, 24)
        assert wrapped.shape() == tuple(map(wrapped.dim, range(3))) == (2, 3, 4)
        for axis in (-1, 3):
            with pytest.raises(InputError, match=f"rank 3 has no axis {axis}"):
                wrapped.dim(axis)

    @every_protocol
    @pytest.mark.parametrize("dtype", NUMPY_TYPES)
    def test_dense_tensors_are_shared(self, export, dtype):
        x = noise((3, 1, 5), dtype)
        wrapped = IArray(export(x))
        assert wrapped.data() == x.ctypes.data
        assert_holds(wrapped, x)

    @pytest.mark.parametrize("export", [np.asarray, Versioned, memoryview])
    def test_read_only_is_shared_and_stays_read_only(self, export):
        x = np.frombuffer(bytes(16), np.int32)
        wrapped = IArray(export(x))
        assert wrapped.data() == x.ctypes.data
        assert not wrapped.numpy().flags.writeable

    @every_protocol
    def test_owner_lives_as_long_as_any_view_and_no_longer(self, export):
        x = np.arange(5)
        owner, wrapped = weakref.ref(x), IArray(export(x))
        del x
        gc.collect(0)
        assert owner() is not None
        view = wrapped.numpy()
        del wrapped
        assert owner() is not None
        assert view.tolist() == [0, 1, 2, 3, 4]
        del view
        assert owner() is None

    @every_protocol
    @pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
    def test_rank_0_and_empty(self, export, shape):
        x = np.full(shape, 7, np.int64)
        wrapped = IArray(export(x))
        assert wrapped.nelms() == x.size
        assert_holds(wrapped, x)
        assert_holds(wrapped.astype(np.int32), x.astype(np.int32))

    @pytest.mark.parametrize("dtype", [*ALL_TYPES, np.longlong])
    def test_numpy_scalars(self, dtype):
        assert_holds(IArray(np.dtype(dtype).type(1)), np.ones((), dtype))

    def test_bfloat16_arrays(self):
        x = noise((4, 5), BF16)
        assert IArray(x).data() == x.ctypes.data
        assert_holds(IArray(x.T), x.T)

    @every_protocol
    def test_unaligned(self, export):
        x = noise(81, "u1")[1:].view(np.int64)
        assert not x.flags.aligned
        assert_holds(IArray(export(x)), x)

    @pytest.mark.parametrize("export", [np.asarray, memoryview])
    @pytest.mark.parametrize("dtype", ["int16", "float32", "complex64"])
    def test_other_byte_order(self, export, dtype):
        x = np.arange(6).reshape(2, 3).astype(dtype)
        assert_holds(IArray(export(x.astype(x.dtype.newbyteorder()).T)), x.T)

    def test_other_producers(self):
        x = np.arange(3, dtype=np.float32)
        assert_holds(IArray(array.array("f", x)), x)
        assert_holds(IArray((ctypes.c_float * 3)(*x)), x)
        assert_holds(IArray(onnxruntime.OrtValue.ortvalue_from_numpy(x)), x)
        assert_holds(IArray(Edited(x, strides=None)), x)
        assert_holds(IArray(Edited(x[:2], byte_offset=4)), x[1:])
        assert type(IArray(np.ma.array(x)).numpy()) is np.ndarray

    @pytest.mark.parametrize(
        ("tensor", "message"),
        [
            (np.array([None]), "dtype object"),
            (np.array(["a"]), "dtype .U1"),
            (np.bytes_(b"a"), "dtype .S1"),
            (np.zeros(2, "V2"), "dtype .V2"),
            (np.zeros(2, "datetime64[s]"), "dtype datetime64"),
            (np.zeros(2, ml_dtypes.int4), "dtype int4"),
            (np.ma.array([1, 2], mask=[0, 1]), "masked"),
            ([1.0], "NumPy array.*got list"),
            (Edited(np.ones(2), device_type=2), "device type 2; move it to the CPU"),
            (Edited(np.ones(2), lanes=4), "4 lanes"),
            (Edited(np.ones(2), bits=4), "4 bits"),
            (Edited(np.ones(2), data=None), "no data"),
            (Versioned(np.ones(2, BF16)), "Cannot read the memory of this Versioned"),
        ],
    )
    def test_refusals(self, tensor, message):
        with pytest.raises(InputError, match=message):
            IArray(tensor)

    def test_a_refused_export_is_released(self):
        x = np.ones(2)
        owner = weakref.ref(x)
        with pytest.raises(InputError):
            IArray(Edited(x, device_type=2))
        del x
        assert owner() is None


@st.composite
def views(draw):
    rank = draw(st.integers(1, 5))
    side = {1: 300, 2: 300, 3: 40, 4: 12, 5: 7}[rank]
    shape = draw(st.tuples(*[st.integers(1, 4) | st.integers(1, side)] * rank))
    x = noise(shape, draw(st.sampled_from(["u1", "f2", "f4", "i8", "c16"])))
    steps = st.builds(slice, st.none(), st.none(), st.sampled_from([1, 1, -1, 2, 3, -2, 5]))
    x = x[tuple(draw(steps | st.slices(extent)) for extent in shape)]
    if draw(st.booleans()):
        x = np.broadcast_to(x, (draw(st.integers(1, 20)), *x.shape))
    return x.transpose(draw(st.permutations(range(x.ndim))))


class TestGather:
    @settings(seeded, max_examples=600)
    @given(views(), st.sampled_from([np.asarray, Versioned, memoryview]))
    def test_random_views(self, view, export):
        assert_holds(IArray(export(view)), view)

    @pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c16"])
    @pytest.mark.parametrize("shape", [(16, 16), (17, 33), (257, 321), (3, 6001), (6001, 3)])
    @pytest.mark.parametrize("channels", [1, 2, 3, 5])
    def test_edges_of_tiles(self, dtype, shape, channels):
        x = noise((*shape, channels), dtype)
        swapped = x.transpose(1, 0, 2)
        for view in (swapped, swapped[::-1], swapped[:, ::-1], x.T, x[:, ::-1], x[..., ::-1]):
            assert_holds(IArray(view), view)

    def test_overlapping_windows_and_odd_strides(self):
        windows = np.lib.stride_tricks.sliding_window_view(noise((40, 40), "f4"), (9, 9))
        assert_holds(IArray(windows), windows)
        field = noise((20, 30), np.dtype([("tag", "u1"), ("value", "f4")]))["value"].T
        assert_holds(IArray(field), field)

    def test_threads_do_not_disturb_each_other(self):
        x = np.arange(2**18).reshape(512, 512).T
        results = []
        threads = [
            threading.Thread(target=lambda: results.append(IArray(x).astype("int32")))
            for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [np.array_equal(result.numpy(), x) for result in results] == [True] * 4


def check_narrowing_to_half(astype, x):
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)
        beyond = np.isfinite(exact) & (np.abs(exact) > HALF_MAX)
        expected = np.where(beyond, np.copysign(HALF_MAX, exact), exact).astype(np.float16)
    result = astype(IArray(x), np.float16)
    assert_same_floats(result.numpy(), expected)
    assert result.saturated == beyond.any()


@both_kernels
class TestConversions:
    @pytest.mark.parametrize("wide", [np.float32, np.float64, BF16])
    def test_widening_every_half(self, astype, wide):
        x = ALL_16_BITS.view(np.float16)
        with np.errstate(invalid="ignore"):
            expected = x.astype(np.float32).astype(wide)
        assert_same_floats(astype(IArray(x), wide).numpy(), expected)

    def test_every_bfloat16(self, astype):
        x = ALL_16_BITS.view(BF16)
        assert_same_floats(astype(IArray(x), np.float32).numpy(), x.astype(np.float32))
        check_narrowing_to_half(astype, x)

    @pytest.mark.parametrize("wide", [np.float32, np.float64])
    def test_every_half_and_both_sides_of_every_tie(self, astype, wide):
        halves = ALL_16_BITS[:0x7C00].view(np.float16).astype(wide)
        ties = (halves[1:] + halves[:-1]) / 2
        x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        check_narrowing_to_half(astype, np.concatenate([x, -x]))

    @pytest.mark.parametrize("wide", [np.float32, np.float64])
    def test_random_bits_to_half(self, astype, wide):
        check_narrowing_to_half(astype, noise(100_003, wide))

    @seeded
    @given(hnp.arrays(st.sampled_from([np.float32, np.float64]), st.integers(0, 40)))
    def test_any_floats_to_half(self, astype, x):
        check_narrowing_to_half(astype, x)

    @pytest.mark.parametrize("wide", [np.float32, np.float64])
    def test_one_special_value_in_any_lane(self, astype, wide):
        just_beyond = np.nextafter(wide(HALF_MAX), np.inf)
        for value in (HALF_MAX, just_beyond, -65520, np.finfo(wide).min, np.inf, -np.inf, np.nan):
            for position in range(19):
                x = np.zeros(19, wide)
                x[position] = value
                check_narrowing_to_half(astype, x)

    def test_float32_to_bfloat16_around_every_tie(self, astype):
        low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
        x = (ALL_16_BITS.astype(np.uint32)[:, None] << 16 | low).view(np.float32)
        with np.errstate(invalid="ignore"):
            expected = x.astype(BF16)
        assert_same_floats(astype(IArray(x), BF16).numpy(), expected)

    def test_between_float32_and_float64(self, astype):
        with np.errstate(invalid="ignore", over="ignore"):
            x = noise(50_001, np.float64)
            x = np.append(x[np.isfinite(x.astype(np.float32))], [np.inf, -np.inf, np.nan])
            x = np.append(x, np.nextafter(float(np.finfo(np.float32).max), np.inf))
            narrow = x.astype(np.float32)
        assert_same_floats(astype(IArray(x), np.float32).numpy(), narrow)
        assert_same_floats(astype(IArray(narrow), np.float64).numpy(), narrow.astype(np.float64))

    @pytest.mark.parametrize(("narrow", "wide"), [("int32", "int64"), ("uint32", "uint64")])
    def test_integers_there_and_back(self, astype, narrow, wide):
        x = noise(1003, narrow)
        x[:2] = np.iinfo(narrow).min, np.iinfo(narrow).max
        assert_holds(astype(IArray(x), wide), x.astype(wide))
        assert_holds(astype(IArray(x.astype(wide)), narrow), x)

    @pytest.mark.parametrize(
        ("wide", "narrow", "value"),
        [
            *(("int64", "int32", v) for v in (2**31, -(2**31) - 1, 2**63 - 1, -(2**63))),
            *(("uint64", "uint32", v) for v in (2**32, 2**64 - 1)),
            *(("float64", "float32", v) for v in (3.5e38, -1e300)),
        ],
    )
    @pytest.mark.parametrize("index", [(0, 0), (1, 20), (2, 22_000)])
    def test_the_first_misfit_is_named(self, astype, wide, narrow, value, index):
        x = np.zeros((3, 22_001), wide)
        x[index] = x[-1, -1] = value
        with pytest.raises(InputError) as error:
            astype(IArray(x), narrow)
        assert f"{value} at index {list(index)} does not fit in {narrow}" in str(error.value)

    @pytest.mark.parametrize("dtype", [np.dtype("int64"), np.int64, np.longlong, "int64"])
    def test_the_right_type_is_left_alone(self, astype, dtype):
        wrapped = IArray(np.ones(2, np.int64))
        assert astype(wrapped, dtype) is wrapped
        assert not wrapped.saturated

    @pytest.mark.parametrize(
        ("dtype", "message"),
        [
            ("int32", "Cannot convert float32 to int32"),
            (np.dtype("float32").newbyteorder(), "byte order"),
            (object, "dtype object"),
            ("half-ish", "not a NumPy dtype"),
        ],
    )
    def test_other_targets_are_refused(self, astype, dtype, message):
        with pytest.raises(InputError, match=message):
            astype(IArray(np.ones(2, np.float32)), dtype)
