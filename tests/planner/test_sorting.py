"""The cost of TopK and Sort, which follows PopLibs' bitonic network."""

import pytest

import ipu_bridge
from ipu_bridge.planner.kernels import Sorting
from tests.support import parse


@pytest.mark.parametrize(
    ("length", "kept", "lengths"),
    [
        (1, 1, []),
        (8, 1, [8, 4, 2]),
        (8, 2, [8, 8, 4, 4, 2]),
        (8, 8, [8] * 6),
        (1000, 1000, [1000] * 55),
    ],
)
def test_the_passes_of_a_bitonic_network(length, kept, lengths):
    assert Sorting(3, length, kept).passes() == [3 * n for n in lengths]


def test_reading_positions_costs_a_whole_sort():
    def estimate(outputs):
        source = parse(f"g (float[64, 32768] x) => ({outputs}) {{ v, i = TopK(x, k) }}", k=[2])
        return ipu_bridge.compile(source).report()

    values, positions = estimate("v"), estimate("v, i")
    assert positions.cycles > 5 * values.cycles
    assert positions.memory_bytes > 6 * 64 * 32768 * 4
