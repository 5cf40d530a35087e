"""Random graphs in fp16, on large and whole numbers: each is right, or the user is warned."""

import logging

import numpy as np
import pytest

import ipu_bridge
from tests.random_graphs.draft import ORT_REFUSALS
from tests.random_graphs.generator import generate
from tests.support import assert_close, onnx_runtime

QUICK, ALL = 100, 2000
TOLERANCE = 0.01
MOST_FALSE_ALARMS = 0.05


def enlarged(feeds, seed):
    """Floats of up to some thousands, half of them whole. Integers may be indices, so they stay."""
    rng, found = np.random.default_rng(seed), dict(feeds)
    for name, x in feeds.items():
        if x.dtype.kind == "f":
            large = x * rng.choice([10, 100, 1000, 3000])
            found[name] = np.asarray(np.round(large) if rng.random() < 0.5 else large, x.dtype)
    return found


def is_within_tolerance(got, expected):
    try:
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, TOLERANCE)
    except AssertionError:
        return False
    return True


def has_broken_down(result):
    """ONNX Runtime's int32 sums saturate where ours wrap, and its variances can cancel to NaN."""
    if result.dtype == np.int32:
        return np.isin(result, [-(2**31), 2**31 - 1]).any()
    return result.dtype == np.float32 and np.isnan(result).any()


def outcome(seed, caplog):
    """Whether the results are right, and the warnings. None if there is no reference."""
    model, feeds = generate(seed)
    feeds = enlarged(feeds, seed)
    try:
        expected = onnx_runtime(model, feeds)
    except ORT_REFUSALS:
        return None
    if any(map(has_broken_down, expected)):
        in_float32 = ipu_bridge.compile(model).run(feeds)
        if not is_within_tolerance([in_float32[y.name] for y in model.graph.output], expected):
            return None
    caplog.clear()
    results = ipu_bridge.compile(model, precision="fp16", example_inputs=feeds).run(feeds)
    logged = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
    warnings = [message for message in logged if not message.startswith("Running on")]
    return is_within_tolerance([results[y.name] for y in model.graph.output], expected), warnings


@pytest.mark.parametrize("count", [QUICK, pytest.param(ALL, marks=pytest.mark.slow)])
def test_each_graph_is_right_or_warned_of(count, caplog):
    outcomes = {seed: found for seed in range(count) if (found := outcome(seed, caplog))}
    right = {seed: warnings for seed, (is_right, warnings) in outcomes.items() if is_right}
    silent = [
        seed for seed, (_, warnings) in outcomes.items() if seed not in right and not warnings
    ]
    false_alarms = {seed: warnings for seed, warnings in right.items() if warnings}
    print(f"{len(outcomes)} ran, {len(right)} are right; warned of among those: {false_alarms}")
    assert len(outcomes) > 0.95 * count and 0.3 * count < len(right) < 0.95 * count
    assert not silent
    assert len(false_alarms) <= MOST_FALSE_ALARMS * len(right)
