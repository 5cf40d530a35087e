"""Run the entries of an executable, for inference and training alike."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.base.popart_options import for_session
from ipu_bridge.errors import CompileError, DeviceError, InputError
from ipu_bridge.executable.executable import Entry, Executable, Variant
from ipu_bridge.interface.rows import Step
from ipu_bridge.interface.signature import Shapes, common_signature, what_it_takes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.loading import load_variant
from ipu_bridge.runtime.popart.session import PopartSession
from ipu_bridge.runtime.session import Session
from ipu_bridge.runtime.simulator.session import SimulatorSession

MAX_CACHED_SHAPES = 8  # the buckets of one shape count as one
# From an entry's name and a variant's shapes to an executable with that entry, at every bucket.
Build = Callable[[str, Shapes], Executable]
_log = logging.getLogger("ipu_bridge")


def open_session(device: Device, options: Mapping[str, Any]) -> Session:
    """`options` are those that the graphs were compiled with, by name."""
    if device.kind == "simulator":
        return SimulatorSession()
    device.popart_options = for_session(options)
    return PopartSession(device)


@dataclass
class _Group:
    """Variants that differ only in their buckets. They are compiled and loaded together."""

    variants: Mapping[Shapes, Variant]
    variables: Mapping[str, Array]  # the first values, in the shapes that these variants need
    steps: Mapping[Shapes, Step] = field(default_factory=dict)  # once they are loaded


class Runner:
    """Owns an executable's session on a device, and the one cache of its variants.

    With `build`, shapes that the executable lacks are compiled when a call first has them. It may
    be used from several threads, but steps that change variables must take turns.
    """

    def __init__(self, executable: Executable, device: Device, build: Build | None = None) -> None:
        device.check_target(executable.options["target"])
        self.entries, self.options, self.device = executable.entries, executable.options, device
        self.session = open_session(device, self.options)
        self._build, self.is_closed = build, False
        self._groups: OrderedDict[tuple[str, Shapes], _Group] = OrderedDict()
        self._cache_lock, self._compile_lock = threading.Lock(), threading.RLock()
        for name, entry in executable.entries.items():
            self._add(name, entry, executable.variables)
        self.session.write(executable.variables)
        in_forked_child(self, Runner._after_fork)

    def variant(self, entry: str, shapes: Shapes) -> Variant:
        """The variant with these shapes. It is compiled if need be, but not loaded."""
        return self._group(entry, shapes).variants[shapes]

    def initial_variables(self, entry: str, shapes: Shapes) -> Mapping[str, Array]:
        """The variables that were compiled with this variant, with their first values."""
        return self._group(entry, shapes).variables

    def step(self, entry: str, shapes: Shapes) -> Step:
        """The loaded variant with these shapes. Its other buckets are loaded with it."""
        group = self._group(entry, shapes)
        if not group.steps:
            with self._compile_lock:
                self.require_open()
                group.steps = group.steps or self._loaded(group)
        return group.steps[shapes]

    def executable(self, entry: str, last: Variant) -> Executable:
        """An entry with every compiled variant that can share the variables of `last`."""
        with self._cache_lock:
            groups = [group for (name, _), group in self._groups.items() if name == entry]
        variables = next((g.variables for g in groups if last in g.variants.values()), {})
        kept = (g for g in groups if _shapes(g.variables) == _shapes(variables))
        variants = [variant for group in kept for variant in group.variants.values()] or [last]
        variants.sort(key=lambda variant: variant.signature.input_shapes)
        batching = self.entries[entry].batching
        signature = common_signature([variant.signature for variant in variants], batching.inputs)
        signature = batching.with_free_buckets(signature, last.cuts)
        batching = replace(batching, inputs=signature.inputs)
        whole = Entry(signature, batching, tuple(variants), self.entries[entry].convention)
        return Executable({entry: whole}, self.options, variables)

    def close(self) -> None:
        with self._compile_lock, self._cache_lock:
            self.is_closed = True
            try:
                if not self.device.is_inherited:
                    self.session.close()
            finally:
                for group in self._groups.values():
                    group.steps = {}

    def require_open(self) -> None:
        if self.is_closed:
            raise DeviceError("The model is closed.")

    def _after_fork(self) -> None:
        """The loaded graphs have lost their threads, so a child loads its own."""
        self._cache_lock, self._compile_lock = threading.Lock(), threading.RLock()
        for group in self._groups.values():
            group.steps = {}

    def _add(self, name: str, entry: Entry, variables: Mapping[str, Array]) -> None:
        grouped: dict[Shapes, dict[Shapes, Variant]] = {}
        for shapes, variant in entry.by_shapes.items():
            grouped.setdefault(entry.batching.largest_bucket(shapes), {})[shapes] = variant
        with self._cache_lock:
            for largest, variants in grouped.items():
                self._groups[name, largest] = _Group(variants, variables)
            while self._build and len(self._groups) > MAX_CACHED_SHAPES:
                self._groups.popitem(last=False)

    def _cached(self, key: tuple[str, Shapes]) -> _Group | None:
        with self._cache_lock:
            if key in self._groups:
                self._groups.move_to_end(key)
            return self._groups.get(key)

    def _group(self, entry: str, shapes: Shapes) -> _Group:
        key = (entry, self.entries[entry].batching.largest_bucket(shapes))
        if group := self._cached(key):
            return group
        with self._compile_lock:
            if not self._cached(key):
                built = self._compiled(entry, shapes)
                self._add(entry, built.entries[entry], built.variables)
            return self._groups[key]

    def _compiled(self, name: str, shapes: Shapes) -> Executable:
        self.require_open()
        entry = self.entries[name]
        named = entry.batching.named
        with self._cache_lock:
            compiled = [named(own) for other, own in self._groups if other == name]
        if self._build is None:
            raise InputError(f"The model was compiled for {compiled}, and not {named(shapes)}.")
        if compiled:
            _log.warning(
                "Compiling again for the new input shapes %s. On an IPU that takes minutes; "
                "give buckets= for the dimensions that change, or, if part of the model runs on "
                "the host, resize the inputs to a few shapes.",
                named(shapes),
            )
        try:
            return self._build(name, shapes)
        except CompileError as error:
            # Checked only after a failure, since exporters reuse a name for unrelated dimensions.
            if conflict := entry.signature.conflict(shapes):
                raise InputError(f"{conflict} {what_it_takes(entry.signature.inputs)}") from error
            raise

    def _loaded(self, group: _Group) -> dict[Shapes, Step]:
        logging.getLogger("ipu_bridge.progress").debug("loading on the %s", self.device.kind)
        with self._cache_lock:
            shares = len(group.variants) > 1 or any(g.steps for g in self._groups.values())
        return {s: load_variant(self.session, v, shares) for s, v in group.variants.items()}


def _shapes(variables: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: data.shape for name, data in variables.items()}
