"""What runs in the forks of the warm interpreter: a page's Python blocks, or one command."""

import gc
import os
import runpy
import sys
import traceback
import types
from pathlib import Path


def _enter(folder, environment, log):
    gc.freeze()  # a collection would visit, and so copy, all that the warm interpreter imported
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # The hub's library reads its variable on import, which may have come before the fork.
    if constants := sys.modules.get("huggingface_hub.constants"):
        constants.HF_HUB_OFFLINE = "HF_HUB_OFFLINE" in environment


def interpret(folder, environment, log, connection):
    """Runs each file that it is sent in one namespace, and answers whether that went well."""
    _enter(folder, environment, log)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    while request := connection.recv():
        path, variables = request
        os.environ.update(variables)
        try:
            exec(compile(path.read_text(), path, "exec"), vars(main))
        except Exception:
            traceback.print_exc()
            passed = False
        else:
            passed = True
        sys.stdout.flush()
        connection.send(passed)


def command(folder, environment, log, words):
    """Runs `ipu-bridge ARGUMENTS` or `python SCRIPT ARGUMENTS`."""
    _enter(folder, environment, log)
    if words[0] == "ipu-bridge":
        from ipu_bridge.cli import main

        sys.exit(main(words[1:]))
    sys.argv = words[1:]
    sys.path.insert(0, str(Path(words[1]).resolve().parent))
    runpy.run_path(words[1], run_name="__main__")
