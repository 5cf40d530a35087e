"""The cut that is advised for unknown operators leaves out all of them, and no more."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.legacy import read_legacy
from ipu_bridge.frontends.paddle.messages import ProgramDesc
from ipu_bridge.frontends.paddle.program import Block, Operation, Program, tensor_type
from tests.support import assert_close, normal, onnx_runtime, parse


def operation(text):
    result, op_type, *operands = text.split()
    return Operation(op_type, operands, [result], {}, result)


@pytest.mark.parametrize(
    ("lines", "results", "cut"),
    [
        ("a relu x; b odd a; c tanh x; y add b c", "y", ["a", "c"]),
        ("a relu x; b odd a; c tanh b; y odd c; z tanh a", "yz", ["z", "a"]),
        ("a relu x; b tanh a; b odd b; y relu b", "y", ["a"]),
        ("a odd x; y relu a", "y", None),
    ],
    ids=["side branch", "two unknown", "in place", "first"],
)
def test_the_advised_cut(lines, results, cut):
    main = Block(["x"], list(map(operation, lines.split(";"))), list(results))
    types = dict.fromkeys("abcxyz", tensor_type("float32", [2]))
    program = Program(main, types, output_names=list(results))
    with pytest.raises(ipu_bridge.CompileError) as caught:
        convert(program, {})
    advice = re.search(r"outputs=(\[.*\])", str(caught.value))
    assert (advice and ast.literal_eval(advice[1])) == cut
    if cut:
        assert [value.name for value in convert(program, {}, cut).graph.outputs] == cut


def test_an_unknown_legacy_operator_hides_none_before_it():
    path = Path(__file__).parent / "saved/legacy/model.pdmodel"
    description = ProgramDesc.FromString(path.read_bytes())
    inner = [op for op in description.blocks[0].ops if op.type not in ("feed", "fetch")]
    for op in inner:
        op.type = b"odd" if isinstance(op.type, bytes) else "odd"
    with pytest.raises(ipu_bridge.CompileError) as caught:
        convert(read_legacy(description.SerializeToString()), {})
    assert len(caught.value.problems) == len(inner) > 1


def test_convert_cuts_onnx_too(tmp_path, capsys):
    source, target, x = str(tmp_path / "m.onnx"), str(tmp_path / "cut.onnx"), normal(3)
    text = "g (float[N] x) => (float[N] y, float[N] z) { inner = Neg(x) y = Abs(inner) z = Exp(x) }"
    onnx.save(parse(text), source)
    for name, expected in [("inner", -x), ("z", np.exp(x))]:
        assert main(["convert", source, "-o", target, "--outputs", name]) == 0
        onnx.checker.check_model(target, full_check=True)
        (got,) = onnx_runtime(onnx.load(target), {"x": x})
        assert_close(got, expected)
    assert main(["convert", source, "-o", target, "--outputs", "iner"]) == 2
    assert "closest: 'inner'" in capsys.readouterr().err
