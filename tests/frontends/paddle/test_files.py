"""Finding and reading saved models, whole and damaged."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.frontends.paddle import reader
from ipu_bridge.frontends.paddle.location import locate
from ipu_bridge.frontends.paddle.messages import TensorDesc
from ipu_bridge.frontends.paddle.parameters import read_parameters
from ipu_bridge.frontends.paddle.program import TensorType
from tests.support import assert_close, onnx_runtime

SAVED = Path(__file__).with_name("saved")  # written by saved/make.py
X, Y = (np.load(SAVED / "values.npz")[name] for name in "xy")
CODES = {
    "bool": 0, "int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6,
    "uint8": 20, "int8": 21, ml_dtypes.bfloat16: 22,
}  # fmt: skip


def record(data, code=5, version=0, levels=0, dims=None):
    described = TensorDesc(data_type=code, dims=dims or data.shape).SerializeToString()
    return struct.pack("<IQIi", version, levels, 0, len(described)) + described + data.tobytes()


@pytest.mark.parametrize(("dtype", "code"), CODES.items())
def test_parameters_of_every_dtype_are_mapped(dtype, code, tmp_path):
    data = (np.arange(6).reshape(2, 3) % 5).astype(dtype)
    (tmp_path / "w").write_bytes(record(data[0], code) + record(data, code))
    types = {"w_2": TensorType(data.dtype, (2, 3)), "w_10": TensorType(data.dtype, (3,))}
    arrays = read_parameters(tmp_path / "w", types)
    assert_close(arrays["w_2"], data, 0)
    assert not arrays["w_2"].flags.owndata


W = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (record(W)[:-1], "truncated"),
        (b"", "truncated"),
        (record(W, version=7), "unknown version 7"),
        (record(W, levels=1), "LoD"),
        (record(W, dims=[2**62, 2**62]), "limit"),
        (record(W, dims=[-2, -3]), "limit"),
        (record(W.T), "expects float32 .2, 3."),
        (record(W, code=2), "is int32"),
        (record(W, code=99), "damaged description"),
    ],
)
def test_a_bad_record_is_named_with_its_offset(second, cause, tmp_path):
    (tmp_path / "w").write_bytes(record(W) + second)
    with pytest.raises(ipu_bridge.FileError, match=f"'b' at offset {len(record(W))} .*{cause}"):
        read_parameters(tmp_path / "w", dict.fromkeys("ab", TensorType(W.dtype, W.shape)))


def test_trailing_bytes_are_refused(tmp_path):
    (tmp_path / "w").write_bytes(record(W) + b"xy")
    with pytest.raises(ipu_bridge.FileError, match="2 bytes follow the last parameter, 'a'"):
        read_parameters(tmp_path / "w", {"a": TensorType(W.dtype, W.shape)})


@pytest.mark.parametrize(
    "path",
    [
        "pir",
        "pir/model",
        "pir/model.json",
        "pir/model.pdiparams",
        "legacy",
        "legacy/model",
        "legacy/model.pdmodel",
        "legacy/model.pdiparams",
    ],
)
def test_either_file_the_prefix_or_the_folder(path):
    assert_close(ipu_bridge.compile(SAVED / path)(X), Y)


def test_the_file_names_of_paddle_1(tmp_path):
    shutil.copy(SAVED / "legacy/model.pdmodel", tmp_path / "__model__")
    shutil.copy(SAVED / "legacy/model.pdiparams", tmp_path / "__params__")
    assert_close(ipu_bridge.compile(tmp_path)(X), Y)


PROGRAMS = ["pir/model.json", "legacy/model.pdmodel"]


def renamed(program, folder):
    shutil.copy(SAVED / program, folder / "net")
    shutil.copy((SAVED / program).with_suffix(".pdiparams"), folder / "params")
    (folder / "config.json").write_text("{}")
    return folder / "net", folder / "params"


@pytest.mark.parametrize("program", PROGRAMS)
def test_any_two_file_names(program, tmp_path):
    pair = renamed(program, tmp_path)
    for given in (pair, tuple(path.read_bytes() for path in pair), tmp_path, *pair):
        assert_close(ipu_bridge.compile(given)(X), Y)


@pytest.mark.parametrize(
    ("copied", "message"), [("params", r"\(program, weights\)"), ("net", "several models")]
)
def test_files_that_pair_in_several_ways_are_not_guessed(copied, message, tmp_path):
    renamed(PROGRAMS[0], tmp_path)
    shutil.copy(tmp_path / copied, tmp_path / "other")
    with pytest.raises(ipu_bridge.FileError, match=message):
        ipu_bridge.compile(tmp_path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((SAVED / PROGRAMS[0], None), "give its weights"),
        ((SAVED / PROGRAMS[0], b""), "weights in memory.*truncated"),
        ((SAVED / PROGRAMS[0], SAVED / "absent"), "absent"),
        ((SAVED / "pir/model.pdiparams", SAVED / PROGRAMS[0]), "not a valid Paddle program"),
        ((b"", b""), "program in memory"),
        ((SAVED / PROGRAMS[0],), "pair"),
        ((1, 2), "path"),
    ],
)
def test_a_bad_pair(given, message):
    with pytest.raises((ipu_bridge.FileError, ipu_bridge.OptionError), match=message):
        ipu_bridge.compile(given)


def test_one_file_for_each_weight(tmp_path):
    weights = reader.load(locate(SAVED / "legacy/model")).weights
    shutil.copy(SAVED / "legacy/model.pdmodel", tmp_path / "__model__")
    for name, data in weights.items():
        (tmp_path / name).write_bytes(record(data))
    for given in (tmp_path, tmp_path / "__model__", (tmp_path / "__model__", tmp_path)):
        assert_close(ipu_bridge.compile(given)(X), Y)
    (tmp_path / name).unlink()
    with pytest.raises(ipu_bridge.FileError, match=f"no file for the parameter '{name}'"):
        ipu_bridge.compile(tmp_path)


def test_a_parameter_is_not_read_from_outside_its_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "w").write_bytes(record(W))
    with pytest.raises(ipu_bridge.FileError, match="outside the folder"):
        read_parameters(tmp_path / "model", {"../w": TensorType(W.dtype, W.shape)})


def test_a_program_saved_again_by_an_editor(tmp_path):
    shutil.copy(SAVED / "pir/model.pdiparams", tmp_path)
    text = (SAVED / "pir/model.json").read_text()
    (tmp_path / "model.json").write_text(text + "\r\n", encoding="utf-8-sig")
    assert_close(ipu_bridge.compile(tmp_path)(X), Y)


def test_missing_weights_are_named(tmp_path):
    shutil.copy(SAVED / "pir/model.json", tmp_path)
    with pytest.raises(ipu_bridge.FileError, match=r"model\.pdiparams"):
        ipu_bridge.compile(tmp_path)


def test_every_unknown_operator_and_attribute_is_listed(tmp_path):
    shutil.copy(SAVED / "pir/model.pdiparams", tmp_path)
    text = (SAVED / "pir/model.json").read_text()
    for known, unknown in (("1.relu", "1.novel"), ("1.softmax", "1.other"), ("epsilon", "eta")):
        text = text.replace(f'"{known}"', f'"{unknown}"')
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(ipu_bridge.CompileError) as error:
        ipu_bridge.compile(tmp_path)
    assert [p.op_type for p in error.value.problems] == ["batch_norm", "novel", "other"]
    assert "/ReLU/" in error.value.problems[1].node


@pytest.mark.parametrize("form", ["pir", "legacy"])
def test_convert_keeps_free_dimensions(form, tmp_path):
    assert main(["convert", str(SAVED / form), "-o", str(tmp_path / "out.onnx")]) == 0
    model = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    for rows in (1, 2):
        assert_close(onnx_runtime(model, {"x": X[:rows]})[0], Y[:rows])


def test_paddle_is_not_imported():
    code = "import ipu_bridge, sys; ipu_bridge.compile(sys.argv[1]); exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, SAVED / "legacy"], check=True)


def test_mutated_files_give_only_our_errors():
    command = [sys.executable, "-m", "tests.frontends.paddle.mutate", "400"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
