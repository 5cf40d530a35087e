import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from ipu_bridge.base.options import Options
from ipu_bridge.dialect.values import retype
from ipu_bridge.errors import FileError, InternalError
from ipu_bridge.lowering import pipeline
from tests.support import normal, parse

WEIGHT = normal(64, 64)
MODEL = parse(
    """g (float[2,64] x) => (y, best) {
        [dense] h = MatMul(x, w)  s = Sigmoid(h)  [gate] y = Mul(h, s)  best = ArgMax(y) }""",
    w=WEIGHT,
)


def lowered(dump, **options):
    source = ir.from_proto(MODEL)
    return pipeline.lower(source, {"x": (2, 64)}, {}, Options(**options), dump=dump).model


def test_each_pass_leaves_a_valid_file_with_every_type(tmp_path):
    lowered(tmp_path / "new" / "passes")
    files = sorted((tmp_path / "new" / "passes").glob("*.onnx"))
    assert [int(path.name[:2]) for path in files] == list(range(len(files)))
    operators = {}
    for path in files:
        onnx.checker.check_model(path)
        graph = onnx.load(path).graph
        typed = {v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.shape.dim}
        assert typed == {name for node in graph.node for name in node.output}
        assert [value.name for value in graph.output] == ["y", "best"]
        (weight,) = (tensor for tensor in graph.initializer if tensor.name == "w")
        np.testing.assert_array_equal(numpy_helper.to_array(weight), WEIGHT)
        operators[path.stem[3:]] = [node.op_type for node in graph.node]
    assert operators["specialize"] == ["MatMul", "Sigmoid", "Mul", "ArgMax"]
    assert operators["fuse_activations"] == ["MatMul", "Swish", "ArgMax"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_dumping_does_not_change_the_result(tmp_path, precision):
    plain, dumped = (lowered(dump, precision=precision) for dump in (None, tmp_path))
    assert ir.to_proto(plain) == ir.to_proto(dumped)


def test_a_weight_is_stored_once_for_each_form_it_takes(tmp_path):
    lowered(tmp_path, precision="fp16")
    sizes = {path.stem[3:]: path.stat().st_size for path in tmp_path.glob("*.data")}
    assert sizes == {"specialize": WEIGHT.nbytes, "to_half": WEIGHT.nbytes // 2}
    assert max(path.stat().st_size for path in tmp_path.glob("*.onnx")) < WEIGHT.nbytes // 4


def test_an_earlier_dump_is_removed_and_other_files_stay(tmp_path):
    others = {"01-mine.onnx", "notes.txt", "00-specialize.onnx.bak"}
    lowered(tmp_path / "used", precision="fp16")
    for name in others:
        (tmp_path / "used" / name).write_text("mine")
    lowered(tmp_path / "used")
    lowered(tmp_path / "fresh")
    used, fresh = ({p.name for p in (tmp_path / name).iterdir()} for name in ("used", "fresh"))
    assert used == fresh | others


def test_a_folder_that_cannot_be_made_is_a_file_error(tmp_path):
    (tmp_path / "taken").write_text("")
    with pytest.raises(FileError, match=r"Cannot dump into .*taken"):
        lowered(tmp_path / "taken")


def wrong_dtype(graph):
    retype(graph[0].outputs[0], np.dtype(np.float16))


def wrong_order(graph):
    first = graph[0]
    graph.remove(first)
    graph.append(first)


@pytest.mark.parametrize(
    ("damage", "fault"), [(wrong_dtype, "is declared to give"), (wrong_order, "not defined before")]
)
def test_a_broken_invariant_names_the_pass(tmp_path, monkeypatch, damage, fault):
    monkeypatch.setattr(pipeline, "shrink_repeated_constants", damage)
    with pytest.raises(InternalError, match=f"pass shrink_repeated_constants broke .*{fault}"):
        lowered(tmp_path)
    assert max(tmp_path.glob("*.onnx")).stem.endswith("shrink_repeated_constants")
    with pytest.raises(InternalError, match=f"--dump DIR .*{fault}"):
        lowered(None)
