"""Find the axes of a model's inputs that the `buckets` option means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ipu_bridge.errors import OptionError
from ipu_bridge.interface.arguments import by_input
from ipu_bridge.interface.buckets import Dimension
from ipu_bridge.interface.signature import TensorSpec, what_it_takes

_Place = tuple[int, int]  # an input's position, and one of its axes


def bucketed_dimensions(
    declared: Sequence[TensorSpec],
    fixed: Sequence[TensorSpec],
    buckets: Mapping[str | int, tuple[int, ...]],
) -> tuple[tuple[Dimension, ...], tuple[TensorSpec, ...]]:
    """The dimensions, and the inputs `fixed` with those dimensions free again."""
    free: dict[_Place, str | None] = {}  # with the name that the source gives each
    for position, (spec, known) in enumerate(zip(declared, fixed, strict=True)):
        for axis, size in enumerate(spec.shape or (None,) * len(known.shape or ())):
            if not isinstance(size, int):
                free[position, axis] = size
    dimensions, specs = [], list(fixed)
    taken: dict[_Place, Dimension] = {}
    for label, sizes in buckets.items():
        if isinstance(label, str):
            places = [place for place, name in free.items() if name == label]
        else:
            places = _along_axis(label, free, fixed)
        if not places:
            raise _unknown(label, declared, free)
        dimensions.append(Dimension(label, sizes, tuple(places)))
        for position, axis in places:
            if taken.setdefault((position, axis), dimensions[-1]) is not dimensions[-1]:
                earlier = taken[position, axis]
                raise OptionError(f"buckets: {earlier} and {dimensions[-1]} are one dimension.")
            specs[position] = specs[position].with_size(axis, free[position, axis])
    return tuple(dimensions), tuple(specs)


def _along_axis(
    axis: int, free: Mapping[_Place, str | None], fixed: Sequence[TensorSpec]
) -> list[_Place]:
    """The inputs that are free along this axis, unless their given shapes tell them apart.

    Other axes that have the same name in the source are the same dimension.
    """
    sizes = {
        (position, own): (fixed[position].shape or ())[own]
        for position, own in free
        if axis in (own, own - len(fixed[position].shape or ()))
    }
    first = next(iter(sizes.values()), None)
    found = [place for place, size in sizes.items() if size == first or not isinstance(size, int)]
    names = {name for place in found if (name := free[place]) and name.isidentifier()}
    return found + [place for place, name in free.items() if name in names and place not in found]


def _unknown(
    label: str | int, declared: Sequence[TensorSpec], free: Mapping[_Place, str | None]
) -> OptionError:
    if isinstance(label, int):
        cause = f"no input is free along axis {label}."
    elif any(free.values()):
        cause = f"no input has a dimension named {label!r}."
    else:
        cause = f"the model's dimensions have no names, so give {label!r} by its axis number."
    return OptionError(f"buckets: {cause} {what_it_takes(declared)}")


def checked_pad_values(
    specs: Sequence[TensorSpec], dimensions: Sequence[Dimension], given: Mapping[str, float]
) -> dict[str, float]:
    """Each value must be one that its input can hold."""
    by_name = {spec.name: spec for spec in specs}
    padded = {specs[position].name for dimension in dimensions for position, _ in dimension.axes}
    values = {}
    for name, value in by_input("pad_values", by_name, given).items():
        if name not in padded:
            raise OptionError(f"pad_values: the input {name!r} has no dimension with buckets.")
        element = np.dtype(by_name[name].dtype)
        if element.kind in "biu":
            low, high = (0, 1) if element.kind == "b" else _limits(element)
            if not low <= value <= high or value % 1:
                raise OptionError(f"pad_values: the {element} input {name!r} cannot hold {value}.")
        values[name] = int(value) if element.kind in "biu" else float(value)
    return values


def _limits(element: np.dtype) -> tuple[int, int]:
    """An integer's range on the device, which has 32 bits at most."""
    held = np.iinfo(np.dtype(f"{element.kind}{min(element.itemsize, 4)}"))
    return held.min, held.max
