"""Make `poptorch` and its submodules other names for ours."""

import sys

import ipu_bridge.compat.poptorch as ours

if __name__ == "poptorch":
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{ours.__name__}."):
            sys.modules[name.replace(ours.__name__, __name__, 1)] = module
