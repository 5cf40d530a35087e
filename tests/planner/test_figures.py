"""What a report says of its own uncertainty."""

import dataclasses
import json

import pytest

import ipu_bridge
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.text import figures, rounded
from tests.support import normal, parse

WEIGHTS = {"w": normal(8, 8), "k": normal(8, 8, 3), "g": normal(1, 8, 8), "r": normal(1, 8, 8)}
ATTENTION = "q = MatMul(x, w) t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(q, t) p = Softmax(s)"


def report_of(body):
    used = {name: data for name, data in WEIGHTS.items() if f" {name}" in body.replace("=", "")}
    return ipu_bridge.compile(parse(f"g (float[2, 8, 8] x) => (y) {{ {body} }}", **used)).report()


@pytest.fixture(scope="module")
def report():
    return report_of(f"{ATTENTION} y = MatMul(p, x)")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (f"{ATTENTION} y = MatMul(p, x)", "transformer"),
        ("[attention] h = MatMul(x, w) y = Softmax(h)", "other"),
        ("y = Relu(x)", "other"),
        ("h = Conv(x, k) y = Softmax(h)", "convolutional"),
        ("y = RNN<hidden_size=8>(x, g, r)", "recurrent"),
    ],
)
def test_the_kind_comes_from_the_graph(body, kind):
    assert report_of(body).model_kind == kind


def test_the_range_and_the_error_are_those_of_the_kind(report, tmp_path):
    errors = {"transformer_low": 0.5, "transformer_high": 1.5, "transformer_median": 0.77}
    timed = dataclasses.replace(report, device_s=1e-4, host_s=2e-4, errors=report.errors | errors)
    assert timed.to_json()["throughput_range"] == pytest.approx([1e4 / 3, 1e4])
    assert figures(timed)["Samples per second"] == "6,670"
    timed.to_html(tmp_path / "page.html")
    for shown in (repr(timed), (tmp_path / "page.html").read_text("utf-8")):
        assert "3,330 to 10,000" in shown
        assert "off by 77%" in shown
    trained = dataclasses.replace(timed, is_training=True)
    assert trained.throughput_range != timed.throughput_range
    assert "training transformers" in repr(trained)


def test_a_kind_without_records_says_so_and_has_a_wider_range(report):
    known, unknown = (
        dataclasses.replace(report, model_kind=kind) for kind in ("convolutional", "recurrent")
    )
    low, high = known.throughput_range
    assert unknown.throughput_range[0] < low < report.throughput < high
    assert high < unknown.throughput_range[1]
    assert "No published measurement of running recurrent models" in repr(unknown)


@pytest.mark.parametrize(
    ("share", "fits", "borderline"),
    [(0.8, True, False), (0.9, True, True), (1.1, False, True), (1.2, False, False)],
)
def test_a_verdict_near_the_limit_is_borderline(report, share, fits, borderline):
    near = dataclasses.replace(report, tile_bytes=round(report.peak_tile_bytes / share))
    assert (near.fits, near.to_json()["borderline"]) == (fits, borderline)
    assert ("(borderline)" in repr(near)) == borderline


@pytest.mark.parametrize(
    ("number", "shown"),
    [
        (0, "0"),
        (1234567, "1,230,000"),
        (999.7, "1,000"),
        (12.345, "12.3"),
        (3.14159e-5, "0.0000314"),
    ],
)
def test_three_significant_digits(number, shown):
    assert rounded(number) == shown


def test_a_report_from_before_ranges_prints_with_the_widest(report):
    saved = json.loads(json.dumps(report.to_json()))
    assert Report.from_json(saved).throughput_range == report.throughput_range
    del saved["model_kind"]
    old = Report.from_json(saved | {"errors": {"throughput_median": 0.052}})
    assert old.throughput_range == dataclasses.replace(report, model_kind="other").throughput_range
    assert "saved without its kind" in repr(old)
