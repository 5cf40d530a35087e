"""A plan without weights is compared with the plan that the same model gives with them."""

import json

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.api.compiling import source_for
from ipu_bridge.base.options import Options
from ipu_bridge.cli import main
from ipu_bridge.compiler.building import largest_report
from ipu_bridge.compiler.request import make_request
from ipu_bridge.runtime import devices
from tests.support import normal, parse

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

VARIANTS = [
    {},
    {"precision": "fp16"},
    {"weights": "int8"},
    {"precision": "fp16", "weights": "int8"},
]
TOKENS = {"input_ids": (2, 16)}
SIZES = {"vocab_size": 300, "hidden_size": 64, "num_attention_heads": 4, "use_cache": False}
CONFIGS = {
    "BertForMaskedLM": lambda: transformers.BertConfig(
        **SIZES, num_hidden_layers=1, intermediate_size=128
    ),
    "GPT2LMHeadModel": lambda: transformers.GPT2Config(
        **SIZES, num_hidden_layers=2, bos_token_id=0, eos_token_id=0
    ),
    "LlamaForCausalLM": lambda: transformers.LlamaConfig(
        **SIZES,
        num_hidden_layers=1,
        intermediate_size=128,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
}


def figures(report):
    """All of a report but its names, some of which torch's optimizer changes."""

    def unnamed(item):
        if isinstance(item, dict):
            return {key: unnamed(value) for key, value in item.items() if key != "name"}
        return list(map(unnamed, item)) if isinstance(item, list | tuple) else item

    return unnamed(report.to_json())


def plans(given, example_inputs=None, input_shapes=None):
    """What `plan` gives for each of the variants, from one export."""
    source = source_for(given, Options(), example_inputs, input_shapes, None, weightless=True)
    requests = (make_request(source, Options(**options)) for options in VARIANTS)
    return [figures(largest_report(source, request)) for request in requests]


def as_if_trained(module):
    """New biases are zeros and new scales are ones, which lowering would drop."""
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 20)
    return module.eval()


@pytest.mark.parametrize("head", CONFIGS)
def test_a_config_is_planned_as_its_model_is(head):
    config = CONFIGS[head]()
    model = as_if_trained(getattr(transformers, head)(CONFIGS[head]()))
    config.architectures, config.use_cache, config.dtype = [head], True, "bfloat16"
    before = config.to_dict()
    ids = torch.randint(300, TOKENS["input_ids"])
    assert plans(config, input_shapes=TOKENS) == plans(model, {"input_ids": ids})
    assert config.to_dict() == before


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)),
        )
        self.head, self.offsets = nn.Linear(8, 4), torch.rand(4)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3))) * (self.offsets + torch.arange(4))


def test_a_meta_module_is_planned_as_the_real_one_is_and_left_as_it_was():
    x = torch.rand(2, 3, 16, 16)
    with torch.device("meta"):
        module = Convolutional()
    before = list(module.parameters())
    assert plans(module, x.to("meta")) == plans(as_if_trained(Convolutional()), x)
    assert all(a is b for a, b in zip(module.parameters(), before, strict=True))
    assert module.training and module.offsets.is_meta


def test_a_buffer_that_a_meta_module_updates_is_state():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 256))

        def forward(self, x):
            return self.total.add_(x) * 2

    report = ipu_bridge.plan(Total().to("meta"), input_shapes={"x": (2, 256)})
    assert report.ipus[0].state_bytes == 2 * 256 * 4


def test_weights_are_never_allocated():
    module = nn.Linear(2**17, 2**17, device="meta")
    report = ipu_bridge.plan(
        module, input_shapes={"input": (1, 2**17)}, precision="fp16", num_ipus=1
    )
    assert not report.fits and report.ipus[0].weight_bytes >= 2**35


def test_the_buffers_that_transformers_computes_are_real():
    from ipu_bridge.frontends.transformers.weightless import _computed_buffers

    real = transformers.LlamaForCausalLM(CONFIGS["LlamaForCausalLM"]())
    with torch.device("meta"):
        module = nn.Sequential(transformers.LlamaForCausalLM(real.config))
    found = _computed_buffers(module)[id(module[0].model.rotary_emb.inv_freq)]
    assert torch.equal(found, real.model.rotary_emb.inv_freq)


def layers():
    text = """g (float[n,3,8,8] x) => (float[n,40] y) {
        c = Conv(x, k)
        b = BatchNormalization(c, scale, bias, mean, variance)
        f = Flatten(b)
        t = Transpose(w)
        m = MatMul(f, t)
        d = DequantizeLinear(levels, step)
        p = MatMul(m, d)
        y = Add(p, shift)
    }"""
    vectors = {
        name: np.abs(normal(32, seed=seed)) + 0.1
        for seed, name in enumerate(("scale", "bias", "mean", "variance"))
    }
    levels = (normal(40, 40) * 30).astype(np.int8)
    quantized = {"levels": levels, "step": np.float32(0.01), "shift": normal(40)}
    return parse(text, k=normal(32, 3, 3, 3), w=normal(40, 1152), **vectors, **quantized)


@pytest.fixture
def stripped(tmp_path):
    """An ONNX file whose weights were in a file that is gone."""
    path = tmp_path / "m.onnx"
    onnx.save(layers(), path, save_as_external_data=True, location="m.data", size_threshold=100)
    (tmp_path / "m.data").unlink()
    return path


SHAPES = {"input_shapes": {"x": (4, 3, 8, 8)}}


@pytest.mark.parametrize(
    "options",
    [
        *VARIANTS,
        {"precision": "fp16", "weights": "int4"},
        {"num_ipus": 2},
        {"optimize": "throughput"},
    ],
    ids=str,
)
def test_onnx_without_its_external_data_is_planned_as_it_is_compiled(stripped, options):
    wanted = ipu_bridge.compile(layers(), **SHAPES, **options).report()
    assert ipu_bridge.plan(layers(), **SHAPES, **options) == wanted
    assert ipu_bridge.plan(stripped, **SHAPES, **options) == wanted


def test_a_plan_opens_no_device_and_can_be_dumped(stripped, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "choose", None)
    in_memory = onnx.load(stripped, load_external_data=False)
    assert ipu_bridge.plan(in_memory, **SHAPES, device="ipu", dump=tmp_path / "passes").fits
    last = onnx.load(max((tmp_path / "passes").glob("*.onnx")))
    assert "k" in [value.name for value in last.graph.input]


def test_a_constant_node_may_lack_its_data(tmp_path):
    model = parse("g (float[2,64] x) => (y) { y = MatMul(x, w) }")
    weight = onnx.numpy_helper.from_array(normal(64, 64))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    wanted = ipu_bridge.plan(model)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    in_memory = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    assert figures(ipu_bridge.plan(in_memory)) == figures(wanted)


@pytest.mark.uses_host
def test_a_shape_that_is_missing_with_the_weights_is_named(tmp_path):
    model = parse("g (float[6] x) => (y) { y = Reshape(x, shape) }", shape=np.array([2, 3]))
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").unlink()
    with pytest.raises(ipu_bridge.CompileError, match="a tensor without data"):
        ipu_bridge.plan(path)


@pytest.mark.uses_host
def test_a_model_that_needs_the_host_is_planned(tmp_path):
    text = """g (float[4,64] x) => (y) {
        t = Transpose(w)
        m = MatMul(x, t)
        r = Relu(m)
        y = NonZero(r)
    }"""
    model, path = parse(text, w=normal(64, 64)), tmp_path / "m.onnx"
    wanted = ipu_bridge.plan(model)
    onnx.save(model, path, save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").unlink()
    assert wanted.on_host and figures(ipu_bridge.plan(path)) == figures(wanted)


def test_nothing_without_weights_is_compiled_or_trained(stripped, tmp_path):
    config = CONFIGS["GPT2LMHeadModel"]()
    config.save_pretrained(tmp_path / "gpt2")
    partly = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    in_memory = onnx.load(stripped, load_external_data=False)
    for source in (stripped, in_memory, config, tmp_path / "gpt2", partly):
        with pytest.raises(ipu_bridge.Error, match=r"ipu_bridge\.plan"):
            ipu_bridge.compile(source, **SHAPES)
        with pytest.raises(ipu_bridge.Error, match=r"ipu_bridge\.plan"):
            ipu_bridge.Trainer(source, loss="mse", optimizer=ipu_bridge.SGD(0.1), **SHAPES)
    assert main(["compile", str(stripped), "-o", str(tmp_path / "m.ipub")]) != 0
    assert not (tmp_path / "m.ipub").exists()


def test_automatic_precision_is_refused_without_weights(stripped):
    with pytest.raises(ipu_bridge.OptionError, match="has no weights"):
        ipu_bridge.plan(stripped, example_inputs=normal(4, 3, 8, 8), precision="auto")


@pytest.mark.parametrize(
    ("changes", "shapes", "message"),
    [
        ({}, None, r"input_shapes=\{'input_ids': \(1, 128\)\}"),
        ({}, {"tokens": (1, 8)}, "has no input 'tokens'"),
        ({"architectures": ["pipeline"]}, TOKENS, "no model of transformers"),
        ({"n_layer": 10**6}, TOKENS, "the limit is 1024"),
        ({"n_head": 7}, TOKENS, "Cannot make GPT2LMHeadModel"),
        ({"model_type": "unheard_of"}, TOKENS, "Cannot read the config"),
    ],
)
def test_a_config_that_cannot_be_planned_says_why(tmp_path, changes, shapes, message):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIGS["GPT2LMHeadModel"]().to_dict() | changes))
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.plan(path, input_shapes=shapes)


def test_report_takes_a_folder_with_a_config_unless_it_holds_a_model(tmp_path, capsys):
    config = transformers.GPT2Config(vocab_size=50257, n_embd=64, n_head=4, n_layer=1)
    config.save_pretrained(tmp_path)
    assert main(["report", str(tmp_path), "--shape", "input_ids=1,8", "--json"]) == 0
    table = 50257 * 64 * 4  # which the head shares
    assert table < json.loads(capsys.readouterr().out)["ipus"][0]["weight_bytes"] < 1.1 * table
    onnx.save(layers(), tmp_path / "model.onnx")
    assert main(["report", str(tmp_path), "--shape", "x=1,3,8,8"]) == 0
