"""Give a stretch of a module's forward a name that `split_at` accepts."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch.fx import traceback

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import source_origins

_KEY = "ipu_bridge.scope"
_FX_NAME = re.compile(r"%(\w+)")


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """What torch exports from within this context gets the name. Eager runs are not affected."""
    if not torch.compiler.is_exporting():
        yield
        return
    with traceback.preserve_node_meta(), traceback.annotate({_KEY: name}):
        yield


def mark_scopes(graph: ir.Graph, program: torch.export.ExportedProgram) -> None:
    """Add its scope to the origins of each node that was translated from the program."""
    scopes = {node.name: node.meta.get("custom", {}).get(_KEY) for node in program.graph.nodes}
    for node in graph:
        found = _FX_NAME.match(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        if found and (scope := scopes.get(found[1])):
            marks.ORIGINS.set(node, (*source_origins(node), Origin(scope, "Scope")))
