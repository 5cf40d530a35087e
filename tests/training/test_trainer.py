from pathlib import Path

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge import SGD, Adam, Trainer
from ipu_bridge.runtime.popart import instances
from ipu_bridge.runtime.processes import processes
from tests.popart_double.backend import Device
from tests.support import assert_close, normal, onnx_runtime, parse

X, LABELS = normal(8, 4), np.arange(8) % 3
WEIGHTS = {"w": normal(4, 6), "b": normal(6), "v": normal(6, 3)}


def net(middle="d = Relu(a)", rows="N", **more):
    text = f"g (float[{rows}, 4] x) => (y) {{ a = Gemm(x, w, b) {middle} y = MatMul(d, v) }}"
    return parse(text, **WEIGHTS, **more)


NORMED = net(
    "n = BatchNormalization(a, scale, shift, mean, variance) e = Add(n, tiny) "
    "m = Where(mask, e, a) d = Dropout(m, half)",
    scale=normal(6),
    shift=normal(6),
    mean=normal(6),
    variance=abs(normal(6)),
    tiny=[1e-3],
    half=0.5,
    mask=normal(6) > 0,
)


def trainer(model=None, optimizer=None, **options):
    return Trainer(
        model or net(), optimizer=optimizer or Adam(0.01), **{"loss": "cross_entropy"} | options
    )


def assert_same_weights(one, other, tolerance=0):
    assert one.weights.keys() == other.weights.keys()
    for name, weight in one.weights.items():
        assert_close(weight, other.weights[name], tolerance)


@pytest.mark.parametrize(
    "options", [{"gradient_accumulation": 4}, {"replicas": 2, "loss_scale": 64}, {"num_ipus": 2}]
)
def test_splitting_a_batch_changes_nothing(options):
    whole, split = trainer(optimizer=SGD(0.1)), trainer(optimizer=SGD(0.1), **options)
    for _ in range(3):
        assert split.step(X, LABELS) == pytest.approx(whole.step({"x": X}, LABELS))
    assert_same_weights(split, whole, 1e-6)


def test_a_schedule_needs_no_new_graph_and_frozen_weights_stay():
    learner = trainer(optimizer=SGD(lambda step: 0.1 * (step == 1)), frozen="[wb]")
    moved = []
    for _ in range(3):
        before = learner.weights["v"]
        learner.step(X, LABELS)
        moved.append(not np.array_equal(learner.weights["v"], before))
    assert (moved, list(learner.weights), len(learner._runner._groups)) == (
        [False, True, False],
        ["v"],
        1,
    )


def test_dropout_is_seeded_scaled_and_off_in_evaluation():
    model = parse(
        "g (float[4000] x) => (y) { p = Mul(x, w) y = Dropout(p, ratio) }",
        w=np.ones(4000, "f4"),
        ratio=0.25,
    )
    runs = [trainer(model, SGD(4000), loss="output", seed=seed) for seed in (0, 0, 1)]
    ones = np.ones(4000, np.float32)
    assert runs[0].evaluate(ones) == 1
    for run in runs:
        loss, gradient = run.step(ones), 1 - run.weights["w"]
        assert set(np.round(gradient * 0.75, 4)) == {0, 1}
        assert loss == pytest.approx(gradient.mean(), rel=1e-5) == pytest.approx(1, abs=0.04)
    assert [np.array_equal(run.weights["w"], runs[0].weights["w"]) for run in runs] == [
        True,
        True,
        False,
    ]


def test_half_precision_keeps_master_weights_and_scales_the_loss():
    model, x = (
        parse("g (float[2] x) => (y) { p = Mul(x, w) y = Mul(p, x) }", w=[1.0, 1.0]),
        np.float32([1e-4] * 2),
    )
    for loss_scale, change in ((1, 0), (2**14, 5e-5)):
        learner = trainer(model, SGD(1e4), loss="output", precision="fp16", loss_scale=loss_scale)
        learner.step(x)
        assert 1 - learner.weights["w"][0] == pytest.approx(change, rel=0.01)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_loss_that_is_not_finite_leaves_everything_whole(accumulation):
    broken, clean = (trainer(NORMED, gradient_accumulation=accumulation) for _ in range(2))
    with pytest.raises(ipu_bridge.TrainingError, match="not finite at step 1"):
        broken.step(X * np.float32("nan"), LABELS)
    assert broken.step(X, LABELS) == clean.step(X, LABELS)
    assert_same_weights(broken, clean)


def test_a_gradient_that_is_not_finite_is_caught_too():
    learner = trainer(net("z = Sub(a, a) d = Sqrt(z)"))
    with pytest.raises(ipu_bridge.TrainingError, match="gradient"):
        learner.step(X, LABELS)
    assert_close(learner.weights["w"], WEIGHTS["w"], 0)


def test_evaluate_weighs_by_the_labels_that_count():
    labels = np.where(np.arange(8) < 3, -100, LABELS)
    assert trainer(net(rows=4)).evaluate(X, labels) == pytest.approx(
        trainer().evaluate(X[3:], LABELS[3:])
    )


def test_fit_skips_only_a_short_batch_that_fits_no_shape(caplog):
    batches = [(X[:4], LABELS[:4]), {"x": X[4:], "labels": LABELS[4:]}, (X[:3], LABELS[:3])]
    assert len(trainer().fit(batches, epochs=2)) == 6
    assert len(trainer(net(rows=4)).fit(batches, epochs=2)) == 4
    assert "short batch" in caplog.text
    with pytest.raises(ipu_bridge.OptionError, match="iterator"):
        trainer().fit(iter(batches), epochs=2)


def test_trained_weights_go_to_onnx_and_to_compile(tmp_path):
    learner = trainer(NORMED)
    losses = learner.fit([(X, LABELS)] * 60, progress=False)
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    learner.export_onnx(tmp_path / "m.onnx")
    (logits,) = onnx_runtime(onnx.load(tmp_path / "m.onnx"), {"x": X})
    assert_close(ipu_bridge.compile(learner)(X), logits)
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), LABELS])
    assert learner.evaluate(X, LABELS) == pytest.approx(loss, rel=1e-5)


def test_the_graph_for_popart_has_only_variables_as_initializers(tmp_path):
    trainer(NORMED, example_inputs=X, precision="fp16").export_training_onnx(tmp_path / "t.onnx")
    graph = onnx.load(tmp_path / "t.onnx").graph
    assert {t.name: t.data_type for t in graph.initializer} == dict.fromkeys(
        [*WEIGHTS, "scale", "shift", "mean", "variance"], 1
    )
    outputs = {node.op_type: len(node.output) for node in graph.node}
    assert (outputs["BatchNormalization"], outputs["Dropout"]) == (5, 2)
    assert all(
        n.attribute[0].t.data_type != onnx.TensorProto.BOOL
        for n in graph.node
        if n.op_type == "Constant"
    )


def test_a_checkpoint_of_format_version_1_resumes():
    resumed, unbroken = trainer(), trainer()
    resumed.load_checkpoint(Path(__file__).with_name("version_1.npz"))
    assert resumed.step(X, LABELS) == pytest.approx(unbroken.fit([(X, LABELS)] * 3)[-1])
    assert_same_weights(resumed, unbroken, 1e-5)


def test_a_wrong_checkpoint_is_refused_and_changes_nothing(tmp_path):
    trainer(optimizer=SGD(0.1)).save_checkpoint(tmp_path / "sgd")
    trainer(NORMED).save_checkpoint(tmp_path / "larger")
    (tmp_path / "cut").write_bytes((tmp_path / "sgd").read_bytes()[:-40])
    np.savez(tmp_path / "plain.npz", x=X)
    learner = trainer()
    for name, cause in {
        "sgd": "with sgd",
        "larger": "another model",
        "cut": "whole",
        "plain.npz": "not a checkpoint",
    }.items():
        with pytest.raises(ipu_bridge.FileError, match=cause):
            learner.load_checkpoint(tmp_path / name)
    assert_same_weights(learner, trainer())


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (None, "needs labels"),
        (LABELS[:7], "shape"),
        (LABELS + 1, "label 3"),
        (LABELS * 1.0, "class numbers"),
    ],
)
def test_bad_labels_are_named(labels, cause):
    with pytest.raises(ipu_bridge.InputError, match=cause):
        trainer().step(X, labels)


@pytest.mark.parametrize(
    "options",
    [{"loss": "hinge"}, {"frozen": "q*"}, {"frozen": "*"}, {"precision": "auto"}, {"seed": -1}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ipu_bridge.OptionError, match=next(iter(options))):
        trainer(**options)


def test_the_report_counts_what_training_adds():
    body = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(16))
    model = parse(
        f"g (float[512, 64] h0) => (h16) {{ {body} }}",
        **{f"w{i}": normal(64, 64, seed=i) for i in range(16)},
    )
    inference, size = ipu_bridge.compile(model).report(), 16 * 64 * 64 * 4
    plain, recomputed = (trainer(model, recompute=on).report() for on in (False, True))
    assert plain.ipus[0].optimizer_bytes == 2 * size
    assert plain.ipus[0].activation_bytes > 16 * 512 * 64 * 4
    assert 2 * inference.cycles < plain.cycles < recomputed.cycles
    assert recomputed.memory_bytes < plain.memory_bytes
    first, last = trainer(model, num_ipus=2, gradient_accumulation=4).report().ipus
    assert (first.stash_bytes > 0, last.stash_bytes) == (True, 0)


def test_a_pipeline_cannot_share_a_weight_between_ipus():
    text = "g (float[2, 4] x) => (y) { a = MatMul(x, w) h = Tanh(a) y = MatMul(h, w) }"
    model, options = parse(text, w=normal(4, 4)), {"split_at": "y", "gradient_accumulation": 4}
    assert trainer(model, pipelining=False, **options).report().num_ipus == 2
    with pytest.raises(ipu_bridge.CompileError, match="shares the weight 'w'"):
        trainer(model, **options)


@pytest.mark.own_device
class TestOnTheDriver:
    """The double adds 1 to every variable in a step."""

    @pytest.fixture(autouse=True)
    def pod(self, machine):
        machine.devices += [Device(1), Device(2), Device(4)]

    def test_options_buffers_schedule_and_seeds(self, machine):
        learner = trainer(
            NORMED,
            SGD(lambda step: 2.0**-step),
            gradient_accumulation=4,
            replicas=2,
            num_ipus=2,
            recompute=True,
        )
        x, labels = np.tile(X, (2, 1)), np.tile(LABELS, 2)
        learner.fit([(x, labels)] * 2, progress=False)
        (session,) = machine.sessions
        assert (session.loss, session.device.ipus, len(set(session.seeds))) == ("loss", 4, 2)
        assert session.optimizer[1]["defaultLearningRate"] == (0.5 / 8, False)
        assert_close(session.inputs["labels"], np.int32(labels))
        expected = {
            "accumulationFactor": 4,
            "enablePipelining": True,
            "autoRecomputation": "Pipeline",
            "enableDistributedReplicatedGraphs": False,
        }
        assert session.options.items() >= expected.items()

    def test_popruns_settings(self, machine, monkeypatch):
        settings = {
            "NUM_TOTAL_REPLICAS": 12,
            "NUM_LOCAL_REPLICAS": 4,
            "REPLICA_INDEX_OFFSET": 8,
            "NUM_IPUS_PER_REPLICA": 1,
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"POPDIST_{name}", str(value))
        stops = []
        monkeypatch.setattr(instances, "_backend_is_running", False)
        monkeypatch.setattr(processes(), "at_exit", stops.append)
        for _ in range(2):
            with trainer() as learner:
                learner.step(X, LABELS)
        assert (machine.popdist.state, len(stops)) == ("initialized", 1)
        expected = {
            "enableDistributedReplicatedGraphs": True,
            "globalReplicationFactor": 12,
            "globalReplicaOffset": 8,
            "replicatedGraphCount": 4,
        }
        assert machine.sessions[0].options.items() >= expected.items()
        assert machine.sessions[0].device is machine.devices[-1]
        with pytest.raises(ipu_bridge.DeviceError, match="ipus-per-replica"):
            trainer(num_ipus=2).step(X, LABELS)

    def test_out_of_memory(self, machine):
        machine.failures["prepare"] = MemoryError("tile 0")
        with pytest.raises(ipu_bridge.DeviceError, match="report"):
            trainer().step(X, LABELS)


def test_evaluate_does_not_cut_what_may_be_a_sequence():
    model = net("d = CumSum(a, axis)", axis=0)
    short, whole = (trainer(model, example_inputs=x) for x in (X[:4], X))
    assert short.evaluate(X, LABELS) == whole.evaluate(X, LABELS)


def test_a_checkpoint_that_leaves_nothing_to_do_is_named(tmp_path, caplog):
    runs = [trainer().fit([(X, LABELS)], checkpoint=tmp_path / "state") for _ in range(2)]
    assert (len(runs[1]), caplog.text.count("Nothing was trained")) == (0, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: trainer().step(X, [[1], [1, 2]]),
        lambda: trainer(loss="mse").step(X, [["a"] * 3] * 8),
        lambda: trainer(loss="binary_cross_entropy_with_logits").step(X, np.full((8, 3), -100)),
        lambda: trainer().shard(3),
        lambda: trainer().shard({"x": X}),
    ],
)
def test_bad_data_is_an_input_error(call):
    with pytest.raises(ipu_bridge.InputError):
        call()
