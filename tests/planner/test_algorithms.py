import itertools
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_bridge.planner.liveness import ALIGNMENT, Lifetime, allocate, lifetimes, live_bytes
from ipu_bridge.planner.partition import Chain, balanced_cuts, fewest_stages
from ipu_bridge.planner.steps import Buffer, Step


@st.composite
def programs(draw):
    buffers, steps = [Buffer("input", 40)], []
    for index in range(draw(st.integers(1, 60))):
        reads = draw(st.lists(st.sampled_from(buffers), min_size=1, max_size=3, unique=True))
        sizes = draw(st.lists(st.sampled_from([1, 12, 40, 100]), min_size=1, max_size=2))
        writes = [Buffer(f"{index}.{i}", size) for i, size in enumerate(sizes)]
        same = [b for b in reads if b.size == sizes[0] and draw(st.booleans())]
        steps.append(Step(ir.node("Any", []), (), reads, writes, same))
        buffers += writes
    return steps, draw(st.lists(st.sampled_from(buffers[1:]), max_size=3))


@pytest.mark.parametrize("crowd", [0, 1000])
@settings(max_examples=100)
@given(programs())
def test_running_in_the_arena_never_overwrites_a_live_tensor(crowd, program):
    steps, outputs = program
    spans = lifetimes(steps, outputs)
    with mock.patch("ipu_bridge.planner.liveness._MANY_ALIVE", crowd):
        offsets = {b: at for span, at in allocate(spans).items() for b in span.buffers}
    arena = np.full(max(at + b.size for b, at in offsets.items()), None)

    def place(buffer):
        return arena[offsets[buffer] : offsets[buffer] + buffer.size]

    place(steps[0].reads[0])[:] = steps[0].reads[0]
    for step in steps:
        assert all((place(buffer) == buffer).all() for buffer in step.reads)
        for buffer in step.writes:
            place(buffer)[:] = buffer
        intact = [*step.writes, *(b for b in step.reads if b not in step.overwritable)]
        assert all((place(buffer) == buffer).all() for buffer in intact)
    assert all((place(buffer) == buffer).all() for buffer in outputs)
    assert all(at % ALIGNMENT == 0 for at in offsets.values())
    assert live_bytes(spans, len(steps)).max() <= len(arena)


def test_a_crowd_of_freed_tensors_makes_room_for_a_large_one():
    crowd = [Lifetime([], 8, index, 999 + index % 7) for index in range(1000)]
    assert allocate([*crowd, large := Lifetime([], 8000, 1006, 1007)])[large] == 0


@st.composite
def chains(draw):
    def column(elements):
        return draw(st.lists(elements, min_size=count, max_size=count))

    count = draw(st.integers(1, 8))
    weights = st.lists(
        st.sampled_from([("a", 3), ("b", 5), ("c", 1), ("d", 8)]), max_size=2, unique=True
    )
    numbers = st.integers(0, 9)
    return Chain(column(st.integers(0, 30)), column(numbers), column(weights), column(numbers))


@settings(max_examples=300)
@given(chains(), st.integers(8, 26))
def test_the_partition_equals_the_best_by_brute_force(chain, capacity):
    count = len(chain.cycles)

    def slowest(cuts):
        spans = list(itertools.pairwise([0, *cuts, count]))
        if any(chain.need(*span) > capacity for span in spans):
            return None
        return max(
            sum(chain.cycles[a:b]) + chain.handover_cycles[b - 1] * (b < count) for a, b in spans
        )

    best = {}
    for stages in range(1, count + 1):
        times = map(slowest, itertools.combinations(range(1, count), stages - 1))
        if times := [time for time in times if time is not None]:
            best[stages] = min(times)
    reach = chain.reach(capacity)
    assert fewest_stages(reach) == min(best, default=None)
    for stages, time in best.items():
        cuts = balanced_cuts(chain, reach, stages)
        assert (len(cuts) + 1, slowest(cuts)) == (stages, time)
