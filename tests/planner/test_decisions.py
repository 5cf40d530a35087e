"""What the planner chooses by itself, and the advice that it gives."""

import json

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from ipu_bridge.compiler import remedies
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.targets import TARGETS
from tests.planner.test_plans import layers, report, small_ipus  # noqa: F401
from tests.support import assert_close, assert_matches, lowered_graph, normal, parse

pytestmark = pytest.mark.usefixtures("small_ipus")


def shares(found):
    return [ipu.memory_proportion for ipu in found.ipus]


def shares_on_nodes(model):
    products = [node for node in lowered_graph(model) if node.op_type in ("MatMul", "Gemm")]
    return [node.attributes.get_float("__available_memory", 0.6) for node in products]


def test_a_lower_proportion_is_found_before_an_ipu_is_added(tmp_path):
    source = layers(2, rows="128")
    assert report(source, available_memory_proportion=0.6).num_ipus > 1
    model = assert_matches(source, {"h0": normal(128, 256)})
    found = model.report()
    (share,) = shares(found)
    assert found.fits and share < 0.6
    assert shares_on_nodes(model) == pytest.approx([share] * 2)
    assert f"available_memory_proportion={share}" in repr(found)
    assert found == report(source, available_memory_proportion=share)
    assert not report(source, num_ipus=1, available_memory_proportion=1.6 * share).fits
    model.save(tmp_path / "m.ipub")
    assert shares(ipu_bridge.load(tmp_path / "m.ipub").report()) == [share]


def test_a_model_with_room_keeps_poplars_default():
    model = ipu_bridge.compile(layers(1))
    assert shares(model.report()) == [0.6]
    assert not any("__available_memory" in node.attributes for node in lowered_graph(model))


def test_each_ipu_has_a_proportion_of_its_own():
    first, second = shares(report(layers(3, rows="128"), split_at="fc2"))
    assert first < second
    model = ipu_bridge.compile(layers(2), available_memory_proportion=[0.3, 0.1])
    assert shares(model.report()) == [0.3, 0.1]
    assert shares_on_nodes(model) == pytest.approx([0.3, 0.1])


def test_a_report_from_before_the_choices_is_read():
    data = report(layers(1)).to_json()
    del data["remedies"], data["chosen"], data["ipus"][0]["memory_proportion"]
    old = Report.from_json(data)
    assert shares(old) == [None]
    assert "proportion" not in repr(old)


@pytest.mark.parametrize(
    "options",
    [
        {"available_memory_proportion": "most"},
        {"available_memory_proportion": []},
        {"available_memory_proportion": [0.5, 2]},
        {"available_memory_proportion": [0.5, 0.5], "num_ipus": 3},
        {"max_ipus": 3, "num_ipus": 2, "replicas": 2},
        {"optimize": "speed"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ipu_bridge.OptionError, match=next(iter(options))):
        ipu_bridge.compile(layers(1), **options)


def test_a_weight_is_split_when_its_result_leaves_it_no_room():
    weight = normal(160, 1100)
    assert weight.nbytes < 0.7 * TARGETS["mk2"].memory_bytes
    source = parse("g (float[72, 160] x) => (y) { y = MatMul(x, w) }", w=weight / 13)
    assert not report(source, num_ipus=1).fits
    assert assert_matches(source, {"x": normal(72, 160)}).report().fits


def test_layers_of_attention_share_one_causal_mask():
    def weight_bytes(count):
        body = " ".join(
            f"h{i + 1} = Attention<is_causal = 1>(h{i}, h{i}, h{i})" for i in range(count)
        )
        source = parse(f"g (float[1, 1, 64, 4] h0) => (h{count}) {{ {body} }}", opset=23)
        return assert_matches(source, {"h0": normal(1, 1, 64, 4)}).report().ipus[0].weight_bytes

    assert 64 * 64 * 4 <= weight_bytes(3) < weight_bytes(1) + 64


def test_every_remedy_that_is_named_fits_and_no_other_does(caplog):
    source, given = layers(3, rows="N"), {"input_shapes": {"h0": (256, 256)}, "num_ipus": 1}
    found = report(source, **given)
    assert not found.fits
    fitting = {name for remedy in found.remedies if remedy.fits for name in remedy.arguments}
    assert {"num_ipus", "batch_size"} <= fitting
    assert {"weights": "int8"} in [remedy.arguments for remedy in found.remedies]
    advice = caplog.text.partition("fit with: ")[2]
    for remedy in found.remedies:
        again = report(source, **given | remedy.arguments)
        assert (again.fits, again.num_ipus, again.peak_tile_bytes) == remedy[1:]
        assert all((f"{name}=" in advice) == remedy.fits for name in remedy.arguments)
    rows = next(r.arguments["batch_size"] for r in found.remedies if "batch_size" in r.arguments)
    assert not report(source, **given, batch_size=2 * rows).fits
    assert Report.from_json(json.loads(json.dumps(found.to_json()))).remedies == found.remedies


def test_more_ipus_are_not_advised_where_no_number_helps(caplog):
    found = report(parse("g (float[2048, 1024] x) => (y) { [big] y = Tanh(x) }"), num_ipus=1)
    assert found.remedies and not any(remedy.fits for remedy in found.remedies)
    assert "Nothing that was tried fits" in caplog.text
    assert "In the way: activations" in caplog.text and "'big'" in caplog.text


def test_no_remedy_is_tried_or_named_once_time_is_up(monkeypatch):
    monkeypatch.setattr(remedies, "MAX_SECONDS", 0)
    found = report(layers(), num_ipus=1)
    assert not found.remedies
    assert "In the way: weights" in repr(found) and "num_ipus" not in repr(found)


def test_a_caller_can_do_without_remedies():
    with remedies.without_remedies():
        assert not report(layers(), num_ipus=1).remedies
    assert report(layers(), num_ipus=1).remedies


def test_a_trainers_remedies_fit():
    def trained(rows=64, **options):
        shapes = {"h0": (rows, 128)}
        source = layers(8, 128, rows="N")
        options |= {"loss": "output", "optimizer": ipu_bridge.AdamW(), "input_shapes": shapes}
        return ipu_bridge.Trainer(source, **options).report()

    found = trained(num_ipus=1)
    assert any(remedy.fits for remedy in found.remedies)
    for remedy in found.remedies:
        again = trained(**{"num_ipus": 1} | remedy.arguments)
        assert (again.fits, again.num_ipus, again.peak_tile_bytes) == remedy[1:]


def test_a_budget_holds_auto_back():
    found = report(layers(12), max_ipus=2)
    assert (found.fits, found.num_ipus) == (False, 2)
    assert report(layers(12), **found.remedies[0].arguments).fits


@pytest.mark.parametrize("goal", ["throughput", "latency"])
@pytest.mark.parametrize("rows", ["N", "24"])
def test_the_printed_arguments_repeat_the_choice_and_calls_stay_right(goal, rows, caplog):
    source, x = layers(4, rows=rows), normal(24, 256)
    given = {"input_shapes": {"h0": x.shape}}
    model = assert_matches(source, {"h0": x}, optimize=goal, max_ipus=8, **given)
    found, plain = model.report(), report(source, **given)
    assert found.fits and found.num_ipus * found.replicas <= 8
    if goal == "throughput":
        assert found.throughput > 4 * plain.throughput
    else:
        assert found.samples_per_step >= 24
        assert found.latency_s < plain.latency_s or (rows == "24" and found.cycles == plain.cycles)
    printed = ", ".join(f"{name}={value}" for name, value in found.chosen.items())
    assert printed in caplog.text and printed in repr(found)
    again = ipu_bridge.compile(source, **given, **found.chosen)
    assert again.report().to_json() == found.to_json() | {"chosen": {}}
    assert_close(again(x), model(x), 0)


def test_the_search_is_near_the_best_of_a_grid():
    source = layers(2, 128, rows="N")
    grid = (
        report(source, batch_size=batch, batches_per_step=16, num_ipus=ipus, replicas=2 // ipus)
        for batch in (1, 8, 64, 256, 512)
        for ipus in (1, 2)
    )
    best = max(each.throughput for each in grid if each.fits)
    assert report(source, optimize="throughput", max_ipus=2).throughput > 0.95 * best


@pytest.mark.parametrize(
    "fixed", [{"batch_size": 3}, {"batches_per_step": 1}, {"replicas": 1}, {"num_ipus": 2}]
)
def test_what_the_user_fixed_is_kept(fixed):
    found = report(layers(2, 32, rows="N"), optimize="throughput", max_ipus=4, **fixed)
    assert fixed.items() <= found.chosen.items()


def test_rows_that_depend_on_each_other_are_not_split():
    source = parse("g (float[N, 8] x) => (y) { y = Softmax<axis = 0>(x) }")
    given = {"input_shapes": {"x": (6, 8)}, "optimize": "throughput", "max_ipus": 4}
    found = assert_matches(source, {"x": normal(6, 8)}, **given).report()
    assert found.chosen == {"batches_per_step": 1, "num_ipus": 1, "replicas": 1}


def test_state_keeps_its_streams():
    source = parse("g (float[2, 8] x, float[2, 8] h) => (y, n) { n = Add(x, h) y = Relu(n) }")
    model = ipu_bridge.compile(source, state={"h": "n"}, optimize="throughput", max_ipus=4)
    ones = np.ones((2, 8), np.float32)
    model(ones)
    assert_close(model(ones), 2 * ones)


def test_the_flags(tmp_path, capsys):
    onnx.save(layers(2, 32, rows="N"), tmp_path / "m.onnx")

    def printed(*flags):
        assert main(["report", str(tmp_path / "m.onnx"), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    found = printed("--optimize", "throughput", "--max-ipus", "4", "--replicas", "1")
    assert found["replicas"] == 1
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in found["chosen"].items()]
    assert printed(*flags) == found | {"chosen": {}}
    listed = printed("--batch-size=1", "--available-memory-proportion=0.3,0.2")
    assert [ipu["memory_proportion"] for ipu in listed["ipus"]] == [0.3, 0.2]
