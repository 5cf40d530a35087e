"""The `.ipub` files that the release wrote open whole, and survive being saved again."""

import json

import pytest

import ipu_bridge
from ipu_bridge.cli import main
from tests.released.executables import CASES, FOLDER, describe, layers_of
from tests.support import assert_close


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture(params=["as released", "saved again"])
def path(request, name, tmp_path):
    released = FOLDER / f"{name}.ipub"
    if request.param == "as released":
        return released
    with ipu_bridge.load(released) as model:
        model.save(tmp_path / "again.ipub")
    return tmp_path / "again.ipub"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def assert_holds(current, released, where="the model"):
    """The two are equal, but for keys that the release did not have."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in current, f"{where} lacks {key}"
            assert_holds(current[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(current) == len(released), where
        for index, value in enumerate(released):
            assert_holds(current[index], value, f"{where}[{index}]")
    else:
        assert current == released, where


def test_results_match_the_source(name, path):
    case = CASES[name]
    results, expected = ipu_bridge.load(path).run(case.feeds), case.expected()
    assert list(results) == list(expected)
    for output, value in expected.items():
        assert_close(results[output], value, case.tolerance)


def test_the_model_describes_itself_as_it_did(name, path):
    assert_holds(describe(ipu_bridge.load(path), CASES[name]), recorded(name))


def test_the_report_has_its_fields(name, path):
    report, released = ipu_bridge.load(path).report(), recorded(name)["report"]
    del released["estimate"]
    for field, value in released.items():
        if isinstance(value, list):
            for row, cells in zip(getattr(report, field), value, strict=True):
                assert {key: getattr(row, key) for key in cells} == cells
        else:
            assert getattr(report, field) == value


def test_the_command_reports_on_the_file(name, path, capsys):
    assert main(["report", str(path), "--json"]) == 0
    assert_holds(json.loads(capsys.readouterr().out), recorded(name)["report"])


def test_layers_match_the_source(name, path):
    case = CASES[name]
    layers = layers_of(ipu_bridge.load(path), case)
    expected = case.one_batch().expected([node.name for node in case.source.graph.node])
    shared = layers.keys() & expected.keys()
    assert shared
    for layer in shared:
        assert_close(layers[layer].astype(expected[layer].dtype), expected[layer], case.tolerance)
