import copy
import functools
import sys

import pytest
from hypothesis import HealthCheck, settings

from ipu_bridge import onnx_backend
from ipu_bridge.base.options import DEVICES
from ipu_bridge.runtime import devices

pytest_plugins = ["tests.popart_double.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "run the models of every test here; an error if it is missing"
    parser.addoption("--device", default="simulator", choices=DEVICES[1:], help=text)


def pytest_configure(config):
    kind = config.getoption("--device")
    finding = next(finding for finding in devices.survey() if finding.kind == kind)
    if not finding.available:
        raise pytest.UsageError(f"--device {kind} is not available: {finding.detail}.")


@pytest.fixture(autouse=True, scope="session")
def torch_operators_registered_once():
    """torch builds its table of operators for each export, which is most of a small one's time."""
    with pytest.MonkeyPatch.context() as patch:
        if "torch" in sys.modules:
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            built = functools.cache(ONNXRegistry.from_torchlib)

            def own_copy(*_, **keywords):
                registry = copy.copy(built(**keywords))
                registry.functions = {op: [*found] for op, found in registry.functions.items()}
                return registry

            patch.setattr(ONNXRegistry, "from_torchlib", own_copy)
        yield


@pytest.fixture(autouse=True)
def on_the_device_alone(request, monkeypatch):
    """The host would hide a missing rule, so only tests that ask for it can fall back."""

    def refuse(model, shapes, request, feeding, refusal, build):
        raise refusal

    if not request.node.get_closest_marker("uses_host"):
        monkeypatch.setattr("ipu_bridge.compiler.building.with_host_segments", refuse)


@pytest.fixture(autouse=True)
def device_under_test(request, monkeypatch):
    """Stands in for "auto", except in the tests of that choice and of the simulator itself."""
    kind, choose = request.config.getoption("--device"), devices.choose
    if request.node.get_closest_marker("own_device"):
        return
    # ONNX's backend interface knows only "CPU" and "IPU", and the node tests ask for the first.
    monkeypatch.setitem(onnx_backend._DEVICES, "CPU", kind)
    monkeypatch.setattr(
        devices, "choose", lambda asked, *more: choose(kind if asked == "auto" else asked, *more)
    )
