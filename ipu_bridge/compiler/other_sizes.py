"""Free the declared sizes of inputs that the user's arguments override."""

from __future__ import annotations

from collections.abc import Mapping

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.base.options import Options
from ipu_bridge.interface.signature import TensorSpec

_Specs = Mapping[str, TensorSpec]
_Place = tuple[str, int]  # an input's name, and one of its axes


def with_overridden_sizes_free(
    specs: _Specs, shapes: Mapping[str, Dims], options: Options
) -> dict[str, TensorSpec]:
    """A rank is never overridden."""
    places = [
        place
        for name, shape in shapes.items()
        if name in specs
        for place in _differing(specs[name], shape)
    ]
    for axis in options.buckets:
        if isinstance(axis, int):
            places += _declared_along(specs, axis)
    rows = _declared_along(specs, 0)
    if options.batch_size and len(rows) == len(specs):
        places += [(name, 0) for name in specs if _size(specs[name], 0) != options.batch_size]
    freed = dict(specs)
    for name, axis in places:
        freed[name] = freed[name].with_size(axis, None)
    return freed


def _differing(spec: TensorSpec, shape: Dims) -> list[_Place]:
    if spec.shape is None or len(spec.shape) != len(shape):
        return []
    sizes = enumerate(zip(spec.shape, shape, strict=True))
    return [
        (spec.name, axis) for axis, (own, given) in sizes if isinstance(own, int) and own != given
    ]


def _declared_along(specs: _Specs, axis: int) -> list[_Place]:
    """The inputs that declare the same size along the axis as the first, unless one is free."""
    sizes = {
        name: _size(spec, axis)
        for name, spec in specs.items()
        if spec.shape and -len(spec.shape) <= axis < len(spec.shape)
    }
    if not all(isinstance(size, int) for size in sizes.values()):
        return []
    first = next(iter(sizes.values()), None)
    return [(name, axis) for name, size in sizes.items() if size == first]


def _size(spec: TensorSpec, axis: int) -> int | str | None:
    return (spec.shape or ())[axis]
