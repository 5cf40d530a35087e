"""Times IArray's gather and conversions against NumPy, and shows that wrapping copies nothing.

A speed-up above 1 means that IArray is faster. Run it on Linux: python benchmarks/gather.py
"""

from __future__ import annotations

import mmap
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from ipu_bridge.base.tensors import IArray, to_iarray

ROUNDS = 15
CONVERSIONS = [
    ("int64", "int32"),
    ("uint64", "uint32"),
    ("float64", "float32"),
    ("float64", "float16"),
    ("float32", "float16"),
    (ml_dtypes.bfloat16, "float16"),
    (ml_dtypes.bfloat16, "float32"),
    ("int32", "int64"),
    ("uint32", "uint64"),
    ("float16", "float32"),
    ("float16", "float64"),
    ("float16", ml_dtypes.bfloat16),
    ("float32", "float64"),
    ("float32", ml_dtypes.bfloat16),
]


def sample(*shape: int, dtype: np.typing.DTypeLike = "float32") -> np.ndarray:
    return (np.random.default_rng(0).random(shape, np.float32) * 200).astype(dtype)


def views() -> Iterator[tuple[str, np.ndarray]]:
    matrix = sample(2048, 2048)
    yield "transpose 2048x2048", matrix.T
    yield "transpose 1500x1000", sample(1500, 1000).T
    yield "transpose 4000x4000", sample(4000, 4000).T
    yield "transpose 64x64", sample(64, 64).T
    for dtype in ("uint8", "float16", "int64"):
        yield f"transpose 1500x1000 {dtype}", sample(1500, 1000, dtype=dtype).T
    for channels, side, dtype in [(3, 224, "float32"), (3, 224, "uint8"), (64, 56, "float32")]:
        nhwc = sample(8, side, side, channels, dtype=dtype)
        nchw = sample(8, channels, side, side, dtype=dtype)
        yield f"NHWC to NCHW, C={channels} {dtype}", nhwc.transpose(0, 3, 1, 2)
        yield f"NCHW to NHWC, C={channels} {dtype}", nchw.transpose(0, 2, 3, 1)
    yield "attention heads", sample(8, 128, 12, 64).transpose(0, 2, 1, 3)
    yield "every other row", matrix[::2]
    yield "half of the columns", matrix[:, :1024]
    yield "one column", matrix[:, 7]
    yield "every other column", matrix[:, ::2]
    yield "every third column", matrix[:, ::3]
    yield "rows reversed", matrix[::-1]
    yield "columns reversed", matrix[:, ::-1]
    image = sample(1080, 1920, 3, dtype="uint8")
    yield "BGR to RGB uint8", image[..., ::-1]
    yield "mirrored image uint8", image[:, ::-1]
    yield "broadcast row", np.broadcast_to(matrix[0], matrix.shape)
    yield "broadcast column", np.broadcast_to(matrix[:, :1], matrix.shape)
    yield "broadcast scalar", np.broadcast_to(matrix[0, 0], matrix.shape)


def compare(name: str, ours: Callable[[], IArray], theirs: Callable[[], np.ndarray]) -> None:
    """Alternates the two and keeps the best time of each, so that noise hits both alike."""
    if not np.array_equal(ours().numpy(), theirs()):
        raise SystemExit(f"{name}: the results differ")
    calls = max(1, int(1e-3 / timeit.timeit(theirs, number=1)))
    times = [[timeit.timeit(f, number=calls) for f in (ours, theirs)] for _ in range(ROUNDS)]
    our_us, their_us = np.min(times, axis=0) / calls * 1e6
    print(f"  {name:34}{our_us:10.1f}{their_us:10.1f}{their_us / our_us:9.2f}x")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class DLPackOnly:
    def __init__(self, array: np.ndarray) -> None:
        self.__dlpack__ = array.__dlpack__


def show_zero_copy() -> None:
    dense = np.ones(2**28, np.float32)
    print("Wrapping a dense 1 GiB tensor")
    for name, tensor in [("NumPy", dense), ("DLPack", DLPackOnly(dense)), ("buffer", dense.data)]:
        before = resident_bytes()
        wrapped = to_iarray(tensor)
        growth = (resident_bytes() - before) // 1024
        same = wrapped.data() == dense.ctypes.data
        print(f"  {name:8}same address: {same}, resident memory: {growth:+} KiB")

    def use() -> object:
        array = IArray(dense)
        return array.shape(), array.dtype, array.numpy()

    best = min(timeit.repeat(use, number=1000, repeat=50)) / 1000
    print(f"  IArray(x), shape(), dtype and numpy() together: {best * 1e6:.2f} us")


def main() -> None:
    columns = f"{'ours, us':>10}{'NumPy, us':>10}{'speed-up':>10}"
    print(f"{'Against ascontiguousarray (float32)':36}{columns}")
    for name, view in views():
        compare(name, partial(IArray, view), partial(np.ascontiguousarray, view))
    print(f"{'Against astype (1M values)':36}{columns}")
    for source, target in CONVERSIONS:
        array = sample(2**20, dtype=source)
        name = f"{array.dtype} to {np.dtype(target)}"
        compare(name, partial(IArray(array).astype, target), partial(array.astype, target))
    show_zero_copy()


if __name__ == "__main__":
    main()
