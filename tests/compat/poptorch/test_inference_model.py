"""`poptorch.inferenceModel`, against eager torch."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ipu_bridge.compat import poptorch

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    label: str


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 4)

    def forward(self, x, extra, scale=2, *, shift=None):
        y = self.fc(x + extra["a"] - extra["b"][0]) * scale + shift
        return {"y": y, "rest": [Pair(x, y.sum()), Scores(y.argmax(1), "top")], "none": None}


def test_arguments_and_results_keep_their_structure_and_later_calls_must_match():
    model, (x, a, b), shift = Nested(), torch.randn(3, 2, 3), torch.randn(4)
    wrapped = poptorch.inferenceModel(model)
    wrapped.compile(b, {"a": x, "b": [a]}, shift=shift * 2)

    got = wrapped(x, extra={"b": [b], "a": a}, scale=2, shift=shift)

    expected = model(x, {"a": a, "b": [b]}, shift=shift)
    assert_close(got["y"], expected["y"])
    assert isinstance(got["rest"][0], Pair)
    assert_close(got["rest"][0], expected["rest"][0])
    assert_close(got["rest"][1].best, expected["rest"][1].best.int())
    assert (got["rest"][1].label, got["none"]) == ("top", None)
    assert wrapped.fc is model.fc
    extra = {"a": a, "b": [b]}
    for fault, args in {
        "Shape mismatch for x": (x[:1], extra),
        "Data type mismatch for x": (x.double(), extra),
        "Missing arguments: b": (x, {"a": a}),
        r"Length mismatch for extra\[b\]": (x, {"a": a, "b": [b, b]}),
        "Value mismatch for scale": (x, extra, 3),
        "Mandatory parameter extra": (x,),
    }.items():
        with pytest.raises(poptorch.Error, match=fault):
            wrapped(*args, shift=shift)
    with pytest.raises(poptorch.Error, match="backward"):
        got["y"].backward()


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0), x.sum()


@pytest.mark.parametrize(
    ("mode", "turns"),
    [("All", [0, 1, 2, 3]), ("Final", [3]), ("EveryN", [1, 3]), ("Sum", None)],
)
def test_output_modes_choose_among_each_replicas_micro_batches(mode, turns):
    options = poptorch.Options().deviceIterations(4).replicationFactor(2)
    options.outputMode(poptorch.OutputMode[mode], 2)
    x = torch.randn(4, 2, 3, 5)

    rows, sums = poptorch.inferenceModel(Centred(), options)(x.reshape(-1, 5))

    each = (x - x.mean(2, keepdim=True), x.sum((2, 3)))
    expected = [y.sum(0) if turns is None else y[turns] for y in each]
    assert_close((rows, sums), (expected[0].reshape(-1, 5), expected[1].flatten()))


def test_replicas_of_an_input_group_take_the_same_rows():
    options = poptorch.Options().deviceIterations(2).replicationFactor(4)
    options.inputReplicaGrouping(2, poptorch.CommGroupType.Orthogonal)
    x = torch.randn(4, 3)
    assert_close(poptorch.inferenceModel(torch.neg, options)(x), -x[[0, 1, 0, 1, 2, 3, 2, 3]])


def test_weights_change_only_when_copied_and_need_no_new_export(monkeypatch):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(6, 2))
    x = torch.randn(4, 2, 2)
    wrapped = poptorch.inferenceModel(model.eval())
    model.train()  # for another purpose, which leaves the wrapped model as it was
    before = wrapped(x)
    model.eval()
    assert_close(before, model(x))
    monkeypatch.setattr(torch.onnx, "export", None)
    first = copy.deepcopy(model.state_dict())

    for tensor in model.state_dict().values():
        tensor += 1
    assert_close(wrapped(x), before)
    wrapped.copyWeightsToDevice()
    assert_close(wrapped(x), model(x))
    wrapped.detachFromDevice()
    wrapped.load_state_dict(first)
    assert_close(wrapped(x), before)
    assert wrapped.isAttachedToDevice()


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))
        self.drop = nn.Dropout()

    def forward(self, x):
        self.total += self.drop(x).sum(0)
        x *= 2


def test_writes_reach_inputs_at_once_and_buffers_on_request_and_dropout_rests():
    model, x = Accumulating(), torch.randn(6, 2)
    wrapped = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(3))
    given = x.clone()

    assert wrapped(given) is None
    wrapped(given)

    assert_close(given, x * 4)
    assert_close(model.total, torch.ones(2))
    wrapped.copyWeightsToHost()
    assert_close(model.total, 1 + 3 * x.sum(0))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.zeros(1, dtype=torch.int32))
        self.plain = torch.zeros(1)

    def forward(self):
        self.kept += 1
        self.plain += 1
        return self.kept, self.plain


def test_a_model_without_inputs_counts_only_in_buffers():
    model = Counter()
    wrapped = poptorch.inferenceModel(model)
    assert [tuple(map(float, wrapped())) for _ in range(3)] == [(1, 1), (2, 1), (3, 1)]
    assert model.plain == 1


class Box:
    def __init__(self, x):
        self.x = x


def test_an_object_that_hides_tensors_needs_a_parser():
    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.x

        def reconstruct(self, original_structure, tensor_iterator):
            return Box(next(tensor_iterator))

    x, wrapped = torch.randn(2), poptorch.inferenceModel(lambda box: Box(box.x * 3))
    with pytest.raises(poptorch.Error, match="arguments include a Box"):
        wrapped(Box(x))
    with pytest.raises(poptorch.Error, match="results include a Box"):
        poptorch.inferenceModel(Box)(x)
    poptorch.registerCustomArgParser(Box, Parser())
    try:
        wrapped(Box(x + 1))
        assert_close(wrapped(Box(x)).x, x * 3)
    finally:
        poptorch.registerCustomArgParser(Box, None)


def test_an_exported_call_is_compiled_again_without_pickle(tmp_path):
    model, x, events = nn.Linear(3, 2), torch.randn(4, 3), []
    options = poptorch.Options().deviceIterations(2)
    with (
        poptorch.registerPreCompileHook(lambda: events.append("before")),
        poptorch.registerPostCompileHook(lambda: events.append("after")),
    ):
        poptorch.inferenceModel(model, options).compileAndExport(tmp_path, x, export_model=False)
    assert events == ["before", "after"]

    wrapped = poptorch.inferenceModel(model, options)
    wrapped.loadExecutable(tmp_path)

    assert wrapped.isCompiled()
    assert_close(wrapped(x + 1), model(x + 1))
    with pytest.raises(poptorch.Error, match="loadExecutable"):
        poptorch.load(tmp_path)
    torch.save(model, tmp_path / "other")
    with pytest.raises(poptorch.Error, match="other"):
        wrapped.loadExecutable(tmp_path / "other")


def test_misuses_are_refused_before_any_export():
    class Reassigning(Counter):
        def forward(self, x):
            self.kept = x

    x, options = torch.ones(3, 2), poptorch.Options().deviceIterations(2)
    with pytest.raises(AssertionError, match="no multiple of 2"):
        poptorch.inferenceModel(Centred(), options)(x)
    with pytest.raises(poptorch.Error, match="Buffer kept is reassigned"):
        poptorch.inferenceModel(Reassigning())(x)
    with pytest.raises(poptorch.Error, match="updates 'total'"):
        poptorch.inferenceModel(Accumulating(), poptorch.Options().replicationFactor(2))(x[:2])
    with pytest.raises(IndexError):  # the user's own error
        poptorch.inferenceModel(lambda x: x[5])(x)
    with pytest.raises(poptorch.Error, match="not been compiled"):
        poptorch.inferenceModel(Centred()).copyWeightsToDevice()
    with pytest.raises(poptorch.Error, match="getLatency is not provided"):
        poptorch.inferenceModel(Centred()).getLatency()


def test_a_model_in_training_mode_normalizes_by_the_batch():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=None))
    reference, x = copy.deepcopy(model), torch.randn(8, 3)
    wrapped = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    assert_close(wrapped(x), torch.cat([reference(part) for part in x.chunk(2)]))
    wrapped.copyWeightsToHost()
    assert_close(model.state_dict(), reference.state_dict())
    assert model[1].momentum is None


def test_a_number_that_is_read_from_a_tensor_is_not_frozen():
    with pytest.raises(poptorch.Error, match="`item`"):
        poptorch.inferenceModel(lambda x: (x + 1, x.sum().item()))(torch.ones(2))


class Recurrent(nn.Module):
    """An LSTM keeps its own list of its weights, and the head's is tied."""

    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(5, 3), nn.LSTM(3, 3), nn.Linear(3, 5)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0])


def test_new_weights_reach_an_lstm_and_tied_layers():
    model, tokens = Recurrent().eval(), torch.randint(5, (4, 2))
    wrapped = poptorch.inferenceModel(model)
    wrapped.compile(tokens)
    wrapped.load_state_dict(Recurrent().state_dict())
    assert_close(wrapped(tokens), model(tokens))
    assert model.head.weight is model.words.weight
