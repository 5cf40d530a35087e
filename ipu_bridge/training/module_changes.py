"""Warn of changes to a torch module that the trainer, which has a copy, does not follow."""

from __future__ import annotations

import logging
from typing import Any

from ipu_bridge.frontends.live import is_torch_model

_log = logging.getLogger("ipu_bridge")
_VALUES = "value"


class ModuleChanges:
    """Compares a module with how it was when the trainer was made. Other sources never change."""

    def __init__(self, source: Any) -> None:
        is_module = is_torch_model(source)
        self._parts = dict(source.named_modules()) if is_module else {}
        self._weights = dict(source.named_parameters()) if is_module else {}
        self._sums: dict[str, tuple[int, float]] = {}
        self._known = self._read()

    def warn(self) -> None:
        """Each kind of change is reported once."""
        now = self._read()
        for kind in [kind for kind, known in self._known.items() if known != now[kind]]:
            known = self._known.pop(kind)
            first = next(name for name in known if known[name] != now[kind][name])
            _log.warning(
                "The %s of %s changed after the trainer had copied the module, and training does "
                "not follow. Make the change before making a Trainer. To keep what was learnt so "
                "far, call write_back first.",
                kind,
                first or "the module",
            )

    def accept_values(self) -> None:
        """The trainer itself has written the weights."""
        if _VALUES in self._known:
            self._known[_VALUES] = self._read()[_VALUES]

    def _read(self) -> dict[str, dict[str, float]]:
        weights = self._weights.items()
        return {
            "train() or eval() mode": {name: part.training for name, part in self._parts.items()},
            "requires_grad": {name: x.requires_grad for name, x in weights},
            _VALUES: {name: self._sum(name, x) for name, x in weights},
        }

    def _sum(self, name: str, weight: Any) -> float:
        """A write may restore the old value, so the count of writes only says when to look."""
        writes = 0 if weight.is_inference() else weight._version
        if name not in self._sums or self._sums[name][0] != writes:
            self._sums[name] = (writes, float(weight.detach().float().nan_to_num(0, 0, 0).sum()))
        return self._sums[name][1]
