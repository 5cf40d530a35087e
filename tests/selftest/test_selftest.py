import dataclasses
import json
import subprocess
import sys

import pytest

import ipu_bridge
from ipu_bridge.autodiff.registry import RULES
from ipu_bridge.cli import main
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.selftest import checks, graphs, stored_operators
from ipu_bridge.selftest.cases import FAMILIES
from tests.popart_double.backend import Device
from tests.support import lowered_ops

pytestmark = pytest.mark.own_device


def test_it_passes_on_the_simulator(tmp_path):
    assert main(["selftest", "--device", "simulator", "-o", str(tmp_path / "s.json")]) == 0
    record = json.loads((tmp_path / "s.json").read_text())
    assert (record["ok"], record["complete"], len(record["speed"])) == (True, True, 3)
    assert {check["status"] for check in record["checks"]} == {"passed"}


def test_the_cases_cover_every_operator_and_gradient():
    inferred, trained = set(), {"Dropout"}  # which has a check of its own
    for cases in FAMILIES.values():
        for precision in checks.TOLERANCES:
            source, _ = graphs.side_by_side(cases)
            inferred.update(lowered_ops(ipu_bridge.compile(source, precision=precision)))
        if smooth := list(filter(checks._trains, cases)):
            source, _ = graphs.with_loss(smooth)
            trainer = ipu_bridge.Trainer(source, loss="output", optimizer=ipu_bridge.SGD(1))
            trained.update(node.op_type for node in trainer._current().segments[0].model.graph)
    assert OPERATORS.keys() - inferred - trained == {c.op_type for c in stored_operators.CASES}
    assert (RULES.keys() & inferred) - trained <= {"Identity", "Cast"}


def test_it_passes_on_the_double(machine):
    machine.devices += [Device(1), Device(2)]
    results = list(checks.all_checks({"device": "ipu"}, 2))
    assert [result for result in results if result.status != "passed"] == []


def test_a_wrong_kernel_and_a_refused_one_are_named(machine, monkeypatch):
    machine.devices.append(Device(1))
    create = machine.create_session

    def faulty(model, *arguments):
        if b"Softsign" in model:
            raise ValueError("no such kernel")
        return create(model.replace(b'"\x03Cos', b'"\x03Sin'), *arguments)

    monkeypatch.setattr(machine, "create_session", faulty)
    where, cases = {"device": "ipu"}, FAMILIES["functions"]
    results = checks._by_case("operators", cases, checks._outputs, where, "fp32")
    failed = {r.name: dataclasses.asdict(r) for r in results if r.status == "failed"}
    assert list(failed) == ["Cos", "Softsign"]
    assert failed["Cos"]["error"] > 0.5
    assert "no such kernel" in failed["Softsign"]["note"]


def test_a_missing_device_is_a_failure(machine, tmp_path, capsys):
    assert main(["selftest", "-o", str(tmp_path / "s.json")]) == 2
    assert "not available" in capsys.readouterr().err
    command = [sys.executable, "-m", "pytest", "--device", "ipu", "--collect-only", __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "not available" in done.stderr) == (4, True)
