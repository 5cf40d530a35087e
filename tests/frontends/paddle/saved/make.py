"""Write the small saved model: run once under Paddle 3, and once under Paddle 2."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn

HERE = Path(__file__).parent
rng = np.random.default_rng(0)
layer = nn.Sequential(
    nn.Conv2D(2, 3, 3, padding=1),
    nn.BatchNorm2D(3),
    nn.ReLU(),
    nn.MaxPool2D(2),
    nn.Flatten(),
    nn.Linear(12, 4),
    nn.Softmax(),
)
layer.eval()
for name, parameter in layer.named_parameters():
    low = 0.5 if "variance" in name else -1
    parameter.set_value(rng.uniform(low, 1, parameter.shape).astype("float32"))
x = rng.normal(size=(2, 2, 4, 4)).astype("float32")
np.savez(HERE / "values.npz", x=x, y=layer(paddle.to_tensor(x)).numpy())
folder = HERE / ("legacy" if paddle.__version__.startswith("2.") else "pir")
paddle.jit.save(layer, str(folder / "model"), [paddle.static.InputSpec([-1, 2, 4, 4], name="x")])
(folder / "model.pdiparams.info").unlink(missing_ok=True)

if folder.name == "legacy":  # it records Python's call stack, with this machine's paths
    program = paddle.base.proto.framework_pb2.ProgramDesc()
    program.ParseFromString((folder / "model.pdmodel").read_bytes())
    for op in program.blocks[0].ops:
        for attribute in op.attrs:
            if attribute.name == "op_callstack":
                attribute.ClearField("strings")
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
