"""What the benchmarks share: model cases, paired timing, and printing ratios."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    """A folder with a model, `inputs.npz` and `case.json` (`model`, `format`, `input_shapes`)."""

    name: str
    model: Path
    format: str
    input_shapes: dict[str, list[int]]
    inputs_path: Path

    def inputs(self) -> dict[str, Any]:
        return dict(np.load(self.inputs_path))


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds a folder for each case")
    parser.add_argument("names", nargs="*", help="the cases to run; default: all")
    return parser


def chosen_cases(arguments: argparse.Namespace, *formats: str) -> list[Case]:
    found = []
    for path in sorted(arguments.folder.absolute().glob("*/case.json")):
        case, folder = json.loads(path.read_text()), path.parent
        if case["format"] in formats and folder.name in (arguments.names or [folder.name]):
            model, inputs = folder / case["model"], folder / "inputs.npz"
            found.append(Case(folder.name, model, case["format"], case["input_shapes"], inputs))
    return found


def cases_from_command_line(description: str | None, *formats: str) -> list[Case]:
    parser = case_parser(description)
    arguments = parser.parse_args()
    if not (found := chosen_cases(arguments, *formats)):
        parser.error(f"no case in {arguments.folder} has the format {' or '.join(formats)}")
    return found


def best_seconds(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 8,
    calls: int = 5,
    pause: float = 0.1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The fastest call of each. They take turns, so that a drifting machine favours none."""
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, function in rivals.items():
            time.sleep(pause)  # lets the previous rival's threads stop spinning
            for _ in range(calls):
                start = clock()
                function()
                best[name] = min(best[name], clock() - start)
    return best


def peak_bytes(command: Sequence[object]) -> int:
    """Run a command to its end, and return its peak resident memory."""
    quiet = subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:  # onnxslim leaves files where it runs
        process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * 1024


def resident_bytes(process: int | str = "self") -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def script(name: str) -> Path:
    """A command installed beside this Python."""
    return Path(sys.executable).with_name(name)


def print_mean(title: str, ratios: Sequence[float]) -> None:
    print(f"{title}: {statistics.geometric_mean(ratios):.2f}x (geometric mean)")
