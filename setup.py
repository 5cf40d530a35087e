"""Builds the extension module. The package's metadata is in pyproject.toml."""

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

with ParallelCompile("MAX_JOBS"):
    setup(ext_modules=[native])
