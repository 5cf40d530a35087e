"""Divide a graph's nodes into stages that run in turn on the host and on the device."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.base.dtypes import NARROWER
from ipu_bridge.compiler.host.analysis import Analysis
from ipu_bridge.compiler.host.graphs import outer_reads

FOLLOWS = "it needs a result whose shape or type the device cannot take"
NOT_WORTH_IT = "it is too little work to go back to the device for"
TOO_WIDE = "the device would narrow 64-bit values that only the host reads"
SMALLER_BEFORE = "fewer bytes leave the device before it than after it"


@dataclass(frozen=True)
class Stage:
    on_host: bool
    nodes: Collection[ir.Node]  # in order
    outputs: list[ir.Value]


class Division:
    """The nodes that run on the host, each with the reason, and the stages that follow from that.

    Everything else stays on the device. Nodes that compute from constants alone belong to neither,
    and are repeated in each stage that needs them.
    """

    def __init__(self, analysis: Analysis, refused: Mapping[ir.Node, str]) -> None:
        self._analysis, survey = analysis, analysis.survey
        self._reads = {
            node: [value for value in outer_reads(node) if value.const_value is None]
            for node in analysis.nodes
        }
        self.on_host = {
            node: refused.get(node, FOLLOWS)
            for node in analysis.nodes
            if node in refused or node in survey.unlowered
        }
        self._from_constants: set[ir.Node] = set()
        for node, reads in self._reads.items():
            if node not in self.on_host and all(
                v.producer() in self._from_constants for v in reads
            ):
                self._from_constants.add(node)
        self._readers: defaultdict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node, reads in self._reads.items():
            reads[:] = [value for value in reads if value.producer() not in self._from_constants]
            for value in reads:
                self._readers[value].append(node)
        self._move_wide_values()
        self._move_idle_islands()
        self._move_cut_to_fewest_bytes()
        while self._move_what_cannot_cross():
            pass

    def stages(self) -> list[Stage]:
        levels, outputs = self._levels(), set(self._analysis.outputs)
        grouped: defaultdict[int, list[ir.Node]] = defaultdict(list)
        for node, level in levels.items():
            grouped[level].append(node)
        fixed = [v for v in self._analysis.outputs if v.producer() not in levels]
        fixed = [value for value in fixed if value.const_value is not None or value.producer()]
        fixed_level = max((level for level in grouped if level % 2 == 0), default=0)
        stages = []
        for level in sorted({*grouped, fixed_level} if fixed else grouped):
            leaving = [
                value
                for node in grouped[level]
                for value in node.outputs
                if value.const_value is None
                and (value in outputs or any(levels[n] != level for n in self._readers[value]))
            ]
            leaving += fixed if level == fixed_level else []
            stages.append(Stage(level % 2 == 0, self._closure(grouped[level], leaving), leaving))
        return stages

    def _is_on_device(self, node: ir.Node | None) -> bool:
        return node in self._reads and node not in self.on_host and node not in self._from_constants

    def _levels(self) -> dict[ir.Node, int]:
        """Each node's stage, as early as it can be. Even ones are on the host."""
        levels: dict[ir.Node, int] = {}
        for node, reads in self._reads.items():
            if node not in self._from_constants:
                earliest = max((levels[n] for v in reads if (n := v.producer())), default=0)
                levels[node] = earliest + (earliest % 2 == (node in self.on_host))
        return levels

    def _closure(self, nodes: list[ir.Node], outputs: list[ir.Value]) -> dict[ir.Node, None]:
        """These nodes, with those that compute their constants."""
        own = set(nodes)
        pending = [*outputs, *(value for node in nodes for value in outer_reads(node))]
        while pending:
            value = pending.pop()
            node = value.producer() if value.const_value is None else None
            if node is not None and node in self._from_constants and node not in own:
                own.add(node)
                pending += outer_reads(node)
        return dict.fromkeys(node for node in self._analysis.nodes if node in own)

    def _move_wide_values(self) -> None:
        """A detour over the device with no product on it would only cost 64-bit values digits."""
        after_product = {n for n in self._analysis.survey.multiplying if self._is_on_device(n)}
        for node, reads in self._reads.items():
            if self._is_on_device(node) and any(v.producer() in after_product for v in reads):
                after_product.add(node)
        for node, reads in reversed(self._reads.items()):
            if not self._is_on_device(node) or node in after_product:
                continue
            readers = [reader for value in node.outputs for reader in self._readers[value]]
            is_wide = any(value.dtype and value.dtype.numpy() in NARROWER for value in reads)
            if is_wide and readers and all(reader in self.on_host for reader in readers):
                self.on_host[node] = TOO_WIDE

    def _move_idle_islands(self) -> None:
        """Beside the host's nodes, device nodes are worth a stage only if some of them multiply."""
        multiplying, levels = self._analysis.survey.multiplying, self._levels()
        busy = {levels[node] for node in multiplying if self._is_on_device(node)}
        first = min((level for level in levels.values() if level % 2), default=1)
        for node, level in levels.items():
            if level % 2 and level not in (busy or {first}):
                self.on_host[node] = NOT_WORTH_IT

    def _move_cut_to_fewest_bytes(self) -> None:
        """Give the host the cheap nodes before it, as far as that sends it less."""
        analysis, outputs = self._analysis, set(self._analysis.outputs)
        host_readers = Counter(v for node in self.on_host for v in self._reads[node])
        moved: dict[ir.Node, None] = {}
        change = least = best = 0
        for node in reversed(analysis.nodes):
            if not self._is_on_device(node) or node in analysis.survey.multiplying:
                continue
            readers = [reader for value in node.outputs for reader in self._readers[value]]
            if not readers or not all(n in self.on_host or n in moved for n in readers):
                continue
            leaving = [v for v in node.outputs if self._readers[v] or v in outputs]
            fresh = [
                value
                for value in self._reads[node]
                if self._is_on_device(value.producer())
                and not host_readers[value]
                and value not in outputs
            ]
            if not all(map(analysis.can_cross, (*leaving, *fresh))):
                continue
            growth = sum(map(analysis.size, fresh)) - sum(map(analysis.size, leaving))
            has_device_input = any(self._is_on_device(v.producer()) for v in self._reads[node])
            if growth <= 0 and has_device_input:
                moved[node] = None
                host_readers.update(self._reads[node])
                if (change := change + growth) < least:
                    least, best = change, len(moved)
        self.on_host.update(dict.fromkeys(list(moved)[:best], SMALLER_BEFORE))

    def _move_what_cannot_cross(self) -> bool:
        """A sequence, say, can only pass between nodes of one stage, or from host to host."""
        levels, outputs, known = self._levels(), set(self._analysis.outputs), len(self.on_host)
        for node, level in reversed(levels.items()):
            for value in node.outputs:
                if self._analysis.can_cross(value):
                    continue
                readers = self._readers[value]
                if value in outputs or any(
                    levels[n] != level or n in self.on_host for n in readers
                ):
                    for each in (node, *readers):
                        self.on_host.setdefault(each, FOLLOWS)
        return len(self.on_host) > known
