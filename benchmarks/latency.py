"""The simulator's latency against ONNX Runtime's on the source file, with the same threads.

Also what it costs in fp16 to watch for values that saturate or wrap: as a model without state is
watched, and layer by layer, as one with state is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from unittest import mock

import onnxruntime as ort
from harness import Case, best_seconds, cases_from_command_line, print_mean

import ipu_bridge
from ipu_bridge.runtime.simulator import graph, session
from ipu_bridge.runtime.simulator.watch import Rounding, Tripwire, Watch

RATIOS = [
    ("fp32", "ONNX Runtime"),
    ("fp16", "ONNX Runtime"),
    ("fp16", "unwatched"),
    ("by layer", "unwatched"),
]


class Unwatched(Tripwire):
    saturated = Rounding.saturated


class ByLayer(Tripwire):
    saturated = Watch.saturated


def loaded(case: Case, precision: str) -> Callable[[], object]:
    model = ipu_bridge.compile(case.model, input_shapes=case.input_shapes, precision=precision)
    run = partial(model.run, case.inputs())
    run()
    return run


def rivals_for(case: Case) -> dict[str, Callable[[], object]]:
    rivals = {"fp16": loaded(case, "fp16")}
    with mock.patch.object(session, "Tripwire", ByLayer):
        rivals["by layer"] = loaded(case, "fp16")
    with (
        mock.patch.object(session, "Tripwire", Unwatched),
        mock.patch.object(graph, "wide_operations", return_value=[]),
    ):
        rivals["unwatched"] = loaded(case, "fp16")
    if case.format == "onnx":
        rivals["fp32"] = loaded(case, "fp32")
        rivals["ONNX Runtime"] = partial(ort.InferenceSession(case.model).run, None, case.inputs())
    return rivals


def main() -> None:
    ratios = defaultdict(list)
    for case in cases_from_command_line(__doc__, "onnx", "pir", "legacy"):
        seconds = best_seconds(rivals_for(case))
        own = {f"{a} / {b}": seconds[a] / seconds[b] for a, b in RATIOS if b in seconds}
        for title, ratio in own.items():
            ratios[title].append(ratio)
        shown = "  ".join(f"{title} {ratio:.2f}x" for title, ratio in own.items())
        print(f"{case.name:<22} fp16 {seconds['fp16'] * 1e3:7.1f} ms  {shown}")
    for title, found in ratios.items():
        print_mean(title, found)


if __name__ == "__main__":
    main()
