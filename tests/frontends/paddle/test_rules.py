"""Every Paddle rule against Paddle itself, in PIR and in the legacy format.

Paddle 2 writes the legacy programs. It lives in an environment of its own, whose Python is named
by PADDLE2_PYTHON; `make test` sets that up.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.frontends import reading
from ipu_bridge.frontends.paddle import rules
from ipu_bridge.frontends.paddle.legacy import read_legacy
from ipu_bridge.frontends.paddle.pir import read_pir
from ipu_bridge.frontends.paddle.registry import RULES
from tests.support import assert_close, onnx_runtime

ROOT = Path(__file__).parents[3]
FAMILIES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("[!_]*.py"))
TOLERANCE = 2e-5


def check(folder):
    if (folder / "failure.txt").exists():
        pytest.fail((folder / "failure.txt").read_text()[-300:])
    expected = list(np.load(folder / "expected.npz").values())
    export_onnx(reading.read(folder / "model"), folder / "model.onnx")
    converted = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(converted, full_check=True)
    feeds = {v.name: np.load(folder / "inputs.npz")[v.name] for v in converted.graph.input}
    runs = [onnx_runtime(converted, feeds)]
    if folder.name.endswith("-refused"):
        with pytest.raises(ipu_bridge.CompileError):
            ipu_bridge.compile(folder / "model", host_fallback=False).run(feeds)
    uses_host = folder.name.endswith("-refused")
    runs.append(ipu_bridge.compile(folder / "model", host_fallback=uses_host).run(feeds).values())
    for results in runs:
        for got, wanted in zip(results, expected, strict=True):
            assert_close(got, wanted, TOLERANCE)


def operator_types(block):
    for operation in block.operations:
        yield operation.type
        for inner in operation.blocks:
            yield from operator_types(inner)


@pytest.fixture(scope="module")
def exporters():
    """By format. What they log goes to the report of the test that fails."""
    if not importlib.util.find_spec("paddle") or "PADDLE2_PYTHON" not in os.environ:
        pytest.skip("needs Paddle 3, and Paddle 2 at PADDLE2_PYTHON")

    def start(python):
        command = [python, "-m", "tests.frontends.paddle.export_cases"]
        return subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True)

    with start(sys.executable) as pir, start(os.environ["PADDLE2_PYTHON"]) as legacy:
        yield {"pir": pir, "legacy": legacy}


@pytest.mark.uses_host
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, exporters, tmp_path):
    for form, exporter in exporters.items():
        print(family, tmp_path / form, file=exporter.stdin, flush=True)
    assert [exporter.stdout.readline() for exporter in exporters.values()] == ["0\n", "0\n"]

    failures = []
    for folder in sorted(tmp_path.glob("*/*")):
        try:
            check(folder)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{folder}: {' '.join(str(error).split())[-700:]}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)

    programs = [read_pir(path.read_bytes()) for path in tmp_path.glob("*/*/model.json")]
    programs += [read_legacy(path.read_bytes()) for path in tmp_path.glob("*/*/model.pdmodel")]
    tested = {RULES.get(name) for program in programs for name in operator_types(program.main)}
    own = {name: f for name, f in RULES.items() if f.__module__ == f"{rules.__name__}.{family}"}
    untested = [name for name, function in own.items() if function not in tested]
    assert not untested or "PADDLE_CASES" in os.environ


def test_every_family_of_rules_has_cases():
    assert {function.__module__.rpartition(".")[2] for function in RULES.values()} <= set(FAMILIES)
