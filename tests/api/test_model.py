from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.runtime.runner import MAX_CACHED_SHAPES
from tests.support import assert_close, assert_matches, normal, onnx_runtime, parse

TABLE = normal(10, 3)
LOOKUP = parse(
    """g (float[n,3] x, int64[n] ids) => (float[n,3] y, int64[n] next) {
        rows = Gather(table, ids)  y = Add(x, rows)  next = Add(ids, one) }""",
    table=TABLE,
    one=1,
)


def feeds(rows):
    return {"x": normal(rows, 3), "ids": np.arange(rows) % 10}


def test_the_signature_keeps_the_sources_dtypes():
    free = ipu_bridge.compile(LOOKUP).signature
    assert str(free.inputs[1]) == "ids: int64 (n,)"
    fixed = ipu_bridge.compile(LOOKUP, example_inputs=feeds(4), precision="fp16").signature
    assert [str(spec) for spec in fixed.outputs] == ["y: float32 (4, 3)", "next: int64 (4,)"]


def test_calls_by_position_and_by_name_agree_with_run():
    model, given = assert_matches(LOOKUP, feeds(4)), feeds(4)
    expected = model.run(given)
    assert list(expected) == ["y", "next"]
    for results in (model(*given.values()), model(**given), model(given["x"], ids=given["ids"])):
        for got, wanted in zip(results, expected.values(), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_views_are_read_as_their_values():
    given = {"x": normal(3, 8).T[::-2], "ids": np.broadcast_to(np.int64(3), 4)}
    assert_close(ipu_bridge.compile(LOOKUP).run(given)["y"], given["x"] + TABLE[3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": normal(1)}, r"Unknown input 'z'.*x: float32 \(4, 3\)"),
        ({"ids": None}, "Missing input 'ids'"),
        ({"x": normal(4)}, r"'x' must have rank 2.*got shape \(4,\)"),
        ({"x": normal(5, 3)}, r"'x' must have shape \(4, 3\); got \(5, 3\)"),
        ({"x": np.zeros((4, 3))}, "'x' must be float32; got float64"),
        ({"x": "text"}, "Cannot use the input x"),
        ({"ids": np.array([0, 1, 2**40, 3])}, "'ids'.*1099511627776"),
    ],
)
def test_a_wrong_input_says_what_was_expected(change, message):
    model = ipu_bridge.compile(LOOKUP, example_inputs=feeds(4))
    model.run(feeds(4))
    with pytest.raises(ipu_bridge.InputError, match=message):
        model.run({k: v for k, v in (feeds(4) | change).items() if v is not None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "fp32, fp16"),
        ({"device": "gpu"}, "simulator"),
        ({"input_shapes": {"z": (1,)}}, "unknown input 'z'"),
        ({"input_shapes": {"x": (1, 4)}}, r"\(n, 3\)"),
        ({"input_shapes": {"x": (-1, 3)}}, "tuple of sizes"),
        ({"input_shapes": [(1, 3)]}, "must be a dict"),
        ({"example_inputs": (normal(1, 3),)}, "has 1 tensors"),
        ({"outputs": ["row"]}, "no tensor 'row'. The closest: 'rows'"),
        ({"example_inputs": feeds(1), "keep_fp32": ["Gathre"]}, "closest: 'Gather'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ipu_bridge.OptionError, match=message):
        ipu_bridge.compile(LOOKUP, **options)


def test_a_missing_ipu_is_never_replaced_by_the_simulator():
    with pytest.raises(ipu_bridge.DeviceError, match="not available"):
        ipu_bridge.compile(LOOKUP, device="ipu")


def test_new_shapes_compile_again_say_so_and_stay_bounded(caplog):
    model = ipu_bridge.compile(LOOKUP)

    def compiles(*sizes):
        caplog.clear()
        for rows in sizes:
            model.run(feeds(rows))
        return caplog.text.count("Compiling again")

    assert compiles(1, 1) == 0
    assert compiles(2, 1, 2) == 1
    assert compiles(*range(3, MAX_CACHED_SHAPES + 2)) == MAX_CACHED_SHAPES - 1
    assert compiles(2) == 0
    assert compiles(1) == 1


def test_threads_each_get_their_own_answer():
    model = ipu_bridge.compile(LOOKUP)

    def call(seed):
        given = feeds(1 + seed % 12) | {"x": normal(1 + seed % 12, 3, seed=seed)}
        assert_close(model.run(given)["y"], given["x"] + TABLE[given["ids"]])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(120)))


def test_the_export_is_opset_11_that_stock_onnx_runtime_runs(tmp_path):
    model = ipu_bridge.compile(LOOKUP)
    with pytest.raises(ipu_bridge.OptionError, match="free dimensions"):
        model.export_onnx(tmp_path / "m.onnx")
    expected = model.run(feeds(4))
    model.export_onnx(tmp_path / "m.onnx")
    exported = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert (exported.ir_version, exported.opset_import[0].version) == (6, 11)
    y, following = onnx_runtime(exported, feeds(4) | {"ids": np.arange(4, dtype=np.int32)})
    assert_close(y, expected["y"])
    assert_close(following, expected["next"].astype(np.int32))
    with pytest.raises(ipu_bridge.FileError, match="Cannot write"):
        model.export_onnx(tmp_path / "no folder" / "m.onnx")


def test_weights_past_protobufs_limit_go_beside_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr("ipu_bridge.executable.onnx_export.MAX_INLINE_BYTES", 100)
    x, w = normal(2, 40), normal(30, 40)
    source = parse("g (float[2,40] x) => (y) { y = Gemm<transB=1>(x, w) }", w=w)
    ipu_bridge.compile(source).export_onnx(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == w.nbytes
    assert_close(onnx_runtime(onnx.load(tmp_path / "m.onnx"), {"x": x})[0], x @ w.T)


def test_results_share_no_memory_with_inputs_or_later_results():
    source = parse("g (float[600] x) => (x, same, w) { same = Identity(x) }", w=normal(600))
    model, x = ipu_bridge.compile(source), np.ones(600, np.float32)
    for result in model(x):
        result[:] = 7
    assert (x == 1).all()
    assert_close(model(x)[2], normal(600))


def test_inputs_that_disagree_on_a_named_dimension():
    model = ipu_bridge.compile(parse("g (float[N,3] a, float[N,3] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(ipu_bridge.InputError, match="'N' is 2 in the input 'a', but 4 in 'b'"):
        model(normal(2, 3), normal(4, 3))
    assert model(normal(1, 3), normal(4, 3)).shape == (4, 3)
