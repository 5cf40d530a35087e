"""The `options` of `torch.compile`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipu_bridge.base.checks import flag
from ipu_bridge.base.options import DECLARATIONS, Options
from ipu_bridge.compat import settings
from ipu_bridge.errors import OptionError

_WHERE = "torch.compile's options"
# These would change what a call takes or gives, which torch decides here.
_SET_BY_TORCH = (
    "constant_inputs",
    "example_inputs",
    "initial_state",
    "input_shapes",
    "outputs",
    "preprocess",
    "state",
)
_ROW_OPTIONS = ("batch_size", "batches_per_step", "replicas")


@dataclass(frozen=True)
class BackendOptions:
    """Keywords of `compile`. Those about shapes are apart, since they do not suit every graph."""

    keywords: Mapping[str, Any]
    row_keywords: Mapping[str, Any]  # empty without `batch_size`
    buckets: Mapping[int, tuple[int, ...]]
    pad_values: Mapping[str, float]
    hash_weights: bool

    @classmethod
    def of(cls, options: Any, mode: str | None) -> BackendOptions:
        if mode is not None:
            raise OptionError(f"mode={mode!r} belongs to torch's own backend. Use options.")
        given = {} if options is None else options
        hash_weights = True
        if isinstance(given, Mapping):
            given = dict(given)
            hash_weights = flag("hash_weights", given.pop("hash_weights", True))
        given = settings.from_environment("") | settings.checked(given, _WHERE)
        given = {name: value for name, value in given.items() if value is not None}
        checked = Options(**{name: given[name] for name in given.keys() & DECLARATIONS.keys()})
        _refuse_unsuitable(given, checked)
        apart = (*_ROW_OPTIONS, "buckets", "pad_values")
        return cls(
            {name: value for name, value in given.items() if name not in apart},
            {name: getattr(checked, name) for name in _ROW_OPTIONS if checked.batch_size},
            {int(axis): sizes for axis, sizes in checked.buckets.items()},
            checked.pad_values,
            hash_weights,
        )

    @property
    def free_axes(self) -> list[int]:
        """The axes along which one compiled model takes several sizes."""
        return [0, *self.buckets] if self.row_keywords else list(self.buckets)

    def pad_value(self, name: str) -> float:
        """An input in a dict, such as `features.input_ids`, also goes by its own key."""
        return self.pad_values.get(name, self.pad_values.get(name.rpartition(".")[2], 0))


def _refuse_unsuitable(given: Mapping[str, Any], checked: Options) -> None:
    for name in _SET_BY_TORCH:
        if name in given:
            raise OptionError(
                f"{_WHERE}: {name!r} cannot be used, since the module's call decides its inputs "
                "and results. Use ipu_bridge.compile."
            )
    if given.get("device") == "offline":
        raise OptionError(f'{_WHERE}: device="offline" cannot run a call. Use ipu_bridge.compile.')
    for key in checked.buckets:
        if isinstance(key, str):
            raise OptionError(
                f"buckets: a module's dimensions have no names, so give {key!r} by its axis number."
            )
    if checked.batch_size and 0 in checked.buckets:
        raise OptionError("batch_size and the buckets for axis 0 both set the rows.")
    if checked.micro_batches > 1 and not checked.batch_size:
        raise OptionError(f"{_WHERE}: replicas and batches_per_step need batch_size.")
    if checked.pad_values and not checked.buckets:
        raise OptionError(f"{_WHERE}: pad_values needs buckets.")
