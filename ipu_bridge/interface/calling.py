"""The calling convention that local and remote models share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.errors import InputError
from ipu_bridge.interface.arguments import in_order
from ipu_bridge.interface.convention import Convention, KeyedDict, KeyedTuple
from ipu_bridge.interface.signature import Signature, TensorSpec, what_it_takes

_Execute = Callable[[Sequence[Any]], list[Array]]


class Callee(abc.ABC):
    """Turns a caller's arguments into tensors in the signature's order, and the results back."""

    def __init__(self, signature: Signature, convention: Convention | None = None) -> None:
        self._signature, self._convention = signature, convention or Convention()
        self._is_flat = self._convention.is_flat
        self._takes_out = "out" in (
            *self._convention.arguments,
            *(s.name for s in signature.inputs),
        )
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
        out = kwargs.pop("out", None) if kwargs and not self._takes_out else None
        if not self._is_flat:
            flat = self._convention.flattened(self._input_names, args, kwargs)
            tensors = in_order(self._signature.inputs, flat)
        elif kwargs or len(args) != len(self._input_names):
            named = dict(zip(self._input_names, args, strict=False))
            if twice := named.keys() & kwargs.keys():
                takes = what_it_takes(self._signature.inputs)
                raise InputError(f"The input {twice.pop()!r} is given twice. {takes}")
            given = args if len(named) < len(args) else named | kwargs
            tensors = in_order(self._signature.inputs, given)
        if out is not None:
            results = list(out) if isinstance(out, tuple | list) else [out]
            if len(results) != len(self._output_names):
                raise InputError(
                    f"out has {len(results)} buffers for the outputs {self._output_names}."
                )
            self._into(self._execute, tensors, dict(zip(self._output_names, results, strict=True)))
        elif tensors:
            results = list(map(from_numpy_like(tensors[0]), self._execute(tensors)))
        else:
            results = self._execute(tensors)
        if len(results) == 1:
            return results[0]
        if not self._convention.results:
            return tuple(results)
        keyed = KeyedTuple(results)
        keyed.by_key = self._by_key(dict(zip(self._output_names, results, strict=True)))
        return keyed

    @abc.abstractmethod
    def close(self) -> None:
        """Release what the model holds. It cannot be called afterwards."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        """Run the model. Tensors and results are in the signature's order."""

    def _by_name(self, execute: _Execute, inputs: Mapping[str, Any], out: Any) -> dict[str, Array]:
        if out is not None and not (
            isinstance(out, Mapping) and set(out) <= set(self._output_names)
        ):
            raise InputError(f"out must be a dict of buffers for some of {self._output_names}.")
        if type(inputs) is dict and tuple(inputs) == self._input_names:
            tensors = list(inputs.values())
        else:
            tensors = self._in_order(inputs)
        if out:
            results = self._into(execute, tensors, out)
        else:
            results = dict(zip(self._output_names, execute(tensors), strict=False))
        if not self._convention.results:
            return results
        keyed = KeyedDict(results)
        keyed.by_key = self._by_key(results)
        return keyed

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(inputs, Mapping):
            takes = what_it_takes(self._signature.inputs)
            raise InputError(f"Expected a dict of inputs, got {type(inputs).__name__}. {takes}")
        if type(inputs) is not dict or tuple(inputs) != self._input_names:
            inputs = self._convention.flattened_batch(self._input_names, inputs)
        return in_order(self._signature.inputs, inputs)

    def _by_key(self, results: Mapping[str, Any]) -> dict[str, Any]:
        return {key: tree.filled(results) for key, tree in self._convention.results.items()}

    def _into(
        self, execute: _Execute, tensors: Sequence[Any], out: Mapping[str, Any]
    ) -> dict[str, Array]:
        """Run, and copy results into buffers, all of which are checked before any is written."""
        for spec in self._results_in_advance(tensors):
            if spec.name in out:
                _writable_view(spec, out[spec.name])
        results = dict(zip(self._output_names, execute(tensors), strict=False))
        views = {
            name: _writable_view(TensorSpec(name, results[name].shape, results[name].dtype), buffer)
            for name, buffer in out.items()
        }
        for name, view in views.items():
            np.copyto(view, results[name])
        return results | views

    def _results_in_advance(self, tensors: Sequence[Any]) -> Sequence[TensorSpec]:
        """What a call would give, if it must not be run only to find that a buffer is wrong."""
        return ()


def _writable_view(result: TensorSpec, buffer: Any) -> Array:
    name = result.name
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
