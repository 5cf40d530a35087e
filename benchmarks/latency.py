"""The simulator's latency against ONNX Runtime's on the source file, with the same threads."""

from __future__ import annotations

from functools import partial

import onnxruntime as ort
from harness import best_seconds, cases_from_command_line, print_mean

import ipu_bridge


def main() -> None:
    ratios: dict[str, list[float]] = {"fp32": [], "fp16": []}
    for case in cases_from_command_line(__doc__, "onnx"):
        inputs = case.inputs()
        rivals = {"peer": partial(ort.InferenceSession(case.model).run, None, inputs)}
        for precision in ratios:
            model = ipu_bridge.compile(case.model, example_inputs=inputs, precision=precision)
            rivals[precision] = partial(model.run, inputs)
        seconds = best_seconds(rivals)
        for precision, found in ratios.items():
            found.append(seconds[precision] / seconds["peer"])
        shown = "  ".join(f"{precision} {found[-1]:.2f}x" for precision, found in ratios.items())
        print(f"{case.name:<22} ONNX Runtime {seconds['peer'] * 1e3:7.1f} ms  {shown}")
    for precision, found in ratios.items():
        print_mean(precision, found)


if __name__ == "__main__":
    main()
