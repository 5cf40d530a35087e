"""Build the real driver against the double, by way of setup.py as an SDK's owner would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

import ipu_bridge
from ipu_bridge import _native
from ipu_bridge.runtime import devices
from tests.popart_double import backend, session_options

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "driver"
    with filelock.FileLock(f"{folder}.lock"):
        if not list(folder.glob("ipu_bridge/_popart*")):
            (folder / "ipu_bridge").mkdir(parents=True, exist_ok=True)
            shutil.copy(_native.__file__, folder / "ipu_bridge")  # so that it counts as built
            for library in ("libpopart.a", "libpopdist.a"):
                (folder / library).write_bytes(b"!<arch>\n")
            (folder / "popart").mkdir(exist_ok=True)
            (folder / "popart/sessionoptions.hpp").write_text(session_options.header())
            sdk = {
                "CPATH": f"{Path(__file__).with_name('include')}{os.pathsep}{folder}",
                "LIBRARY_PATH": str(folder),
                "CXXFLAGS": "-O0 -g0",
            }
            command = [sys.executable, "setup.py", "build_ext", "-b", folder, "-t", folder / "temp"]
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | sdk, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-4000:]
    return str(folder / "ipu_bridge")


@pytest.fixture
def machine(driver_folder, monkeypatch):
    """An SDK is installed. It has no IPUs until the test adds them."""
    if devices.survey()[1].available:
        pytest.skip("a real driver is loaded")
    monkeypatch.setattr(backend, "current", backend.Machine())
    monkeypatch.setattr(ipu_bridge, "__path__", [*ipu_bridge.__path__, driver_folder])
    monkeypatch.setattr(devices, "_announced", set())
    for variable in ("POPLAR_IPUMODEL", "POPART_CACHE_DIR", "POPXL_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    yield backend.current
    sys.modules.pop("ipu_bridge._popart", None)
