"""The calling convention that local and remote models share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import Signature


class Callee(abc.ABC):
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._input_names = tuple(spec.name for spec in signature.inputs)
        self._output_names = tuple(spec.name for spec in signature.outputs)

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of the inputs and outputs."""
        return self._signature

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """Tensors by name in; NumPy arrays by name out, in the model's order.

        `out` gives buffers, by name, that receive some or all of the outputs.
        """
        return self._by_name(self._execute, inputs, out)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One output or a tuple, of the same kind of tensor as the first input.

        `out=` gives a buffer, or a tuple of them, to receive the outputs and be returned.
        """
        tensors: Sequence[Any] = args
        out = kwargs.pop("out", None) if kwargs and "out" not in self._input_names else None
        if kwargs or len(args) != len(self._input_names):
            named = dict(zip(self._input_names, args, strict=False))
            if len(named) < len(args):
                raise InputError(f"Got {len(args)} inputs. {self._takes()}")
            if twice := named.keys() & kwargs.keys():
                raise InputError(f"The input {twice.pop()!r} is given twice. {self._takes()}")
            tensors = self._in_order(named | kwargs)
        results = self._execute(tensors)
        if out is not None:
            buffers = list(out) if isinstance(out, tuple | list) else [out]
            if len(buffers) != len(results):
                raise InputError(
                    f"out has {len(buffers)} buffers for the outputs {self._output_names}."
                )
            _fill(self._output_names, buffers, results)
            results = buffers
        elif tensors:
            results = list(map(from_numpy_like(tensors[0]), results))
        return results[0] if len(results) == 1 else tuple(results)

    @abc.abstractmethod
    def close(self) -> None:
        """Release what the model holds. It cannot be called afterwards."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        """In the signature's order, both ways."""

    def _by_name(
        self, execute: Callable[[Sequence[Any]], list[Array]], inputs: Mapping[str, Any], out: Any
    ) -> dict[str, Array]:
        if out is not None and not (
            isinstance(out, Mapping) and set(out) <= set(self._output_names)
        ):
            raise InputError(f"out must be a dict of buffers for some of {self._output_names}.")
        results = dict(zip(self._output_names, execute(self._in_order(inputs)), strict=False))
        if out:
            filled = _fill(list(out), list(out.values()), [results[name] for name in out])
            results.update(zip(out, filled, strict=True))
        return results

    def _takes(self) -> str:
        return f"The model takes {', '.join(map(str, self._signature.inputs)) or 'no inputs'}."

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"Expected a dict of inputs, got {type(inputs).__name__}. {self._takes()}"
            )
        tensors = [inputs[name] for name in self._input_names if name in inputs]
        if not len(inputs) == len(tensors) == len(self._input_names):
            unknown = [f"Unknown input {n!r}." for n in inputs if n not in self._input_names]
            missing = [f"Missing input {n!r}." for n in self._input_names if n not in inputs]
            raise InputError(" ".join([*unknown, *missing, self._takes()]))
        return tensors


def _fill(names: Sequence[str], buffers: Sequence[Any], results: Sequence[Array]) -> list[Array]:
    """All are checked before any is written."""
    views = list(map(_writable_view, names, buffers, results))
    for view, result in zip(views, results, strict=True):
        np.copyto(view, result)
    return views


def _writable_view(name: str, buffer: Any, result: Array) -> Array:
    view = buffer if isinstance(buffer, np.ndarray) else to_iarray(buffer).numpy()
    # A tensor that is not dense is gathered, each time to a new place.
    is_copy = view is not buffer and view.size and to_iarray(buffer).data() != view.ctypes.data
    if is_copy or not view.flags.writeable:
        raise InputError(
            f"out: the buffer for {name!r} must be writable, and dense unless it is NumPy's."
        )
    if (view.shape, view.dtype) != (result.shape, result.dtype):
        raise InputError(
            f"out: the buffer for {name!r} must be {result.dtype} {result.shape}; "
            f"got {view.dtype} {view.shape}."
        )
    return view
