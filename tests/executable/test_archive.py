import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.dialect.values import stored
from tests.support import assert_close, lowered_graph, normal, onnx_runtime, parse

X = {"x": normal(2, 4), "ids": np.array([2, 0])}
SOURCE = parse(
    """g (float[N, 4] x, int64[N] ids) => (y, best) {
    [first] a = MatMul(x, w) e = Gather(w, ids) b = Add(a, e) [last] y = Gelu(b)
    best = ArgMax<axis = 1>(y) }""",
    w=normal(4, 4),
)
OPTIONS = {"batch_size": 2, "precision": "fp16", "num_ipus": 2, "target": "bow"}


@pytest.fixture
def saved(tmp_path):
    ipu_bridge.compile(SOURCE, device="simulator", **OPTIONS).save(tmp_path / "m.ipub")
    return tmp_path / "m.ipub"


def same(got, expected):
    return list(got) == list(expected) and all(np.array_equal(got[n], expected[n]) for n in got)


def test_a_loaded_model_is_the_saved_one_and_is_not_lowered_again(saved, monkeypatch, tmp_path):
    model, layers = ipu_bridge.compile(SOURCE, **OPTIONS), {}
    monkeypatch.setattr("ipu_bridge.compiler.building.lower", None)
    loaded = ipu_bridge.load(saved)
    assert same(loaded.run(X, on_layer=layers.__setitem__), model.run(X))
    assert list(layers) == ["e", "b", "last", "best"]
    assert (loaded.signature, loaded.report()) == (model.signature, model.report())
    assert loaded(X["x"][:1], X["ids"][:1])[0].shape == (1, 4)
    weight = stored(lowered_graph(loaded).initializers["w"])
    assert (weight.flags.owndata, weight.flags.writeable, weight.ctypes.data % 64) == (
        False,
        False,
        0,
    )
    loaded.save(tmp_path / "again.ipub")
    assert (tmp_path / "again.ipub").read_bytes() == saved.read_bytes()


def test_saving_is_reproducible_in_another_process(saved, tmp_path):
    onnx.save(SOURCE, tmp_path / "m.onnx")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "ipu_bridge", "compile", "m.onnx", "-o", "other.ipub", *flags]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "other.ipub").read_bytes() == saved.read_bytes()


def test_a_file_of_format_version_1_opens():
    model = ipu_bridge.load(Path(__file__).with_name("version_1.ipub"))
    for got, wanted in zip(model.run(X).values(), onnx_runtime(SOURCE, X), strict=True):
        assert_close(got, wanted, 2e-3)
    assert (model.report().target, model.report().num_ipus) == ("bow", 2)


def test_unpacked_it_is_an_onnx_model(saved, tmp_path):
    zipfile.ZipFile(saved).extractall(tmp_path / "parts")
    weights = {t.name: t for t in onnx.load(tmp_path / "parts/graph.onnx").graph.initializer}
    assert_close(onnx.numpy_helper.to_array(weights["w"]), normal(4, 4).astype("f2"), 0)


def test_damaging_any_byte_gives_an_error_or_the_same_outputs(saved, tmp_path):
    data, expected, refused = saved.read_bytes(), ipu_bridge.load(saved).run(X), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        (tmp_path / "d.ipub").write_bytes(damaged)
        try:
            assert same(ipu_bridge.load(tmp_path / "d.ipub").run(X), expected)
        except ipu_bridge.FileError:
            refused += 1
    assert refused > 0.8 * len(data)


def test_wrong_cut_and_newer_files_are_named(saved, tmp_path):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "newer.ipub", "w") as new:
        new.writestr(
            "manifest.json",
            json.dumps(json.loads(old.read("manifest.json")) | {"format_version": 99}),
        )
    (tmp_path / "cut.ipub").write_bytes(saved.read_bytes()[:-30])
    onnx.save(SOURCE, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **X)
    causes = {
        "newer.ipub": "newer than",
        "cut.ipub": "truncated",
        "m.onnx": "not an .ipub",
        "x.npz": "not an .ipub",
        "none": "No such",
    }
    for name, cause in causes.items():
        with pytest.raises(ipu_bridge.FileError, match=f"{name}.*{cause}"):
            ipu_bridge.load(tmp_path / name)


def test_a_save_that_is_killed_leaves_the_old_file(saved):
    before = saved.read_bytes()
    code = """
import os, sys, zipfile, ipu_bridge
model = ipu_bridge.load(sys.argv[1])
zipfile.ZipFile.writestr = lambda archive, *_: (archive.fp.flush(), os.kill(os.getpid(), 9))
model.save(sys.argv[1])"""
    assert (
        subprocess.run([sys.executable, "-c", code, saved], capture_output=True).returncode
        == -signal.SIGKILL
    )
    assert saved.read_bytes() == before


def test_the_commands_take_an_executable_but_do_not_recompile_it(saved, tmp_path, capsys):
    np.savez(tmp_path / "x.npz", **X)
    assert main(["run", str(saved), str(tmp_path / "x.npz"), "-o", str(tmp_path / "y.npz")]) == 0
    assert same(dict(np.load(tmp_path / "y.npz")), ipu_bridge.load(saved).run(X))
    assert main(["report", str(saved)]) == 0
    assert "2 bow IPUs" in capsys.readouterr().out
    assert main(["run", str(saved), "--target", "mk1"]) == 2
    assert "already compiled" in capsys.readouterr().err
