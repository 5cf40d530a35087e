"""A command loses nothing of the user's, and prints only text."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from ipu_bridge.api import compiling
from ipu_bridge.cli import main
from tests.support import assert_close, normal, parse

X, W = normal(2, 4), normal(4, 3)
PADDLE = Path(__file__).parents[1] / "frontends" / "paddle" / "saved" / "legacy"


def linear():
    return parse("g (float[2,4] x) => (float[2,3] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "m.onnx")
    onnx.save(linear(), "e.onnx", save_as_external_data=True, location="e.data", size_threshold=0)
    np.save("x.npy", X)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(compiling, "compile_known_shapes", lambda *_: pytest.fail("it compiled"))


@pytest.mark.parametrize(
    "words",
    [
        "compile e.onnx -o e.data",
        "compile e.onnx -o e",
        "compile m.onnx -o soft",
        "compile soft -o m.onnx",
        "compile m.onnx -o hard",
        "compile m.onnx --constant-input x=x.npy -o x.npy",
        "compile paddle -o paddle/model.pdiparams",
        "convert paddle/model.pdiparams -o paddle/model.pdmodel",
        "convert e.onnx",
        "report e.onnx --html e.data",
        "run m.onnx x.npy -o x.npy",
        "run m.onnx -i x=x.npy -o paddle/../x.npy",
    ],
)
def test_no_output_replaces_a_file_that_is_read(words, capsys, monkeypatch):
    shutil.copytree(PADDLE, "paddle")
    Path("soft").symlink_to("m.onnx")
    Path("hard").hardlink_to("m.onnx")
    forbid_compiling(monkeypatch)
    before = contents()
    assert main(words.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents() == before


def test_a_dump_does_not_remove_its_own_source(capsys):
    assert main(["compile", "m.onnx", "--dump", "dump"]) == 0
    shutil.copy("m.onnx", source := str(max(Path("dump").glob("*.onnx"))))
    before = contents()
    assert main(["compile", source, "--dump", "dump"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents() == before


def test_an_earlier_output_is_replaced():
    np.save("y.npy", X)
    assert main(["run", "m.onnx", "x.npy", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), X @ W)


@pytest.mark.parametrize("output", ["missing/y.npy", "loop", "."])
def test_an_output_that_cannot_be_written_is_found_first(output, capsys, monkeypatch):
    Path("loop").symlink_to("loop")
    forbid_compiling(monkeypatch)
    assert main(["run", "m.onnx", "x.npy", "-o", output]) == 2
    assert f"Cannot write {output}" in capsys.readouterr().err


def test_a_tilde_and_a_folder_work_as_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("built").mkdir()
    assert main(["compile", "~/m.onnx", "--output=~/built/m.ipub", "--dump=~/dump"]) == 0
    assert main(["run", "~/built", "x=~/x.npy", "--output=~/y.npy"]) == 0
    assert_close(np.load("y.npy"), X @ W)
    assert not Path("~").exists()


def test_an_input_of_another_format_is_named(capsys):
    Path("x.npy.gz").write_bytes(gzip.compress(Path("x.npy").read_bytes()))
    assert main(["run", "m.onnx", "x.npy.gz"]) == 2
    assert "gzip" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.float32([0, 0.2, 1]), [0, 51, 255]),
        (np.float32([0, 51, 255]), [0, 51, 255]),
        (np.int32([0, 51, 255]), [0, 51, 255]),
        (np.uint16([0, 51 * 257, 65535]), [0, 51, 255]),
        (np.float32([-1, 0, 1]), None),
        (np.float32([0, np.nan, 1]), None),
    ],
)
def test_a_deep_tiff_is_scaled_or_refused(pixels, expected):
    onnx.save(parse("g (uint8[1,1,3] x) => (y) { y = Identity(x) }"), "image.onnx")
    Image.fromarray(pixels[None]).save("grey.tif")
    status = main(["run", "image.onnx", "grey.tif", "-o", "y.npy"])
    assert status == (0 if expected else 2)
    if expected:
        assert np.load("y.npy").ravel().tolist() == expected


@pytest.mark.parametrize(
    "words", ["run {} x.npy", "compile {}", "report {}", "check {} x.npy --all"]
)
@pytest.mark.parametrize("op_type", ["MatMul", "Odd\x1b[31m\n"])
def test_names_reach_the_terminal_as_text(words, op_type, capsys):
    model = linear()
    node = model.graph.node[0]
    node.op_type = op_type
    node.name = node.output[0] = model.graph.output[0].name = "y\x1b[31m\r\x9b\nforged"
    onnx.save(model, "names.onnx")
    assert main(words.format("names.onnx").split()) == (0 if op_type == "MatMul" else 2)
    printed = "".join(capsys.readouterr())
    assert r"y\x1b[31m\r\x9b\nforged" in printed
    assert all(line.isprintable() for line in printed.split("\n"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_printing_to_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "ipu_bridge", "run", Path("m.onnx").resolve()]
        command.append(Path("x.npy").resolve())
        root = Path(__file__).parents[2]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=root)
    assert done.returncode == 2
    assert done.stderr.endswith("No space left on device.\n")
    assert "Traceback" not in done.stderr
