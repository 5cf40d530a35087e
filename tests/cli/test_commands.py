import json
import time

import numpy as np
import onnx
import pytest

from ipu_bridge.cli import main, progress
from tests.support import assert_close, normal, parse

A, B = normal(2, 3), normal(2, 3, seed=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[n,3] a, float[n,3] b) => (float[n,3] file) { file = Sub(a, b) }"
    onnx.save(parse(text), "m.onnx")
    np.save("a.npy", A)
    np.save("b.npy", np.asfortranarray(B))
    np.savez_compressed("both.npz", b=B, a=A)
    np.savez("ordered.npz", A, B)


@pytest.mark.parametrize(
    "inputs", ["both.npz", "ordered.npz", "a.npy b.npy", "--input b=b.npy --input a=a.npy"]
)
def test_run_reads_and_writes_arrays(inputs):
    assert main(f"run m.onnx -o y.npz {inputs}".split()) == 0
    assert_close(np.load("y.npz")["file"], A - B)


def test_run_prints_json(capsys):
    assert main(["run", "m.onnx", "both.npz", "--json", "--precision", "fp16"]) == 0
    output = json.loads(capsys.readouterr().out)["outputs"]["file"]
    assert_close(np.array(output["data"], output["dtype"]), A - B, 2e-3)


def test_compile_writes_the_lowered_graph(capsys):
    words = "compile m.onnx --shape a=2,3 --shape b=2,3 -o low.onnx --json"
    assert main(words.split()) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["shape"] == [2, 3]
    assert onnx.load("low.onnx").opset_import[0].version == 11


def test_devices_lists_the_simulator(capsys):
    assert main(["devices", "--json"]) == 0
    found = {d["kind"]: d["available"] for d in json.loads(capsys.readouterr().out)["devices"]}
    assert found["simulator"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run missing.onnx", "No such file"),
        ("run a.npy", "not an ONNX model"),
        ("run m.onnx a.npy", "Missing input 'b'"),
        ("run m.onnx m.onnx", "not a whole .npy"),
        ("run m.onnx objects.npy b.npy", "Python objects"),
        ("run m.onnx both.npz -o y.txt", ".npy or .npz"),
        ("compile m.onnx", "--shape a=..."),
        ("compile m.onnx -o m.onnx", "would overwrite the model"),
    ],
)
def test_a_users_error_is_one_message_and_status_2(capsys, words, message):
    np.save("objects.npy", np.array([{}]))
    assert main(words.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_only_long_work_shows_progress(capsys, monkeypatch):
    with progress.progress("Quick"):
        pass
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress("Slow"):
        shown = ""
        for _ in range(1000):
            if "Slow" in (shown := shown + capsys.readouterr().err):
                break
            time.sleep(0.01)
    assert "Slow" in shown
    assert "Quick" not in shown
