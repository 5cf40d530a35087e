"""The errors that reports state must be those of today's planner."""

import importlib
import json
import math
from pathlib import Path

import pytest

from ipu_bridge.planner.constants import measured_errors

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
STALE = "The stated errors are stale. Run `python benchmarks/fit_planner.py`."
MODELS = (
    "resnet50_fp16_io_b8@c600",
    "bertsquad_fp16_gelu_s256_b4@c600",
    "roformer_v2_small_s128_b64@c600",
    "vit_b16_finetune_b17@bow",
)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_the_errors_were_measured_on_these_records_and_constants(script):
    stated = script("stated_errors")
    assert json.loads(stated.BASIS_PATH.read_bytes())["digest"] == stated.digest(), STALE
    assert stated.tables(measured_errors()) in stated.DOCUMENT_PATH.read_text("utf-8"), STALE


def test_the_planner_still_predicts_what_it_did_then(script):
    stated, accuracy = script("stated_errors"), script("planner_accuracy")
    then = json.loads(stated.BASIS_PATH.read_bytes())["predictions"]
    records = {record["id"]: record for record in accuracy.read_records(accuracy.RECORDS_PATH)}
    operators = [name for name, record in records.items() if "op" in record]
    for name in (*operators[::3], *MODELS):
        now = accuracy.Workload(records[name]).predict()
        found = [now[key] for key in stated.COMPARED]
        assert found == pytest.approx(then[name], rel=0.01), f"{name}: {STALE}"


def test_a_half_precision_record_is_rebuilt_in_half_precision(script):
    record = {"id": "", "model": {"arch": "resnet50", "image": [3, 32, 32]}}
    weights = script("workloads").Workload(record).plan.report().ipus[0].weight_bytes
    assert weights == pytest.approx(2 * 25.53e6, rel=0.002)  # with the norms folded in


def test_a_range_narrows_with_more_families_but_not_with_more_records(script):
    ranges = script("ranges")

    def width(families, copies):
        misses = [
            ranges.Miss("transformer", str(family), ratio)
            for family in range(families)
            for ratio in (0.8, 1.25) * copies
        ]
        found = ranges.ranges(misses)
        assert found["recurrent_low"] < found["transformer_low"] < 0.8
        return math.log(found["transformer_high"]) / math.log(1.25)

    assert width(1, 1) == width(1, 20) == pytest.approx(2.353, abs=0.01)  # from a table of t
    assert width(8, 1) == pytest.approx(1.812, abs=0.01)
