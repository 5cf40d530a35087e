"""The simulator's latency against ONNX Runtime's on the source file, with the same threads.

A small seeded Llama, named "llama", joins the folder's cases. Also shown is what it costs in fp16
to watch for values that saturate or wrap: as a model without state is watched, and layer by layer,
as one with state is.
"""

from __future__ import annotations

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import onnx_ir as ir
import onnxruntime as ort
from harness import Case, best_seconds, case_parser, chosen_cases, print_mean
from llama import llama_case

import ipu_bridge
from ipu_bridge.dialect import standard
from ipu_bridge.runtime.simulator import graph, session
from ipu_bridge.runtime.simulator.overflow import adds_zeros_and_infinities
from ipu_bridge.runtime.simulator.watch import Tripwire, TrulyInfinite, Watch

RATIOS = [
    ("fp32", "ONNX Runtime"),
    ("fp16", "ONNX Runtime"),
    ("fp16", "unwatched"),
    ("by layer", "unwatched"),
]


class Unwatched(Tripwire):
    def saturated(
        self, node: ir.Node, name: str, truly_infinite: TrulyInfinite, is_step: bool = False
    ) -> str:
        return name if adds_zeros_and_infinities(node) else self.clamped(name, truly_infinite)


class ByLayer(Tripwire):
    saturated = Watch.saturated


def loaded(case: Case, precision: str) -> Callable[[], object]:
    model = ipu_bridge.compile(case.model, input_shapes=case.input_shapes, precision=precision)
    run = partial(model.run, case.inputs())
    run()
    return run


def rivals_for(case: Case, threads: int) -> dict[str, Callable[[], object]]:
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
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        source = ort.InferenceSession(case.model, options)
        rivals["ONNX Runtime"] = partial(source.run, None, case.inputs())
    return rivals


def seconds_for(case: Case, cpu_time: bool) -> dict[str, float]:
    if not cpu_time:
        return best_seconds(rivals_for(case, threads=0))
    options = standard.quiet_session_options
    with mock.patch.object(standard, "quiet_session_options", lambda _, fast: options(1, fast)):
        return best_seconds(rivals_for(case, threads=1), pause=0, clock=time.process_time)


def compare(cases: Sequence[Case], cpu_time: bool) -> None:
    ratios = defaultdict(list)
    for case in cases:
        seconds = seconds_for(case, cpu_time)
        own = {f"{a} / {b}": seconds[a] / seconds[b] for a, b in RATIOS if b in seconds}
        for title, ratio in own.items():
            ratios[title].append(ratio)
        shown = "  ".join(f"{title} {ratio:.2f}x" for title, ratio in own.items())
        print(f"{case.name:<22} fp16 {seconds['fp16'] * 1e3:7.1f} ms  {shown}")
    for title, found in ratios.items():
        print_mean(title, found)


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    arguments = parser.parse_args()
    cases = chosen_cases(arguments, "onnx", "pir", "legacy")
    with tempfile.TemporaryDirectory() as folder:
        if "llama" in (arguments.names or ["llama"]):
            cases.append(llama_case(Path(folder)))
        if not cases:
            parser.error(f"{arguments.folder} has no such case")
        compare(cases, arguments.cpu_time)


if __name__ == "__main__":
    main()
