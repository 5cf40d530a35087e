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


def test_a_failed_export_is_one_message():
    with pytest.raises(ipu_bridge.CompileError, match="cannot export"):
        ipu_bridge.compile(torch.nn.Linear(4, 3), example_inputs=torch.zeros(2, 5))
