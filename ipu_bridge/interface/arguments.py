"""Match what a user gives, by position or by name, to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.interface.signature import TensorSpec, what_it_takes


def in_order(specs: Sequence[TensorSpec], given: Any) -> list[Any]:
    """One item for each input, from a dict by name, a tuple or list, or a lone tensor."""
    if not isinstance(given, Mapping):
        items = list(given) if isinstance(given, tuple | list) else [given]
        if len(items) != len(specs):
            raise InputError(f"Got {len(items)} inputs. {what_it_takes(specs)}")
        return items
    names = [spec.name for spec in specs]
    items = [given[name] for name in names if name in given]
    if not len(given) == len(items) == len(names):
        unknown = [f"Unknown input {name!r}." for name in given if name not in names]
        missing = [f"Missing input {name!r}." for name in names if name not in given]
        raise InputError(" ".join([*unknown, *missing, what_it_takes(specs)]))
    return items


def by_input(option: str, specs: Mapping[str, TensorSpec], given: Any) -> Mapping[str, Any]:
    """An option that is a dict with an entry for some of the inputs."""
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"{option} must be a dict by input name. {what_it_takes(specs.values())}")
    for name in given or ():
        if name not in specs:
            takes = what_it_takes(specs.values())
            raise OptionError(f"{option} names the unknown input {name!r}. {takes}")
    return given or {}


def tensors_by_name(option: str, specs: Mapping[str, TensorSpec], given: Any) -> dict[str, Array]:
    """An option that has tensors for some inputs by name, or for all of them in order."""
    if given is not None and not isinstance(given, Mapping):
        try:
            given = dict(zip(specs, in_order(list(specs.values()), given), strict=True))
        except InputError:
            length = len(given) if isinstance(given, tuple | list) else 1
            raise OptionError(
                f"{option} has {length} tensors; the model's inputs are {list(specs)}."
            ) from None
    return {
        name: specs[name].checked(x).numpy() for name, x in by_input(option, specs, given).items()
    }


def with_shapes(option: str, specs: Mapping[str, TensorSpec], shapes: Any) -> dict[str, TensorSpec]:
    """The specs, with those that `shapes` names fixed."""
    fixed = dict(specs)
    for name, given in by_input(option, specs, shapes).items():
        shape = as_shape(name, given)
        if fault := specs[name].mismatch(shape):
            raise OptionError(f"{option}: the input {name!r} {fault}.")
        fixed[name] = replace(specs[name], shape=shape)
    return fixed
