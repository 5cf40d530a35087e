import pytest

import ipu_bridge
from tests.support import assert_close

torch = pytest.importorskip("torch")


def test_a_module_is_captured_for_inference_and_gives_torch_tensors():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5), torch.nn.GELU())
    x = torch.randn(4, 2, requires_grad=True).T
    result = ipu_bridge.compile(module, example_inputs=x)(x)
    assert module.training
    assert isinstance(result, torch.Tensor)
    assert_close(result.numpy(), module.eval()(x).detach().numpy())


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_failed_export_shows_its_cause():
    module = Function(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(ipu_bridge.CompileError, match=r"cannot export.*data-dependent.*module\.py"):
        ipu_bridge.compile(module, example_inputs=torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_export_that_differs_is_refused_even_on_zeros(dtype):
    module = Function(lambda x: x * 3 if torch.compiler.is_exporting() else x * 2)
    example = torch.zeros(3) if dtype == torch.float32 else torch.ones(3, dtype=dtype)
    with pytest.raises(ipu_bridge.CompileError, match="differs from the live module"):
        ipu_bridge.compile(module, example_inputs=example)


def test_a_result_that_is_all_rounding_is_no_difference():
    torch.manual_seed(0)
    module = Function(lambda x: (x - x.mean(1, keepdim=True)).sum(1))
    x = torch.randn(8, 100)
    assert ipu_bridge.compile(module, example_inputs=x)(x).abs().max() < 1e-4


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, extra, negate):
        self.calls += 1
        y = self.linear(x) * self.calls + extra["shift"]
        return {"y": -y if negate else y, "doubled": x * 2}


def test_an_exported_program_brings_its_examples():
    torch.manual_seed(0)
    module, x = Counter(), torch.randn(4, 3)
    keywords = {"negate": True, "extra": {"shift": torch.randn(2)}}
    model = ipu_bridge.compile(torch.export.export(module, (x,), keywords))
    for _ in range(2):
        assert_close(model(x, **keywords)["y"].numpy(), module(x, **keywords)["y"].detach().numpy())


class HooksItself(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.is_hooked = torch.nn.Identity(), False

    def forward(self, mul):  # also torch's name for a product
        if not self.is_hooked:
            self.inner.register_forward_hook(lambda module, inputs, result: result * 2)
            self.is_hooked = True
        return self.inner(mul)


def test_a_module_that_sets_itself_up_at_its_first_call():
    module, x = HooksItself(), torch.tensor([1.0, 2.0])
    assert ipu_bridge.compile(module, example_inputs=x)(mul=x).tolist() == [2, 4]
    assert module(x).tolist() == [2, 4]


def test_a_negative_index_is_refused_where_torch_refuses_it():
    table, bad = torch.nn.Embedding(5, 3), torch.tensor([0, -1])
    lookup = ipu_bridge.compile(table, example_inputs=torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        table(bad)
    with pytest.raises(ipu_bridge.InputError, match="-1"):
        lookup(bad)
    rows = table.weight.detach()
    indexing = ipu_bridge.compile(Function(lambda i: rows[i]), example_inputs=torch.tensor([1, 2]))
    assert torch.equal(indexing(bad), rows[bad])
