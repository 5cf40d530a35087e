"""Builds the extension modules. The package's metadata is in pyproject.toml."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def dlpack_include_dir() -> str:
    """Where apache-tvm-ffi keeps dlpack.h, found without running that package."""
    spec = find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        raise SystemExit("The build needs dlpack.h: pip install apache-tvm-ffi")
    return str(Path(spec.origin).parent / "include")


def sdk_is_enabled() -> bool:
    """The SDK's enable script puts its headers on CPATH, and its libraries on LIBRARY_PATH."""
    folders = filter(None, os.environ.get("CPATH", "").split(os.pathsep))
    return any(Path(folder, "popart", "session.hpp").exists() for folder in folders)


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


native = Pybind11Extension(
    "ipu_bridge._native",
    sources=files("csrc/*.cpp", "csrc/python/*.cpp"),
    depends=files("csrc/*.hpp", "csrc/python/*.hpp"),
    include_dirs=["csrc", dlpack_include_dir()],
    cxx_std=17,
    # The kernels rely on the vectoriser, which some Pythons' own flags (-O2) leave off.
    extra_compile_args=["-O3", "-fno-trapping-math", "-Wall", "-Wextra"],
)

driver = Pybind11Extension(
    "ipu_bridge._popart",
    sources=files("csrc/driver/*.cpp"),
    depends=files("csrc/*.hpp", "csrc/driver/*.hpp"),
    include_dirs=["csrc", dlpack_include_dir()],
    libraries=["popart", "popdist"],
    # libpopart is built with these. Without them, its `optional` and `any` would be other types.
    define_macros=[
        ("ONNX_NAMESPACE", "onnx"),
        ("optional_CONFIG_SELECT_OPTIONAL", "optional_OPTIONAL_NONSTD"),
        ("any_CONFIG_SELECT_ANY", "any_ANY_NONSTD"),
    ],
    cxx_std=17,
    extra_compile_args=["-Wall"],
)

if not sdk_is_enabled():
    print("The Poplar SDK is not enabled, so the PopART driver is not built.", file=sys.stderr)
with ParallelCompile("MAX_JOBS"):
    setup(ext_modules=[native, driver] if sdk_is_enabled() else [native])
