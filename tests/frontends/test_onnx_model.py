import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu_bridge
from ipu_bridge.errors import InternalError
from tests.support import assert_close, assert_matches, normal, parse

X, W = normal(2, 40), normal(40, 30)


def linear():
    return parse("g (float[2,40] x) => (float[2,30] y) { y = MatMul(x, w) }", w=W)


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(linear(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_every_kind_of_source_gives_the_same_result(tmp_path):
    model = linear()
    data = model.SerializeToString()
    (tmp_path / "my model.ONNX").write_bytes(data)
    for source in (model, data, tmp_path / "my model.ONNX", str(save_external(tmp_path))):
        assert_close(ipu_bridge.compile(source)(X), X @ W)
    assert model.SerializeToString() == data


def test_a_hugging_face_cache_works(tmp_path):
    repo = tmp_path / "models--a--b"
    save_external(repo / "blobs")
    snapshot = repo / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "111"), ("weights.bin", "222")):
        (repo / "blobs" / name).rename(repo / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_close(ipu_bridge.compile(snapshot / "m.onnx")(X), X @ W)


@pytest.mark.parametrize("location", ["../secret", "a/../../secret", "..\\secret", "{}", "link"])
def test_external_data_stays_inside_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(W.tobytes())
    path = save_external(tmp_path / "model", location.format(tmp_path / "secret"))
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(ipu_bridge.FileError, match="outside the model's folder"):
        ipu_bridge.compile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"1234", "truncated"), (b"version https://git-lfs.x", "LFS")],
)
def test_bad_external_data_is_named(tmp_path, content, message):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(ipu_bridge.FileError, match=f"weights.bin.*{message}"):
        ipu_bridge.compile(path)
    with pytest.raises(ipu_bridge.FileError, match="Give the model's path"):
        ipu_bridge.compile(path.read_bytes())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hello, world\n" * 9, "not an ONNX model"),
        (linear().SerializeToString()[:900], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
    ids=["empty", "text", "truncated", "lfs"],
)
def test_a_bad_file_gets_one_message(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ipu_bridge.FileError, match=message):
        ipu_bridge.compile(tmp_path / "m.onnx")


def test_a_weight_without_its_data_is_not_read_as_zeros():
    model = linear()
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(ipu_bridge.FileError, match="'w' does not fill"):
        ipu_bridge.compile(model)


@pytest.mark.parametrize("opset", [6, 999])
def test_opsets_out_of_range_are_refused(opset):
    with pytest.raises(ipu_bridge.FileError, match=f"opset {opset}"):
        ipu_bridge.compile(parse("g (float[2] x) => (y) { y = Relu(x) }", opset))


def test_an_initializer_listed_as_an_input_is_a_weight():
    model = parse("g (float[2,40] x, float[40,30] w) => (y) { y = MatMul(x, w) }", 8, w=W)
    compiled = assert_matches(model, {"x": X})
    assert [spec.name for spec in compiled.signature.inputs] == ["x"]


def test_nodes_may_come_in_any_order():
    model = parse("g (float[2,40] x) => (z) { z = Neg(y) y = Relu(x) }")
    assert_close(ipu_bridge.compile(model)(X), -np.maximum(X, 0))


def with_functions(main, functions):
    imports = 'opset_import: ["": 18, "my": 1]'
    bodies = "".join(f'<domain: "my", {imports}> {function}' for function in functions)
    return onnx.parser.parse_model(f"<ir_version: 10, {imports}> {main} {bodies}")


def test_local_functions_take_attributes_and_defaults():
    model = with_functions(
        "g (float[2,40] x) => (z) { y = my.Outer<slope=0.5>(x) z = my.Leak(y) }",
        [
            "Outer <slope> (a) => (b) { t = my.Leak<alpha: float = @slope>(a) b = Add(t, a) }",
            "Leak <alpha: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }",
        ],
    )
    assert_close(ipu_bridge.compile(model)(X), np.where(X > 0, 2 * X, 1.5 * 0.25 * X))


def test_functions_that_multiply_or_recurse_are_refused():
    main = "g (float[2] x) => (y) { y = my.F0(x) }"
    doubling = [f"F{i} (a) => (c) {{ b = my.F{i + 1}(a) c = my.F{i + 1}(b) }}" for i in range(40)]
    with pytest.raises(ipu_bridge.FileError, match="500,000 nodes"):
        ipu_bridge.compile(with_functions(main, [*doubling, "F40 (a) => (b) { b = Neg(a) }"]))
    with pytest.raises(ipu_bridge.FileError, match="without end"):
        ipu_bridge.compile(with_functions(main, ["F0 (a) => (b) { b = my.F0(a) }"]))


SMALL = parse(
    """g (float[1,2,4,4] x) => (float[1,8] y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  s = Constant<value=int64[2] {1,-1}>()
        r = Reshape(c, s)  y = Softmax<axis=1>(r) }""",
    w=np.ones((2, 2, 3, 3), np.float32),
).SerializeToString()


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), max_size=3))
@pytest.mark.uses_host
def test_damage_only_ever_gives_our_errors(changes):
    data = bytearray(SMALL)
    for position, byte in changes:
        data[position] = byte
    try:
        results = ipu_bridge.compile(bytes(data)).run({"x": normal(1, 2, 4, 4)})
    except ipu_bridge.Error as error:
        assert changes and str(error) and not isinstance(error, InternalError)
    else:
        assert all(isinstance(result, np.ndarray) for result in results.values())


def test_external_data_that_links_to_itself(tmp_path):
    source = parse("g (float[600] x) => (y) { y = Add(x, w) }", w=normal(600))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").unlink()
    (tmp_path / "w.bin").symlink_to("w.bin")
    with pytest.raises(ipu_bridge.FileError, match="Cannot read the external data"):
        ipu_bridge.compile(tmp_path / "m.onnx")
