"""The `ipu-bridge` command: arguments and printing, nothing else.

A subcommand is a module with `add_arguments(parser)` and `run(arguments)`; its docstring is its
help. Each imports what it needs only when it runs, so that the command starts quickly.
"""

from __future__ import annotations

import argparse
import logging
import sys
import traceback
from collections.abc import Sequence

from ipu_bridge.base.overwriting import inputs_protected
from ipu_bridge.cli import (
    check,
    compile,
    convert,
    devices,
    generate,
    report,
    run,
    selftest,
    serve,
    user_operators,
)
from ipu_bridge.cli.terminal import escaped_stdout
from ipu_bridge.errors import Error, InternalError, printable, reporting_host_faults

_COMMANDS = (run, generate, compile, convert, check, report, serve, devices, selftest)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-bridge", description="Run models on Graphcore IPUs, or on a simulator."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(command=module.run)
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in commands.choices:  # only so may files and flags come in any order
        arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])
    else:
        arguments = parser.parse_args(words)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of, we report as errors
    try:
        return _run(arguments)
    except InternalError:
        print(printable(traceback.format_exc(), keep_lines=True), end="", file=sys.stderr)
        return 70
    except Error as error:
        print(f"ipu-bridge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141


@reporting_host_faults
def _run(arguments: argparse.Namespace) -> int:
    with escaped_stdout(), inputs_protected():
        for given in getattr(arguments, "operators", ()):
            user_operators.load(given)
        return arguments.command(arguments) or 0
