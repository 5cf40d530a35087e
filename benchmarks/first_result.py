"""File to first result as a whole process, against onnxslim only fixing the same shapes."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import best_seconds, cases_from_command_line, peak_bytes, print_mean, script


def main() -> None:
    imports = peak_bytes([sys.executable, "-c", "import ipu_bridge.compiler"])
    ratios = []
    for case in cases_from_command_line(__doc__, "onnx"):
        with tempfile.TemporaryDirectory() as folder:
            ours = [sys.executable, "-m", "ipu_bridge", "run", case.model, case.inputs_path]
            shapes = [f"{n}:{','.join(map(str, s))}" for n, s in case.input_shapes.items()]
            peer = [
                script("onnxslim"),
                case.model,
                Path(folder, "m.onnx"),
                "--input-shapes",
                *shapes,
            ]
            rivals = {"ours": partial(peak_bytes, ours), "peer": partial(peak_bytes, peer)}
            seconds = best_seconds(rivals, rounds=3, calls=1)
        weights = sum(p.stat().st_size for p in case.model.parent.glob(f"{case.model.name}*"))
        fp32, fp16 = (peak_bytes([*ours, "--precision", p]) - imports for p in ("fp32", "fp16"))
        ratios.append(seconds["ours"] / seconds["peer"])
        print(
            f"{case.name:<22} {seconds['ours']:.2f} s, {ratios[-1]:.2f}x onnxslim; peak above the "
            f"imports {fp32 / 1e6:.0f} MB (fp16 {fp16 / 1e6:.0f}) for {weights / 1e6:.0f} MB "
            "of weights"
        )
    print_mean("time", ratios)


if __name__ == "__main__":
    main()
