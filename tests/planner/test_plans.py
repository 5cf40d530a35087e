import dataclasses
import html.parser
import json

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.planner.report.text import figures
from ipu_bridge.planner.targets import TARGETS
from tests.support import assert_close, assert_matches, lowered_graph, normal, parse


def layers(count=6, width=256, rows="8"):
    body = " ".join(
        f"[fc{i}] p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(count)
    )
    weights = {f"w{i}": normal(width, width, seed=i) / width**0.5 for i in range(count)}
    return parse(f"g (float[{rows}, {width}] h0) => (h{count}) {{ {body} }}", **weights)


def placement(model):
    return [node.attributes["__ipu_number"].value for node in lowered_graph(model)]


@pytest.fixture
def small_ipus(monkeypatch):
    """With 1 MB, so that small models stand in for large ones."""
    monkeypatch.setitem(TARGETS, "mk2", TARGETS["mk2"]._replace(tiles=16, tile_bytes=2**16))


def report(model, **options):
    return ipu_bridge.compile(model, **options).report()


def test_figures_add_up_and_follow_the_hardware():
    model = layers(rows="1024")
    base = report(model)
    assert (base.fits, base.num_ipus) == (True, 1)
    assert base.ipus[0].weight_bytes == 6 * 256 * 256 * 4
    assert base.cycles == pytest.approx(sum(layer.cycles for layer in base.layers), abs=40)
    assert base.cycles > 6 * 1024 * 256 * 256 / (1472 * 16)
    assert base.throughput == pytest.approx(1024 / base.latency_s)
    assert report(model, target="bow").device_s == pytest.approx(base.device_s * 1.33 / 1.85)
    half = report(model, precision="fp16")
    assert report(model, precision="fp16", partials="half").cycles < half.cycles < base.cycles
    assert half.memory_bytes < base.memory_bytes
    assert report(model, replicas=4).throughput == pytest.approx(4 * base.throughput)
    assert report(model, batches_per_step=8).throughput > base.throughput


def test_a_lower_memory_proportion_trades_cycles_for_memory():
    model = layers(1, 1024, rows="8192")
    roomy, tight = (report(model, available_memory_proportion=share) for share in (0.6, 0.05))
    assert tight.peak_tile_bytes < roomy.peak_tile_bytes
    assert tight.cycles > roomy.cycles


def test_a_recurrent_layer_costs_its_steps_without_being_unrolled():
    def cycles(steps):
        text = f"g (float[{steps}, 1, 2] x) => (h) {{ y, h = LSTM<hidden_size = 2>(x, w, w) }}"
        return report(parse(text, w=normal(1, 8, 2))).cycles

    assert cycles(10**9) == pytest.approx(cycles(10) * 10**8, rel=1e-3)


def test_views_and_elementwise_operators_need_no_memory_of_their_own():
    model = parse("g (float[64, 64] x) => (y) { a = Relu(x) b = Transpose(a) y = Tanh(b) }")
    assert report(model).ipus[0].activation_bytes == 64 * 64 * 4


def test_the_schedule_finishes_one_wide_branch_before_it_starts_the_next():
    widen = " ".join(f"a{i} = MatMul(x, w{i})" for i in range(4))
    narrow = " ".join(f"b{i} = ReduceMax(a{i})" for i in range(4))
    weights = {f"w{i}": normal(2, 512, seed=i) for i in range(4)}
    model = parse(f"g (float[64, 2] x) => (b0, b1, b2, b3) {{ {widen} {narrow} }}", **weights)
    compiled = assert_matches(model, {"x": normal(64, 2)})
    assert compiled.report().ipus[0].activation_bytes < 1.1 * 64 * 512 * 4


def test_auto_takes_the_fewest_ipus_that_fit(small_ipus, caplog):
    model = assert_matches(layers(), {"h0": normal(8, 256)})
    found = model.report()
    assert found.fits
    assert placement(model) == sorted(placement(model))
    assert len(set(placement(model))) == found.num_ipus > 1
    assert "not to fit" not in caplog.text
    assert not report(layers(), num_ipus=found.num_ipus - 1).fits
    assert "not to fit" in caplog.text
    assert "'w0' (weight, 262 kB)" in caplog.text
    assert f"fit with: num_ipus={found.num_ipus}" in caplog.text


def test_a_tensor_that_two_ipus_hold_is_listed_once():
    names = [tensor.name for tensor in report(layers(2, 4, "999"), num_ipus=2).largest_tensors]
    assert len(names) == len(set(names))


def test_a_slow_model_is_not_said_to_give_no_samples():
    slow = dataclasses.replace(report(layers(1)), device_s=32.0, host_s=0.0)
    assert figures(slow)["Samples per second"] == "0.25"


def test_stages_are_balanced_and_pipelining_overlaps_them():
    piped, serial = (
        report(layers(), num_ipus=3, batches_per_step=64, pipelining=on) for on in (True, False)
    )
    assert [ipu.weight_bytes for ipu in piped.ipus] == [2 * 256 * 256 * 4] * 3
    assert 2.4 < serial.device_s / piped.device_s < 3


def test_named_cuts():
    model = assert_matches(layers(3), {"h0": normal(8, 256)}, split_at=["fc2", "h1"])
    assert placement(model) == [0, 1, 1, 1, 2, 2]
    with pytest.raises(ipu_bridge.OptionError, match=r"no layer 'fc9'.*closest"):
        ipu_bridge.compile(layers(3), split_at="fc9")


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("g (int64[3] x) => (y) { y = Gather(w, x) }", np.array([5, 0, 699])),
        ("g (float[2, 700] x) => (y) { y = Gemm(x, w, b) }", normal(2, 700)),
        ("g (float[2, 500] x) => (y) { y = Gemm<transB = 1>(x, w) }", normal(2, 500)),
        ("g (float[500, 2] x) => (y) { y = MatMul(w, x) }", normal(500, 2)),
        ("g (float[500, 2] x) => (y) { y = Gemm(w, x, c) }", normal(500, 2)),
        ("g (int64[3] x) => (y) { y = Gather<axis = 1>(w, x) }", np.array([5, 0, 499])),
    ],
    ids=["embedding", "linear", "transposed", "on the left", "biased on the left", "columns"],
)
def test_a_weight_too_big_for_one_ipu_is_serialised(text, x, small_ipus):
    model = parse(text, w=normal(700, 500), b=normal(500), c=normal(700, 1))
    found = assert_matches(model, {"x": x}).report()
    assert found.fits
    assert found.num_ipus > 1


def tied(rows, width):
    text = """g (int64[3] x) => (y) {
        e = Gather(table, x) a = MatMul(e, v) b = Tanh(a) c = MatMul(b, w) d = Tanh(c)
        y = Gemm<transB = 1>(d, table)
    }"""
    v, w = (normal(width, width, seed=seed) / width**0.5 for seed in (1, 2))
    return parse(text, table=normal(rows, width), v=v, w=w), 4 * width * (rows + 2 * width)


@pytest.mark.parametrize("rows", [500, 3000], ids=["whole", "in pieces"])
def test_tied_embeddings_are_held_once(rows, small_ipus):
    (source, weight_bytes), tokens = tied(rows, 100), np.array([rows - 1, 0, rows // 2])
    model = assert_matches(source, {"x": tokens}, num_ipus=2 if rows == 500 else "auto")
    found = model.report()
    assert found.fits
    assert found.num_ipus > 1
    assert sum(ipu.weight_bytes for ipu in found.ipus) == pytest.approx(weight_bytes, abs=200)
    for outside in (rows, -rows - 1):
        with pytest.raises(ipu_bridge.InputError, match="outside its axis"):
            model(np.array([0, outside, 1]))


def test_in_a_pipeline_tied_embeddings_do_not_cross_a_link():
    source, weight_bytes = tied(500, 100)
    model = ipu_bridge.compile(source, num_ipus=2, batches_per_step=4)
    assert model.report().pipelined
    assert sum(i.weight_bytes for i in model.report().ipus) >= weight_bytes + 4 * 500 * 100
    for value in lowered_graph(model).initializers.values():
        ipus = {node.attributes["__ipu_number"].value for node in value.consumers()}
        assert len(ipus) == 1 or value.const_value.nbytes < 100
    tokens = np.arange(12)
    assert_close(model(tokens)[:3], ipu_bridge.compile(source)(tokens[:3]))


@pytest.mark.parametrize("seed", range(12))
def test_sharding_a_branching_graph_changes_no_result(seed):
    rng, lines = np.random.default_rng(seed), []
    for i in range(1, 13):
        a, b = rng.integers(max(0, i - 4), i, 2)
        forms = [f"Add(v{a}, v{b})", f"MatMul(v{a}, w)", f"Transpose(v{a})", f"Softmax(v{a})"]
        lines.append(f"v{i} = {rng.choice(forms)}")
    model = parse(f"g (float[4, 4] v0) => (v12, v9, v5) {{ {' '.join(lines)} }}", w=normal(4, 4))
    sharded, x = ipu_bridge.compile(model, num_ipus=2 + seed % 3), normal(4, 4)
    for got, wanted in zip(sharded(x), ipu_bridge.compile(model)(x), strict=True):
        assert_close(got, wanted, 0)
    for node in lowered_graph(sharded):
        stage = node.attributes["__pipeline_stage"].value
        assert all(p.attributes["__pipeline_stage"].value <= stage for p in node.predecessors())


@pytest.mark.parametrize(
    "options",
    [
        {"target": "mk3"},
        {"num_ipus": 0},
        {"num_ipus": "all"},
        {"replicas": 1.5},
        {"available_memory_proportion": 2},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ipu_bridge.OptionError, match=next(iter(options))):
        ipu_bridge.compile(layers(1), **options)


def test_max_batch_is_the_edge_of_fitting(tmp_path, capsys):
    model = layers(2, 512, rows="N")
    onnx.save(model, tmp_path / "m.onnx")
    assert (
        main(["report", str(tmp_path / "m.onnx"), "--max-batch", "--json", "--target", "mk1"]) == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert printed["estimate"] and printed["fits"]
    assert main(["report", str(tmp_path / "m.onnx"), "--max-batch", "--optimize=latency"]) == 2
    assert "both choose the batch" in capsys.readouterr().err
    for batch, fits in ((printed["max_batch"], True), (printed["max_batch"] + 1, False)):
        shapes = {"h0": (batch, 512)}
        assert report(model, input_shapes=shapes, num_ipus=1, target="mk1").fits is fits


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, capsys):
    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            assert not {"src", "href"} & dict(attrs).keys()

        def handle_data(self, data):
            texts.append(data)

    model, tags, texts = layers(2), [], []
    model.graph.node[0].name = name = '</title><script>alert("x")</script>'
    onnx.save(model, tmp_path / "m.onnx")
    assert main(["report", str(tmp_path / "m.onnx"), "--html", str(tmp_path / "r.html")]) == 0
    Page().feed((tmp_path / "r.html").read_text("utf-8"))
    assert tags.count("script") == 1
    assert name in texts
    assert "estimates" in capsys.readouterr().out
