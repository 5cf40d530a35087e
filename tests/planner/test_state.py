import dataclasses

import onnx_ir as ir
import pytest

from ipu_bridge.base.dtypes import F32
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import new_value
from ipu_bridge.planner.plan import Plan
from ipu_bridge.planner.targets import TARGETS

X_BYTES, STATE_BYTES = 4 * 256 * 4, 64 * 4 * 256 * 4


def report(*, stateful=True, **options):
    """Of three layers: "read" alone reads h, "write" computes the next h, and "last" gives y."""
    h, x = new_value(F32, (64, 4, 256), "h"), new_value(F32, (4, 256), "x")
    graph = ir.Graph([h, x], [], nodes=[])
    mixed = Builder(graph, [Origin("read", "Add")]).add(h, x)
    h_next = Builder(graph, [Origin("write", "Tanh")]).op("Tanh", mixed)
    y = Builder(graph, [Origin("last", "ReduceSum")]).reduce("ReduceSum", h_next, [0])
    graph.outputs.extend([y, h_next])
    return Plan(graph, Options(**options), state={h: h_next} if stateful else {}).report()


def test_state_is_resident_and_is_not_streamed():
    kept, streamed = report(batches_per_step=3), report(stateful=False, batches_per_step=3)
    assert kept.transfer_bytes == 3 * 2 * X_BYTES
    assert streamed.transfer_bytes == 3 * 2 * (X_BYTES + STATE_BYTES)
    assert kept.host_s < streamed.host_s
    assert (kept.samples_per_step, streamed.samples_per_step) == (3 * 4, 3 * 64)
    assert (kept.ipus[0].state_bytes, streamed.ipus[0].state_bytes) == (STATE_BYTES, 0)
    # A streamed h is overwritten in place, and a resident one is not.
    assert kept.memory_bytes == pytest.approx(streamed.memory_bytes + STATE_BYTES, abs=X_BYTES)
    assert kept.cycles > streamed.cycles
    assert ("h", "state", STATE_BYTES, 0) in kept.largest_tensors


def test_state_lives_with_its_first_reader_and_crosses_a_link_if_computed_elsewhere():
    def added_cycles(cut):
        kept = report(split_at=(cut,))
        assert [ipu.state_bytes for ipu in kept.ipus] == [STATE_BYTES, 0]
        return kept.cycles - report(stateful=False, split_at=(cut,)).cycles

    link = STATE_BYTES / TARGETS["mk2"].link_bytes_per_second * TARGETS["mk2"].hertz
    assert 0 < added_cycles("last") < link < added_cycles("write")


def test_state_switches_pipelining_off():
    options = {"split_at": ("write",), "batches_per_step": 8}
    assert report(stateful=False, **options).pipelined
    assert not report(**options).pipelined


def test_state_and_transfers_are_shown(tmp_path):
    found = report()
    found.to_html(tmp_path / "report.html")
    for shown in (repr(found), (tmp_path / "report.html").read_text("utf-8")):
        assert "State" in shown
        assert "ms (8.19 kB)" in shown
    assert found.to_json()["transfer_bytes"] == 2 * X_BYTES
    assert found.to_json()["ipus"][0]["state_bytes"] == STATE_BYTES
    assert "State" not in repr(report(stateful=False))
    assert "ms (" not in repr(dataclasses.replace(found, transfer_bytes=None))
