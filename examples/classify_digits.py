"""Compile a digit classifier in both precisions, and run it on digits that it has not seen."""

import tempfile
from pathlib import Path

from make_digits_model import digits, make_model

import ipu_bridge

_, images, _, labels = digits()
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "digits.onnx"
    make_model(path)
    for precision in ("fp32", "fp16"):
        model = ipu_bridge.compile(path, example_inputs=(images,), precision=precision)
        probabilities, predicted = model(images)
        right = (predicted == labels).mean()
        print(f"{precision} on the {model.device.kind}: {right:.1%} of {len(labels)} digits right")

print()
for row in range(8):
    print("  ".join("".join(" .+#"[int(3.9 * p)] * 2 for p in image[row]) for image in images[:4]))
print("  ".join(f"{predicted[i]} ({probabilities[i].max():.0%})".center(16) for i in range(4)))
