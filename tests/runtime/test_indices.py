"""A bad index in an input is refused before a device sees it."""

import numpy as np
import pytest

import ipu_bridge
from tests.popart_double.backend import Device
from tests.support import assert_matches, normal, parse

pytestmark = pytest.mark.own_device
WEIGHTS = {"table": normal(5, 2), "one": [1], "two": [2], "updates": normal(2, 2), "five": 5}


@pytest.fixture(autouse=True)
def pod(machine):
    machine.devices.append(Device(1))
    return machine


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, ids)",
        "t = Transpose(ids) s = Slice(t, one, two) c = Cast<to = 6>(s) y = Gather(table, c)",
        "y = GatherElements(table, ids)",
        "y = GatherND(table, ids)",
        "y = ScatterElements(table, ids, updates)",
        'y = ScatterElements<reduction = "add">(table, ids, updates)',
    ],
)
@pytest.mark.parametrize("bad", [5, -6])
def test_a_bad_index_never_reaches_the_device(body, bad, pod):
    source = parse(f"g (int64[2, 2] ids) => (y) {{ {body} }}", **WEIGHTS)
    model = assert_matches(source, {"ids": np.array([[4, 1], [-5, -2]])})
    with pytest.raises(ipu_bridge.InputError, match=r"an index is outside.*input 'ids'") as raised:
        model(np.array([[0, 1], [1, bad]]))
    assert isinstance(raised.value, ipu_bridge.DeviceError)
    assert pod.sessions[0].calls.count("run") == 1


def test_a_division_by_zero_hides_no_bad_index():
    body = "d = Div(five, z) e = Add(d, one) a = Gather(table, e) b = Gather(table, ids)"
    source = parse(f"g (int64[2] z, int64[2] ids) => (a, b) {{ {body} }}", **WEIGHTS)
    with pytest.raises(ipu_bridge.InputError, match="input 'ids'"):
        ipu_bridge.compile(source)(np.array([0, 0]), np.array([0, 9]))


def test_every_micro_batch_of_a_saved_model_is_checked(tmp_path):
    source = parse("g (int64[N] ids) => (y) { y = Gather(table, ids) }", **WEIGHTS)
    ipu_bridge.compile(source, batch_size=2, batches_per_step=2).save(tmp_path / "m.ipub")
    with pytest.raises(ipu_bridge.InputError, match=r"axis of 5.*from 0 to 9"):
        ipu_bridge.load(tmp_path / "m.ipub")(np.array([0, 1, 0, 9]))


def test_a_training_step_is_refused_and_changes_nothing():
    source = parse("g (int64[2] ids) => (y) { y = Gather(table, ids) }", table=WEIGHTS["table"])
    trainer = ipu_bridge.Trainer(source, loss="output", optimizer=ipu_bridge.SGD(1))
    with pytest.raises(ipu_bridge.InputError, match="'ids'"):
        trainer.step(np.array([0, 5]))
    assert trainer.steps == 0


@pytest.mark.parametrize("device", ["simulator", "ipu"])
@pytest.mark.parametrize("risky", ["Gather(table, i)", "Div(five, z)", "Mod(five, z)"])
def test_only_a_branch_that_is_taken_can_stop_a_run(risky, device):
    safe = "Gather(table, five_less)" if "Gather" in risky else "Identity(i)"
    source = parse(
        f"""g (int64 i, bool c) => (y) {{ z = Sub(i, five) y = If<then_branch = a() => (p) {{
        p = {risky} }}, else_branch = b() => (q) {{ q = {safe} }}>(c) }}""",
        five_less=4,
        **WEIGHTS,
    )
    model = assert_matches(source, {"i": np.array(5), "c": np.array(False)}, device=device)
    with pytest.raises(ipu_bridge.DeviceError):
        model(np.array(5), np.array(True))


def test_an_embedding_does_not_count_from_the_end():
    import paddle

    model = ipu_bridge.compile(paddle.nn.Embedding(5, 2), example_inputs=np.array([0, 4]))
    with pytest.raises(ipu_bridge.InputError, match="from -1 to 0"):
        model(np.array([0, -1]))
