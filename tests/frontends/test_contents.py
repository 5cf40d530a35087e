"""A path that is not quite a model's works, or is named for what it is."""

import gzip
import io
import json
import lzma
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipu_bridge
from tests.support import assert_close, normal, parse

X = normal(2, 3)
MODEL = parse("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")
BINARY = MODEL.SerializeToString()
PADDLE = Path(__file__).parent / "paddle" / "saved" / "pir"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def safetensors():
    """The header's length begins with the same byte as an ONNX file."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}})
    return (264).to_bytes(8, "little") + header.ljust(264).encode() + X.tobytes()


def tar():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("m.onnx"))
    return data.getvalue()


@pytest.mark.parametrize("name", ["m.onnx", "m.bin", "m.pdmodel"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(gzip.compress(BINARY), "gzip. Decompress", id="gzip"),
        pytest.param(lzma.compress(BINARY), "xz. Decompress", id="xz"),
        pytest.param(tar(), "tar archive. Unpack", id="tar"),
        pytest.param(safetensors(), "safetensors.*no graph", id="safetensors"),
        pytest.param(pickle.dumps({"w": [1.0]}), "pickle", id="pickle"),
        pytest.param(b"<!DOCTYPE html>\n<html>", "web page", id="html"),
        pytest.param(b"Entry not found", "text file", id="text"),
    ],
)
def test_a_format_is_named_by_its_content(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(ipu_bridge.FileError, match=message):
        ipu_bridge.compile(name)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_is_named(is_zip):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(2)}, "m.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ipu_bridge.FileError, match=r"a PyTorch file.*ipu_bridge\.compile"):
        ipu_bridge.compile("m.pth")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
def test_text_onnx_is_told_how_to_become_binary(form):
    onnx.save(MODEL, f"m.{form}", format=form)
    with pytest.raises(ipu_bridge.FileError, match=f"ONNX in text form.*format='{form}'"):
        ipu_bridge.compile(f"m.{form}")


def test_a_folder_with_one_model_is_that_model():
    Path("config.json").write_text("{}")
    Path("._m.onnx").write_bytes(b"\0\5")
    Path("m.onnx").write_bytes(BINARY)
    model = ipu_bridge.compile(".")
    assert_close(model(X), -X)
    model.save("m.ipub")
    assert_close(ipu_bridge.load(".")(X), -X)


def test_a_folder_with_several_models_names_them():
    for name in ("a.onnx", "b.onnx"):
        Path(name).write_bytes(BINARY)
    with pytest.raises(ipu_bridge.FileError, match=r"a\.onnx, b\.onnx"):
        ipu_bridge.compile(".")


def test_a_paddle_folder_stays_one_beside_another_model():
    shutil.copytree(PADDLE, "saved")
    Path("saved/m.onnx").write_bytes(BINARY)
    assert ipu_bridge.compile("saved").signature == ipu_bridge.compile(PADDLE).signature


def test_a_folder_without_a_model_says_what_it_has():
    np.save("a.npy", X)
    Path("model.safetensors").write_bytes(safetensors())
    with pytest.raises(ipu_bridge.FileError, match=r"model\.safetensors is a safetensors file"):
        ipu_bridge.compile(".")
