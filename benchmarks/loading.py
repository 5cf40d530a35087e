"""From a saved executable to a first result, against ONNX Runtime from the source file."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from harness import best_seconds, cases_from_command_line, print_mean

import ipu_bridge
from ipu_bridge.cli import main as command


def ours(path: Path, inputs: dict[str, Any]) -> object:
    return ipu_bridge.load(path, device="simulator").run(inputs)


def peer(path: Path, inputs: dict[str, Any]) -> object:
    return ort.InferenceSession(path).run(None, inputs)


def main() -> None:
    ratios = []
    for case in cases_from_command_line(__doc__, "onnx", "pir", "legacy"):
        with tempfile.TemporaryDirectory() as folder:
            saved, results, source = Path(folder, "m.ipub"), Path(folder, "y.npz"), case.model
            model = ipu_bridge.compile(source, example_inputs=case.inputs(), device="simulator")
            model.save(saved)
            run = [
                sys.executable,
                "-m",
                "ipu_bridge",
                "run",
                saved,
                case.inputs_path,
                "-o",
                results,
            ]
            subprocess.run(run, check=True, capture_output=True)
            expected = model.run(case.inputs())
            identical = all(
                np.array_equal(y, expected[name]) for name, y in np.load(results).items()
            )
            if case.format != "onnx":
                command(["convert", str(case.model), "-o", str(source := Path(folder, "m.onnx"))])
            rivals = {
                "ours": partial(ours, saved, case.inputs()),
                "peer": partial(peer, source, case.inputs()),
            }
            seconds = best_seconds(rivals, rounds=4, calls=1)
        ratios.append(seconds["ours"] / seconds["peer"])
        print(f"{case.name:<22} {seconds['ours']:.3f} s, {ratios[-1]:.2f}x; identical: {identical}")
    print_mean("time", ratios)


if __name__ == "__main__":
    main()
