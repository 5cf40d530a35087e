"""Ties a program's optimizer to the training that it steers."""

from __future__ import annotations

from typing import Any

from ipu_bridge.compat.poptorch.optimizer_settings import Settings
from ipu_bridge.compat.poptorch.training import Training


class OptimizerLink:
    def __init__(self, optimizer: Any) -> None:
        self._settings = Settings(optimizer)
        self._engine: Training | None = None

    def settings_to_compile(self) -> Settings:
        return self._settings

    def connect(self, engine: Training) -> None:
        self._engine = engine

    def disconnect(self) -> None:
        self._engine = None

    def set(self, optimizer: Any) -> None:
        settings = Settings(optimizer)
        if self._engine:
            self._engine.set_optimizer(settings)
        self._settings = settings

    def send_loaded_state(self) -> None:
        pass
