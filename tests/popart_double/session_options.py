"""Write the double's sessionoptions.hpp from the table that checks a user's options.

So the driver builds, and passes an option on, only if it agrees with that table.
"""

from typing import Literal, get_args, get_origin

from ipu_bridge.base.popart_fields import FIELDS, Unsigned

TYPES = {
    bool: "bool",
    int: "std::int64_t",
    Unsigned: "unsigned",
    float: "double",
    str: "std::string",
    list: "std::vector",
    dict: "std::map",
}
ENUMS = {
    "accumulateOuterFragmentSettings.schedule": "AccumulateOuterFragmentSchedule",
    "accumulationAndReplicationReductionType": "ReductionType",
    "autoRecomputation": "RecomputationType",
    "virtualGraphMode": "VirtualGraphMode",
}
# Those of PopART's defaults that the double reads, where they are not zero or the first value.
DEFAULTS = {
    "constantWeights": "true",
    "rearrangeAnchorsOnHost": "true",
    "defaultBufferingDepth": "1",
    "enableConstantFoldingOfMultipleConsumers": "true",
    "replicatedGraphCount": "1",
    "accumulationFactor": "1",
    "globalReplicationFactor": "1",
    "cachePath": '"session_cache"',
    "meanAccumulationAndReplicationReductionStrategy": "1",
    "accumulateOuterFragmentSettings.schedule": "1",
}
HEADER = """#pragma once

#include <cstdlib>
#include <optional>

#include <popart/double.hpp>

namespace nonstd { using std::optional; }

namespace popart {
%s
struct SessionOptions {
  struct NumIOTiles { void operator=(int) {} };
%s
  SessionOptions() {
    for (const char *variable : {"POPART_CACHE_DIR", "POPXL_CACHE_DIR"})
      if (const char *folder = std::getenv(variable))
        enableEngineCaching = true, cachePath = folder;
  }
  py::dict toPython() const {
    py::dict found;
%s
    return found;
  }
};
} // namespace popart
"""


def type_of(name, kind):
    if get_origin(kind) is Literal:
        return ENUMS.get(name, f"Enum_{name.replace('.', '_')}")
    if arguments := get_args(kind):
        return f"{TYPES[get_origin(kind)]}<{', '.join(type_of(name, a) for a in arguments)}>"
    return TYPES[kind]


def members(prefix=""):
    names = (name.removeprefix(prefix) for name in FIELDS if name.startswith(prefix))
    for member in dict.fromkeys(name.partition(".")[0] for name in names):
        if (name := prefix + member) in FIELDS:
            kind = type_of(name, FIELDS[name])
            yield f"{kind} {member} = ({kind})({DEFAULTS.get(name, kind + '{}')});"
        else:
            yield f"struct {{ {' '.join(members(name + '.'))} }} {member};"


def header():
    enums, copies = [], []
    for name, kind in FIELDS.items():
        value = name
        if get_origin(kind) is Literal:
            enums.append(f"enum class {type_of(name, kind)} {{ {', '.join(get_args(kind))} }};")
            quoted = ", ".join(f'"{choice}"' for choice in get_args(kind))
            value = f"std::array{{{quoted}}}[int({name})]"
        copies.append(f'found["{name}"] = {value};')
    return HEADER % ("\n".join(enums), "\n".join(members()), "\n".join(copies))
