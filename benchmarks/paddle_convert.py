"""`ipu-bridge convert` against the paddle2onnx and p2o commands, as whole processes.

Both must be on the PATH. They need an older Paddle, so give them an environment of their own.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Case, best_seconds, cases_from_command_line, peak_bytes, print_mean


def commands(case: Case, output: Path) -> dict[str, list[object]]:
    weights = case.model.with_suffix(".pdiparams")
    files = ["--model_filename", case.model.name, "--params_filename", weights.name]
    return {
        "ours": [sys.executable, "-m", "ipu_bridge", "convert", case.model, "-o", output],
        "paddle2onnx": ["paddle2onnx", "--model_dir", case.model.parent, *files, "-s", output],
        "p2o": ["p2o", case.model, weights, output],
    }


def converts(command: list[object], output: Path) -> bool:
    output.unlink(missing_ok=True)
    done = subprocess.run(list(map(str, command)), capture_output=True)
    return not done.returncode and output.exists()


def main() -> None:
    ratios: dict[str, list[float]] = {"paddle2onnx": [], "p2o": []}
    for case in cases_from_command_line(__doc__, "pir", "legacy"):
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "model.onnx")
            rivals = {
                name: partial(peak_bytes, command)
                for name, command in commands(case, output).items()
                if converts(command, output)
            }
            seconds = best_seconds(rivals, rounds=2, calls=1)
        for peer in ratios.keys() & seconds.keys():
            ratios[peer].append(seconds[peer] / seconds["ours"])
        shown = (
            f"{n} {seconds[n]:.2f} s" if n in seconds else f"{n} fails" for n in ("ours", *ratios)
        )
        print(f"{case.name:<22}", ", ".join(shown))
    for peer, found in ratios.items():
        if found:
            print_mean(f"{peer}'s time over ours, on the {len(found)} that it converts", found)


if __name__ == "__main__":
    main()
