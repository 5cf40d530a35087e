"""Run a live `torch.nn.Module` eagerly, as it trains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.torch.eager_module import EagerModule
from ipu_bridge.frontends.torch.training_forms import TrainingForms
from ipu_bridge.frontends.torch.training_watch import Fault, Watch, backward_faults, module_faults


class _WithoutDropout(TorchDispatchMode):  # type: ignore[misc]
    """Gives each random mask its mean, also inside the kernels of attention and LSTM."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        if func is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        return func(*args, **(kwargs or {}))


class EagerTraining(EagerModule):
    """It keeps to the modes and `requires_grad` that the module had at first."""

    tracks_gradients = True
    drops_caches = True
    _has_dropout = False
    watch: Watch  # of the latest call

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._modes = [(part, part.training) for part in model.modules()]
        self.learnt = {key: x for key, x in model.named_parameters() if x.requires_grad}
        self.statistics: set[str] = set()  # the buffers that BatchNorm's operator updates
        self.counters: set[str] = set()
        self._refuse(module_faults(model))

    def exporting(self) -> contextlib.AbstractContextManager[Any]:
        return TrainingForms(self.model, self.statistics, self.counters)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Once a run was random, later ones drop nothing, so that the export can be compared."""
        self._has_dropout |= self.is_random
        self.is_random = False
        with (
            super().running(),
            _WithoutDropout() if self._has_dropout else contextlib.nullcontext(),
        ):
            yield

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        torch.set_rng_state(self._generator)  # so that only state makes two calls differ
        self.watch = Watch(self.model)
        try:
            with self.watch:
                returned = self.model(*args, **kwargs)
        finally:
            self._refuse(self.watch.faults)
        self._refuse(backward_faults(self.flattened(returned)))
        return returned

    @contextlib.contextmanager
    def _in_own_modes(self) -> Iterator[None]:
        for part, training in self._modes:
            part.training = training
        learnt = set(map(id, self.learnt.values()))
        changed = [x for x in self.model.parameters() if x.requires_grad != (id(x) in learnt)]
        try:
            for x in changed:
                x.requires_grad_(not x.requires_grad)
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            for x in changed:
                x.requires_grad_(not x.requires_grad)

    def _refuse(self, faults: Iterable[Fault]) -> None:
        if found := dict.fromkeys(faults):
            raise CompileError([Problem(self.label, self.kind, *fault) for fault in found])
