import copy
import gc

import pytest
import torch
from torch import nn

import ipu_bridge
from ipu_bridge.compat.torch_compile import compiled_graphs

BUCKETS = {"buckets": {1: [8, 16]}}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    gc.collect()


@pytest.fixture
def made():
    """Gives the calls of each model that was compiled in this test and is still in use."""
    earlier = compiled_graphs()
    return lambda: [graph.calls for graph in compiled_graphs() if graph not in earlier]


def on_ipu(module, dynamic=None, **options):
    return torch.compile(module, backend="ipu_bridge", dynamic=dynamic, options=options)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)

    def forward(self, ids, mask=None):
        tokens = self.embedding(ids)
        if mask is None:
            return {"mean": tokens.mean(1)}
        mean = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"mean": mean, "more": (tokens, None, ids.shape[1] * 2)}


def text(rows, length):
    return torch.randint(2, 20, (rows, length)), torch.ones(rows, length, dtype=torch.int64)


def test_every_length_runs_in_one_model_and_keeps_its_structure(made):
    module = Pooler().eval()
    compiled = on_ipu(module, **BUCKETS)
    for length in range(16, 1, -1):
        inputs = text(2, length)
        got, expected = compiled(*inputs), module(*inputs)
        same(got, expected)
        assert type(got["more"][2]) is int
    assert made() == [15]
    with pytest.raises(ipu_bridge.InputError, match="largest bucket is 16"):
        compiled(*text(2, 17))


def test_any_rows_share_a_model_but_for_one_row(made):
    module = Pooler().eval()
    compiled = on_ipu(module, batch_size=2, buckets={1: [8]})
    for shape in [(3, 3), (2, 5), (7, 8), (1, 4), (1, 6)]:
        inputs = text(*shape)
        same(compiled(*inputs), module(*inputs))
    assert made() == [3, 2]


def test_sizes_that_are_equal_by_chance_stay_apart(made):
    def function(x):
        return x + torch.arange(x.shape[1])

    compiled = on_ipu(function, dynamic=True, buckets={1: [8]})
    for length in (3, 5):
        x = torch.randn(3, length)
        same(compiled(x), function(x))
    assert made() == [2]


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_attention_that_no_grad_selects(made, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.1, activation, 1e-3, True, norm_first).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    future = torch.ones(3, 3, dtype=torch.bool).triu(1) if norm_first else None

    def function(x):
        attended = layer.self_attn(x, x, x, padding, True, future, norm_first)
        return layer(x, future, padding), attended

    with torch.no_grad():
        same(on_ipu(function)(x), function(x))
    assert made() == [1]


def test_a_size_that_the_graph_fixes_is_not_padded(made, caplog):
    def function(x):
        return sum(x[:, step] * step for step in range(x.shape[1]))

    x = torch.randn(2, 3)
    same(on_ipu(function, **BUCKETS)(x), function(x))
    assert made() == [1]
    assert "only the size 3 along axis 1" in caplog.text


def test_an_input_of_fixed_size_does_not_hide_the_bucketed_one(made):
    module = nn.Linear(3, 1).eval()

    def function(style, x):
        return module(style) * x

    compiled = on_ipu(function, buckets={1: [8]})
    for length in (4, 6):
        inputs = torch.randn(2, 3), torch.randn(2, length)
        same(compiled(*inputs), function(*inputs))
    assert made() == [2]


def test_recurrent_layers_run_on_the_device(made):
    module, x = nn.LSTM(3, 4).eval(), torch.randn(5, 2, 3)
    same(on_ipu(module)(x), module(x))
    assert made() == [1]


def test_a_call_without_a_mask_is_not_padded(made, caplog):
    module = Pooler().eval()
    compiled = on_ipu(module, **BUCKETS)
    for length in (16, 5):
        ids, _ = text(1, length)
        same(compiled(ids), module(ids))
    assert made() == [1, 1]
    assert caplog.text.count("padding changes the results") == 1


def test_padding_that_the_first_values_would_hide_is_found():
    compiled = on_ipu(lambda x: x.amax(1), **BUCKETS)
    x = torch.rand(2, 5)
    same(compiled(x), x.amax(1))
    same(compiled(-x), (-x).amax(1))


def test_pad_values_go_by_the_arguments_names(made):
    def count(features):
        return (features["ids"] != 1).sum(1)

    compiled = on_ipu(count, buckets={1: [8]}, pad_values={"ids": 1})
    for length in (3, 6):
        assert compiled({"ids": text(1, length)[0]}).tolist() == [length]
    assert made() == [2]


def test_changed_weights_are_never_stale(made):
    module, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(2, 3)
    compiled = on_ipu(module)
    edits = [
        lambda: None,
        lambda: module[0].load_state_dict(nn.Linear(3, 3).state_dict()),
        lambda: module[0].weight.data[1].mul_(2),
        lambda: module[1].running_mean.add_(1),
    ]
    for edit in edits:
        edit()
        same(compiled(x), module(x))
    assert made() == [1]


@pytest.mark.parametrize("hash_weights", [True, False])
def test_instances_of_a_class_keep_their_own_models(made, hash_weights):
    modules, x = [nn.Linear(3, 2).eval() for _ in range(2)], torch.randn(2, 3)
    for module in modules * 2:
        same(on_ipu(module, hash_weights=hash_weights)(x), module(x))
    assert made() == [2, 2]
    with torch.no_grad():
        module.bias.add_(1)
    same(on_ipu(module, hash_weights=hash_weights)(x), module(x))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        self.total += x.relu_()
        result = self.total + self.last
        self.last = x * 2
        return result


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_buffers_and_inputs_are_updated_as_in_torch(made, mode):
    module = Accumulator().eval()
    reference, compiled = copy.deepcopy(module), on_ipu(module)
    with mode():
        for x in (torch.zeros(3), *torch.randn(4, 3)):
            given, kept = x.clone(), x.clone()
            same(compiled(given), reference(kept))
            same((given, module.state_dict()), (kept, reference.state_dict()))
    assert len(made()) <= 2 and sum(made()) >= 3


def test_a_write_to_shared_memory_is_refused():
    x = torch.zeros(4)
    with pytest.raises(ipu_bridge.InputError, match="shares its memory"):
        on_ipu(lambda a, b: a.add_(1) + b)(x[:3], x[1:])


def test_views_still_share_memory_across_a_graph_break(made, caplog):
    def function(x):
        y = x.t() * 2
        row, column = x[1], y[:, 1]
        torch._dynamo.graph_break()
        row.add_(1)
        column.mul_(3)
        torch._dynamo.graph_break()
        return y.t().view(-1) + x.sum()

    x = torch.randn(3, 4)
    given = x.clone()
    same((on_ipu(function)(given), given), (function(x), x))
    assert made() == [1, 1, 1]
    assert "breaks the graph" in caplog.text


def test_numbers_among_the_arguments_are_followed():
    def function(x, count, scale):
        return x[:count] * scale

    compiled, x = on_ipu(function, dynamic=True), torch.randn(6)
    for numbers in [(2, 0.5), (3, 0.5), (3, 1.5)]:
        same(compiled(x, *numbers), function(x, *numbers))


def test_a_graph_without_inputs_gives_results_of_its_own():
    module = nn.Linear(2, 2).eval()
    compiled = on_ipu(lambda: module.weight * 2)
    compiled().add_(1)
    same(compiled(), module.weight * 2)


def test_calls_stay_on_the_device_past_the_recompile_limit(made):
    compiled = on_ipu(lambda x: x + 1, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(2, 6):
            same(compiled(torch.zeros(size)), torch.ones(size))
    assert made() == [1, 1, 1, 1]


@pytest.mark.parametrize("spelling", ["module", "method", "forward"])
def test_training_mode_and_backward_point_to_the_trainer(made, spelling):
    module, (ids, _) = Pooler(), text(2, 3)
    expected, compiled = module(ids), module
    if spelling == "module":
        compiled = on_ipu(module)
    elif spelling == "method":
        module.compile(backend="ipu_bridge")
    else:
        module.forward = on_ipu(module.forward)
    for _ in range(2):
        module.train()
        with pytest.raises(ipu_bridge.OptionError, match=r"training mode.*Trainer"):
            compiled(ids)
        module.eval()
        result = compiled(ids)
        same(result, expected)
    with pytest.raises(ipu_bridge.TrainingError, match="Trainer"):
        result["mean"].sum().backward()
    assert made() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket": {1: [8]}}, "'bucket' is not an argument"),
        ({"precision": "fp8"}, "precision"),
        ({"outputs": ["y"]}, "'outputs' cannot be used"),
        ({"buckets": {"length": [8]}}, "axis number"),
        ({"replicas": 2}, "need batch_size"),
        ({"hash_weights": "no"}, "hash_weights"),
    ],
)
def test_options_are_checked(options, message):
    with pytest.raises(ipu_bridge.OptionError, match=message):
        on_ipu(lambda x: x + 1, **options)(torch.zeros(2))


def test_options_reach_the_compiler():
    module, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    error = (on_ipu(module, precision="fp16")(x) - module(x)).abs().max()
    assert 1e-5 < error < 1e-2
