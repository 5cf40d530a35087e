"""Run a live `torch.nn.Module` eagerly."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.errors import Error, InputError
from ipu_bridge.frontends.causes import cause_of
from ipu_bridge.frontends.eager import CHECK_THE_INPUTS, FAILS, Eager
from ipu_bridge.interface.convention import PLAIN_TYPES


class EagerModule(Eager):
    kind = "module"
    is_random = False  # whether a run has drawn from torch's generator
    tracks_gradients = False
    drops_caches = False  # whether a model of transformers is kept from returning its cache

    def parts(self) -> list[tuple[str, Any]]:
        return list(self.model.named_modules())

    def tensor(self, array: Array) -> Any:
        return from_numpy_like(torch.zeros(()))(np.array(array))

    def flattened(self, results: Any) -> list[Any]:
        leaves = _pytree.tree_leaves(results)
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, torch.SymInt, *PLAIN_TYPES)):
                raise self.refusal(
                    f"its forward returns a {type(leaf).__name__}, which torch cannot take apart",
                    "Return tensors, or lists or dicts of them. A model of transformers leaves out "
                    "its cache with use_cache=False.",
                )
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _keys_in_order(self, results: Mapping[Any, Any]) -> list[Any]:
        return list(results)

    def _version(self, tensor: Any) -> int | None:
        try:
            to_iarray(tensor)
        except (InputError, RuntimeError, ValueError):  # sparse, quantized or not yet made
            return None
        return 0 if tensor.is_inference() else tensor._version

    def _overwrite(self, tensor: Any, data: Array) -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tuple(tensor.shape) == data.shape:
                tensor.copy_(self.tensor(data))
            else:
                tensor.data = self.tensor(data)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # The export never takes attention's fast path, which gives zeros at padded positions.
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        generator = torch.get_rng_state()
        torch.rand(())  # or a forward that seeds itself could end in the state that it began in
        self._generator = torch.get_rng_state()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                self.in_modes(FAILS, CHECK_THE_INPUTS),
                torch.set_grad_enabled(self.tracks_gradients),
            ):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            self.is_random |= not torch.equal(self._generator, torch.get_rng_state())
            torch.set_rng_state(generator)

    def exporting(self) -> contextlib.AbstractContextManager[Any]:
        """What surrounds forward while torch traces it."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_own_modes(self) -> Iterator[None]:
        with contextlib.suppress(NotImplementedError):  # an exported program has no modes
            self.model.eval()
        yield

    @contextlib.contextmanager
    def in_modes(self, failure: str, way_out: str) -> Iterator[None]:
        """Run the user's code, and report what it raises. Afterwards each mode is as it was."""
        modes = [(part, part.training) for part in self.model.modules()]
        caching = _caching_configs(self.model) if self.drops_caches else []
        try:
            for config in caching:
                config.use_cache = False
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with self._in_own_modes():
                    yield
        except Error:
            raise
        except Exception as error:
            raise self.refusal(f"{failure} ({cause_of(error)})", way_out) from error
        finally:
            for part, training in modes:
                part.training = training
            for config in caching:
                config.use_cache = True


def _caching_configs(module: Any) -> list[Any]:
    configs = (getattr(part, "config", None) for part in module.modules())
    from_transformers = (x for x in configs if hasattr(x, "transformers_version"))
    return [config for config in from_transformers if getattr(config, "use_cache", None) is True]
