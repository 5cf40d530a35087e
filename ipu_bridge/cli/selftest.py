"""Check a device against the simulator, and write the results to a file that you can send us."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import platform
from collections import Counter
from pathlib import Path
from typing import Any

from ipu_bridge import __version__
from ipu_bridge.base.files import written_atomically
from ipu_bridge.base.options import DEFAULT_TIMEOUT
from ipu_bridge.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("ipu", "ipu_model", "simulator"), default="ipu")
    flags.add_option(parser, "target")
    text = "how long to wait for busy IPUs"
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=text
    )
    default, text = Path("selftest.json"), "the file to write (%(default)s)"
    parser.add_argument("-o", "--output", type=Path, default=default, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> int:
    # Step functions are trained on purpose, to see that their weights stay still.
    log = logging.getLogger("ipu_bridge")
    log.addFilter(_is_unexpected)
    try:
        return _run(arguments)
    finally:
        log.removeFilter(_is_unexpected)


def _run(arguments: argparse.Namespace) -> int:
    from ipu_bridge.runtime import devices
    from ipu_bridge.runtime.popart import sdk
    from ipu_bridge.selftest.checks import all_checks
    from ipu_bridge.selftest.speed import timings

    where = {name: getattr(arguments, name) for name in ("device", "target", "timeout")}
    devices.choose(arguments.device, arguments.timeout).check_target(arguments.target)
    ipus = len(sdk.driver().list_devices(1)) if arguments.device == "ipu" else 2
    record: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        **where,
        "devices": list(map(dataclasses.asdict, devices.survey())),
        "complete": False,
        "checks": [],
        "speed": [],
    }

    def say(line: str) -> None:
        if not arguments.json:
            print(line, flush=True)

    # The file is kept up to date, since a fault in the SDK could end the process.
    _write(arguments.output, record)
    for result in all_checks(where, ipus):
        if not record["checks"] or record["checks"][-1]["group"] != result.group:
            say(f"Checking {result.group}")
        record["checks"].append(dataclasses.asdict(result))
        if result.status != "passed":
            cause = result.note or f"error {result.error:.2g}, over {result.tolerance:g}"
            say(f"  {result.status}: {result.name}: {cause}")
        if arguments.device != "simulator":
            _write(arguments.output, record)
    say("Timing" if arguments.device == "ipu" else "Timing (the host's speed, not an IPU's)")
    for timing in timings(where):
        record["speed"].append(dataclasses.asdict(timing))
        if timing.estimated_s and timing.measured_s:
            estimated, measured = timing.estimated_s * 1e3, timing.measured_s * 1e3
            say(f"  {timing.name}: estimated {estimated:.3g} ms, measured {measured:.3g} ms")
        else:
            say(f"  failed: {timing.name}: {timing.note}")
    counts = Counter(check["status"] for check in record["checks"])
    counts["failed"] += sum(timing["measured_s"] is None for timing in record["speed"])
    record |= {"complete": True, "ok": not counts["failed"]}
    _write(arguments.output, record)
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(json.dumps(record) if arguments.json else f"{summary}. Wrote {arguments.output}.")
    return int(not record["ok"])


def _is_unexpected(record: logging.LogRecord) -> bool:
    return "get no gradient" not in record.getMessage()


def _write(path: Path, record: dict[str, Any]) -> None:
    with written_atomically(path) as file:
        file.write(json.dumps(record, indent=1).encode())
