"""A model's state, as its user sees it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import NARROWER, Array
from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.executable.ports import as_held, to_device
from ipu_bridge.interface.rows import Step
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.session import Session


class State:
    """Keeps the shapes and first values of the variables in a session, and makes calls take turns.

    With free dimensions, the first call after a reset settles the shapes.
    """

    def __init__(self, session: Session, initial: Mapping[str, Array] | None) -> None:
        self._session, self._initial = session, initial
        self._is_fresh = True  # nothing has been run or written since the last reset
        self._new_lock()
        in_forked_child(self, State._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def carrying(self, step: Step, initial: Mapping[str, Array]) -> Step:
        """`step`, for a variant that was compiled with the variables `initial`."""

        def run(inputs: Sequence[IArray]) -> list[Array]:
            with self._lock:
                self.settle(initial)
                results = step(inputs)
                self._is_fresh = False
                return results

        return run

    def settle(self, initial: Mapping[str, Array]) -> None:
        """Make the session hold variables of these shapes, unless that would lose a live state."""
        with self._lock:
            if initial is self._initial:
                return
            if self._initial is None or _shapes(initial) != _shapes(self._initial):
                if self._initial is not None and not self._is_fresh:
                    raise InputError(
                        f"These inputs need a state of {_shapes(initial)}, but the model holds one "
                        f"of {_shapes(self._initial)}. Call reset_state() first."
                    )
                self._session.write(initial)
            self._initial = initial

    def reset(self) -> None:
        with self._lock:
            self._session.write(self._initial or {})
            self._is_fresh = True

    def read(self) -> dict[str, Array]:
        with self._lock:
            initial = self._settled()
            held = self._session.read(initial)
            return {name: np.array(as_held(x, initial[name].dtype)) for name, x in held.items()}

    def write(self, values: Any) -> None:
        with self._lock:
            specs = {n: TensorSpec(n, x.shape, x.dtype) for n, x in self._settled().items()}
            if not isinstance(values, Mapping) or not values.keys() <= specs.keys():
                raise InputError(f"write_state takes a dict with some of {list(specs)}.")
            arrays = {name: specs[name].checked(tensor) for name, tensor in values.items()}
            for name, array in arrays.items():
                if fault := specs[name].mismatch(array.shape()):
                    raise InputError(f"The state {name!r} {fault}.")
                to_device(array, name, NARROWER.get(array.dtype, array.dtype))
            self._session.write({name: np.array(x.numpy()) for name, x in arrays.items()})
            self._is_fresh = False

    def _settled(self) -> Mapping[str, Array]:
        if self._initial is None:
            raise OptionError(
                "The state has no shape yet, since the inputs have free dimensions. Give "
                "input_shapes or batch_size, or call the model once."
            )
        return self._initial


def _shapes(variables: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: data.shape for name, data in variables.items()}
