"""The same program, on Paddle Inference and on the adapter."""

from pathlib import Path

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.compat import paddle_inference as ours
from tests.support import assert_close, normal

SAVED = Path(__file__).parents[1] / "frontends/paddle/saved"
PIR = (str(SAVED / "pir/model.json"), str(SAVED / "pir/model.pdiparams"))
LEGACY = (str(SAVED / "legacy/model.pdmodel"), str(SAVED / "legacy/model.pdiparams"))
VALUES = dict(np.load(SAVED / "values.npz"))


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


def predict(predictor, x):
    handle = predictor.get_input_handle(predictor.get_input_names()[0])
    handle.reshape(x.shape)
    handle.copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


@pytest.mark.parametrize("files", [PIR, LEGACY, (str(SAVED / "pir"), "model")])
def test_a_program_sees_the_same(paddle, files):
    def program(inference):
        config = inference.Config(*files)
        config.disable_gpu()
        config.disable_mkldnn()
        config.disable_glog_info()
        config.switch_ir_optim(False)
        config.set_cpu_math_library_num_threads(1)
        predictor = inference.create_predictor(config)
        facts = [predictor.get_input_names(), predictor.get_output_names(), config.ir_optim()]
        results = [predict(predictor, normal(rows, 2, 4, 4)) for rows in (3, 1)]
        output = predictor.get_output_handle(predictor.get_output_names()[0])
        facts += [output.shape(), output.type().name, output.type().value, output.lod()]
        (tensor,) = predictor.run([paddle.to_tensor(VALUES["x"])])
        return [*facts, type(tensor)], [*results, tensor.numpy()]

    (facts, results), (real_facts, expected) = program(ours), program(paddle.inference)
    assert facts == real_facts
    for pair in zip(results, expected, strict=True):
        assert_close(*pair)


def test_every_name_is_paddles(paddle):
    for name in ours.__all__:
        original = getattr(paddle.inference, name)
        members = {n for n in dir(getattr(ours, name)) if not n.startswith("_")}
        assert members - set(dir(original)) <= {"set_ipu_bridge_options", "retrive"}


def test_a_folder_and_buffers():
    in_memory = ours.Config()
    program, weights = (Path(name).read_bytes() for name in LEGACY)
    in_memory.set_model_buffer(program, len(program), weights, len(weights))
    for config in (ours.Config(SAVED / "pir"), ours.Config(in_memory)):
        assert_close(predict(ours.create_predictor(config), VALUES["x"]), VALUES["y"])


def test_clones_share_the_model_and_not_the_handles():
    first = ours.create_predictor(ours.Config(*PIR))
    second, x = first.clone(), VALUES["x"].copy()
    assert second.model is first.model
    output = first.get_output_handle(first.get_output_names()[0])
    first.get_input_handle("x").copy_from_cpu(x)
    x[:] = 0
    assert_close(predict(second, VALUES["x"][::-1]), VALUES["y"][::-1])
    first.run()
    output.copy_to_cpu()[:] = 0
    assert_close(output.copy_to_cpu(), VALUES["y"])


def test_paddles_ipu_settings_and_ours(monkeypatch):
    config = ours.Config(*PIR)
    config.enable_ipu(ipu_device_num=2, ipu_micro_batch_size=2, ipu_batches_per_step=3)
    config.set_ipu_config(ipu_enable_fp16=True, ipu_replica_num=2, ipu_enable_half_partial=True)
    x, y = np.tile(VALUES["x"], (6, 1, 1, 1)), np.tile(VALUES["y"], (6, 1))
    predictor = ours.create_predictor(config)
    expected = {"num_ipus": 1, "replicas": 2, "batch_size": 2, "partials": "half"}
    assert {name: predictor.model._runner.options[name] for name in expected} == expected
    assert 1e-6 < np.abs(predict(predictor, x) - y).max() < 1e-2
    monkeypatch.setenv("IPU_BRIDGE_OPTIONS", '{"models": {"pir/*": {"precision": "fp32"}}}')
    assert_close(predict(ours.create_predictor(config), x), y)
    config.set_ipu_bridge_options(precision="fp16")
    assert np.abs(predict(ours.create_predictor(config), x) - y).max() > 1e-6


def test_a_size_other_than_the_declared_one(paddle, tmp_path):
    paddle.seed(0)
    spec = paddle.static.InputSpec([1, 2, 4, 4], name="x")
    paddle.jit.save(paddle.nn.Conv2D(2, 3, 3), str(tmp_path / "m"), [spec])
    files, x = (str(tmp_path / "m.json"), str(tmp_path / "m.pdiparams")), normal(2, 2, 4, 7)
    got, expected = (
        predict(api.create_predictor(api.Config(*files)), x) for api in (ours, paddle.inference)
    )
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda c: ours.convert_to_mixed_precision, "convert_to_mixed_precision"),
        (lambda c: c.enable_mkldnn_bfloat16(), "Config.enable_mkldnn_bfloat16"),
        (lambda c: c.enable_tensorrt_engine(precision_mode=ours.PrecisionType.Int8), "Int8"),
        (lambda c: c.enable_low_precision_io(), "enable_low_precision_io"),
        (lambda c: c.set_ipu_bridge_options(fp16=True), "fp16"),
        (lambda c: ours.create_predictor(ours.Config()), "no model"),
        (lambda c: ours.create_predictor(c).run(), "'x' holds nothing"),
        (lambda c: ours.create_predictor(c).get_input_handle("z"), "Unknown input 'z'"),
        (lambda c: ours.PredictorPool(c, 2).retrieve(2), "2 predictors"),
    ],
)
def test_errors_name_what_is_wrong(mistake, named):
    with pytest.raises(ipu_bridge.Error, match=named):
        mistake(ours.Config(*PIR))
