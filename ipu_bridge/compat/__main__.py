"""`python -m ipu_bridge.compat SCRIPT [ARGS]` runs a script with `import poptorch` meaning ours.

This process becomes a plain `python SCRIPT` with the aliases on PYTHONPATH. So the script keeps its
tracebacks, signals and exit code, and every process that it starts finds the same modules.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

_USAGE = """\
usage: python -m ipu_bridge.compat SCRIPT [ARGS]
       python -m ipu_bridge.compat -m MODULE [ARGS]

Run a PopTorch program, with `import poptorch` meaning ipu_bridge.compat.poptorch."""
_PACKAGE = "ipu_bridge.compat"


def main() -> NoReturn:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        sys.exit(0)
    if not arguments:
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    if sys.flags.ignore_environment:
        print("error: this needs PYTHONPATH, which -E and -I turn off.", file=sys.stderr)
        sys.exit(2)
    here = Path(__file__).resolve().parent
    paths = [str(here / "aliases"), os.environ.get("PYTHONPATH")]
    if here.parents[1] == Path.cwd():  # a checkout, which the script could not otherwise import
        paths.append(str(Path.cwd()))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(len(arguments)), *arguments])


def _interpreter_flags(argument_count: int) -> list[str]:
    """What came before `-m`, which may share a word with other flags and with the module's name."""
    words = sys.orig_argv[1:-argument_count]
    if words[-1] == _PACKAGE:
        words.pop()
    last = words.pop().removesuffix(_PACKAGE).removesuffix("m")
    return words if last == "-" else [*words, last]


if __name__ == "__main__":
    main()
