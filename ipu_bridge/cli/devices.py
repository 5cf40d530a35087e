"""List the devices, and say why each can or cannot be used."""

from __future__ import annotations

import argparse
import dataclasses
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> None:
    from ipu_bridge.runtime.devices import choose, survey

    findings, chosen = survey(), choose("auto")
    if arguments.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"devices": listed, "auto": chosen.kind}))
        return
    for finding in findings:
        state = "available" if finding.available else "not available"
        print(f"{finding.kind:<10} {state:<14} {finding.detail}")
    print(f'"auto" takes the {chosen.kind}.')
