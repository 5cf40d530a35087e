"""ONNX's node tests. They are one test, so that only its worker pays for building them."""

import dataclasses
import unittest

import numpy as np
import onnx.backend.test
import pytest

from ipu_bridge import onnx_backend
from tests.conformance import operators_page
from tests.conformance.cases import (
    ERROR_MARGIN,
    INEXACT_REFERENCE,
    in_scope,
    listed_inexact,
    listed_refusals,
    outcome,
)

# By operator, the inputs that decide a shape or the course of a loop, as the cases name them.
STATIC = {
    "AffineGrid": "size",
    "CenterCropPad": "shape",
    "Col2Im": "image_shape block_shape",
    "ConstantOfShape": "x",
    "Dropout": "r t",
    "Expand": "new_shape",
    "Loop": "cond trip_count",
    "MaxUnpool": "output_shape",
    "MelWeightMatrix": "num_mel_bins dft_length sample_rate lower_edge_hertz upper_edge_hertz",
    "OneHot": "depth",
    "Pad": "pads axes",
    "Range": "start limit delta",
    "Reshape": "shape",
    "Slice": "starts ends axes steps",
    "Split": "split",
    "STFT": "frame_step frame_length",
    "Tile": "y",
    "TopK": "k",
    "Unpack": "count",
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], "x"),
    **dict.fromkeys(["CumProd", "CumSum", "DFT"], "axis"),
    **dict.fromkeys(["Resize", "Upsample"], "roi scales sizes"),
    **dict.fromkeys(["Squeeze", "Unsqueeze"], "axes"),
}


def test_each_case_passes_or_is_refused_as_listed():
    inexact = INEXACT_REFERENCE.keys() | listed_inexact().keys()
    cases = {name: case for name, case in in_scope().items() if name not in inexact}
    outcomes = {name: outcome(case) for name, case in cases.items()}
    assert {name: o.wrong for name, o in outcomes.items() if o.wrong} == {}
    refused = {name: o.refusal for name, o in outcomes.items() if o.refusal}
    assert refused == listed_refusals(), "Bring tests/conformance/refused.json up to date."
    assert len(cases) - len(refused) >= 0.9 * len(in_scope()) > 1500

    # A data input that was bound would test constant folding, not the lowering.
    for name, found in outcomes.items():
        op_type = operators_page.subject(name)
        allowed = "axes" if op_type.startswith("Reduce") else STATIC.get(op_type, "")
        assert found.constants <= set(allowed.split()), name


def test_inexact_cases_miss_their_tolerance_and_keep_their_bound():
    for name, (_, error) in listed_inexact().items():
        case = in_scope()[name]
        assert outcome(case).wrong, f"{name} passes now"
        found = outcome(dataclasses.replace(case, rtol=0, atol=ERROR_MARGIN * error))
        assert (found.wrong, found.refusal) == ("", ""), name


def test_cases_with_an_inexact_reference_meet_their_tolerance_against_the_float64_result():
    for name, exact in INEXACT_REFERENCE.items():
        case = in_scope()[name]
        ((inputs, (stored,)),) = case.data_sets
        assert not np.allclose(exact(*inputs), stored, case.rtol, case.atol), f"{name} is exact now"
        found = outcome(case, [(inputs, [exact(*inputs)])])
        assert (found.wrong, found.refusal) == ("", "")


@pytest.mark.parametrize("spoil", [lambda y: y * 1.002, lambda y: y[None], np.float64])
def test_a_wrong_value_shape_or_dtype_is_noticed(spoil):
    case = in_scope()["test_add"]
    ((inputs, (y,)),) = case.data_sets
    assert outcome(dataclasses.replace(case, data_sets=[(inputs, [spoil(y)])])).wrong


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_runner_accepts_the_module():
    tests = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    names = ["test_add_cpu", "test_top_k_cpu", "test_add_cuda", "test_nonzero_example_cpu"]
    result = unittest.TestSuite(map(tests, names)).run(unittest.TestResult())
    assert (result.testsRun, result.failures) == (4, [])
    assert [test.id().rpartition(".")[2] for test, _ in result.skipped] == ["test_add_cuda"]
    ((_, trace),) = result.errors
    assert "depends on the data" in trace


def test_the_operators_page_is_current():
    is_current = operators_page.PAGE.read_text() == operators_page.render()
    assert is_current, f"docs/operators.md is stale. Run: {operators_page.COMMAND}"
