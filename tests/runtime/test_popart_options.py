"""`popart_options` and `engine_options`, from the user's argument to PopART's session."""

from typing import Literal, get_args, get_origin

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, OptionError, Trainer
from ipu_bridge.base.popart_fields import FIELDS, Unsigned
from ipu_bridge.base.popart_options import _OWNED
from ipu_bridge.cli import main
from tests.popart_double.backend import Device, InvalidOption
from tests.support import normal, parse

pytestmark = pytest.mark.own_device
X = normal(2, 4)
MODEL = parse("g (float[2, 4] x) => (y) { y = MatMul(x, w) }", w=normal(4, 4))


@pytest.fixture
def pod(machine):
    machine.devices.append(Device(1))
    return machine


def example(kind):
    if get_origin(kind) is Literal:
        return get_args(kind)[-1]
    if get_origin(kind) is list:
        return [example(get_args(kind)[0])] * 2
    if get_origin(kind) is dict:
        return {"a.key": example(get_args(kind)[1])}
    return {bool: True, int: -3, Unsigned: 5, float: 2.5e-7, str: "two words"}[kind]


def test_every_field_reaches_the_session(pod):
    given = {name: example(kind) for name, kind in FIELDS.items() if name not in _OWNED}
    ipu_bridge.compile(MODEL, popart_options=given)(X)
    given["convolutionOptions"]["partialsType"] = "float"
    assert {name: pod.sessions[0].options[name] for name in given} == given


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_outlining": False}, "Did you mean enableOutlining"),
        ({"batchSerializationSettings": {"factr": 2}}, r"mean batchSerializationSettings\.factor"),
        ({"autodiffSettings": 1}, r"mean autodiffSettings\.stitchStrategy"),
        ({"enableOutlining": "false"}, "True or False"),
        ({"defaultBufferingDepth": -1}, "whole number"),
        ({"outlineThreshold": float("nan")}, "a number"),
        ({"autoRecomputation": "standard"}, "one of None, Standard"),
        ({"dotChecks": "Final"}, "a list"),
        ({"lstmOptions": "x"}, "a dict"),
        ({"lstmOptions": {"a": None}}, "a string"),
        ({"replicatedGraphCount": 2}, "Use replicas"),
        ({"accumulationAndReplicationReductionType": "Sum"}, "takes the mean gradient"),
        ({"convolutionOptions": {"partialsType": "half"}}, "Use partials"),
        ({"engineOptions": {"debug.instrument": True}}, "Use engine_options"),
        ({1: 2}, "a name"),
        ([], "a dict"),
    ],
)
def test_bad_options_are_refused_without_an_sdk(given, message):
    with pytest.raises(OptionError, match=message):
        ipu_bridge.compile(MODEL, device="simulator", popart_options=given)


def test_a_number_too_large_for_its_field_names_the_option(pod):
    with pytest.raises(OptionError, match="cannot set numIOTiles: it cannot hold"):
        ipu_bridge.compile(MODEL, popart_options={"numIOTiles": 2**40})(X)


def test_engine_options_are_checked_by_poplar(pod):
    with pytest.raises(OptionError, match="belongs in popart_options"):
        ipu_bridge.compile(MODEL, engine_options={"groupHostSync": True})
    pod.failures["prepare"] = InvalidOption("Unrecognised option 'debug.nothing'")
    with pytest.raises(OptionError, match=r"engine_options.*debug\.nothing"):
        ipu_bridge.compile(MODEL, engine_options={"debug.nothing": 1})(X)


def test_a_file_keeps_them_and_load_overrides_each(pod, tmp_path):
    ipu_bridge.compile(
        MODEL,
        device="simulator",
        popart_options={"groupHostSync": True, "numIOTiles": 32, "customCodelets": ["a.cpp"]},
        engine_options={"opt.useAutoloader": True, "autoReport.all": True},
    ).save(tmp_path / "m.ipub")
    ipu_bridge.load(
        tmp_path / "m.ipub",
        popart_options={"numIOTiles": 64},
        engine_options={"autoReport.all": False},
    )(X)
    found = pod.sessions[0].options
    assert (found["groupHostSync"], found["numIOTiles"], found["customCodelets"]) == (True, 64, [])
    assert found["engineOptions"] == {"opt.useAutoloader": "true", "autoReport.all": "false"}


def test_the_flags_apply_to_a_compiled_file(pod, tmp_path):
    ipu_bridge.compile(MODEL).save(tmp_path / "m.ipub")
    np.save(tmp_path / "x.npy", X)
    flags = ["--popart-options", "groupHostSync=true", "--popart-options", "mergeVarUpdate=All"]
    flags += ["--engine-options", "autoReport.directory=a=b"]
    assert main(["run", str(tmp_path / "m.ipub"), str(tmp_path / "x.npy"), *flags]) == 0
    found = pod.sessions[0].options
    assert (found["groupHostSync"], found["mergeVarUpdate"]) == (True, "All")
    assert found["engineOptions"] == {"autoReport.directory": "a=b"}


def test_a_trainer_gives_them_to_both_graphs(pod):
    options = {"enableStochasticRounding": True}
    learner = Trainer(MODEL, loss="mse", optimizer=SGD(0.1), popart_options=options)
    learner.step(X, X)
    learner.evaluate(X, X)
    assert [s.options["enableStochasticRounding"] for s in pod.sessions] == [True, True]


def test_what_would_reorder_the_states_update_is_refused(pod):
    source = parse("g (float[2, 4] x, float[2, 4] h) => (y, n) { n = Add(h, x) y = Neg(h) }")
    with pytest.raises(OptionError, match="before it is read"):
        ipu_bridge.compile(source, state={"h": "n"}, popart_options={"delayVarUpdates": False})(X)
