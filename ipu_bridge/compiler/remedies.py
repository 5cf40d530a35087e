"""Plan a model that does not fit again, with each change that might help."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.base.dtypes import Dims
from ipu_bridge.base.options import DECLARATIONS, Options
from ipu_bridge.base.quiet import quietly
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import Error
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.data import ROWS, Remedy

MAX_SECONDS = 15.0  # after which no further trial is begun

Changes = dict[str, Any]
Replan = Callable[[Request, Mapping[str, Dims], Any], Report]  # the last is the recipe, or None

_is_wanted = contextvars.ContextVar("remedies_are_wanted", default=True)


@contextlib.contextmanager
def without_remedies() -> Iterator[None]:
    """Try nothing in this thread, for a caller that refuses whatever does not fit."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def with_remedies(
    report: Report,
    replan: Replan,
    request: Request,
    shapes: Mapping[str, Dims],
    recipe: Recipe | None = None,
) -> Report:
    """The report with what was tried. `shapes` are those of a micro-batch, without any state."""
    if report.fits or not _is_wanted.get():
        return report
    logging.getLogger("ipu_bridge.progress").debug("trying what would make it fit")
    trials = _Trials(replan, replace(request, dump=None), shapes, recipe)
    candidates = _candidates(request.options, recipe)
    with quietly():
        found = [*map(trials.outcome, candidates), trials.with_fewer_rows({})]
        together: Changes = {}
        for count, changes in enumerate(candidates, 1):
            together |= changes
            if count > 1 and not any(each and each.fits for each in found):
                found.append(trials.outcome(together))
        if together and not any(each and each.fits for each in found):
            found.append(trials.with_fewer_rows(together))
    return replace(report, remedies=tuple(filter(None, found)))


def _candidates(options: Options, recipe: Recipe | None) -> list[Changes]:
    """Those that change no result come first."""
    found: list[Changes] = []
    shares = options.available_memory_proportion
    if options.ipus_asked_for != "auto" or options.max_ipus:
        freed: Changes = {"num_ipus": "auto"}
        freed |= {name: None for name in ("split_at", "max_ipus") if getattr(options, name)}
        if isinstance(shares, tuple):
            freed["available_memory_proportion"] = "auto"
        found.append(freed)
    if shares != "auto":
        kept = {"num_ipus": len(shares)} if isinstance(shares, tuple) else {}
        found.insert(0, {**kept, "available_memory_proportion": "auto"})
    if recipe and not recipe.recompute:
        found.append({"recompute": True})
    if recipe and recipe.optimizer.moments and not recipe.offload_optimizer_state:
        found.append({"offload_optimizer_state": True})
    if options.precision == "fp32":
        found.append({"precision": "fp16"})
    if not recipe and options.weights == "float":
        found.append({"weights": "int8"})
    return found


class _Trials:
    def __init__(
        self, replan: Replan, request: Request, shapes: Mapping[str, Dims], recipe: Recipe | None
    ) -> None:
        self._replan, self._request, self._shapes, self._recipe = replan, request, shapes, recipe
        self._deadline = time.monotonic() + MAX_SECONDS

    def outcome(self, changes: Changes) -> Remedy | None:
        """None if the model cannot be compiled with these changes, or if time is up."""
        if time.monotonic() >= self._deadline:
            return None
        request, shapes, recipe = self._request, self._shapes, self._recipe
        options = {name: value for name, value in changes.items() if name in DECLARATIONS}
        if rows := changes.get(ROWS, changes.get("batch_size")):
            shapes = {name: (rows, *shape[1:]) for name, shape in shapes.items()}
            options["batch_size"] = changes.get("batch_size")
        if recipe:
            recipe = replace(recipe, **{k: v for k, v in changes.items() if k in vars(recipe)})
        try:
            report = self._replan(request.with_options(**options), shapes, recipe)
        except Error:
            return None
        if report.fits and "num_ipus" in changes:
            changes = changes | {"num_ipus": report.num_ipus}
        return Remedy(dict(changes), report.fits, report.num_ipus, report.peak_tile_bytes)

    def with_fewer_rows(self, changes: Changes) -> Remedy | None:
        """The largest power of two of rows that fits, or else one row."""
        rows = self._request.common_rows(self._shapes)
        if not rows or rows == 1 or not self._request.has_free_batch:
            return None
        sizes = [2**power for power in range((rows - 1).bit_length())]
        best = self.outcome(changes | {ROWS: 1})
        if best is None or not best.fits:
            return best

        def is_too_many(size: int) -> bool:
            nonlocal best
            found = self.outcome(changes | {ROWS: size})
            best = found if found and found.fits else best
            return best is not found

        bisect.bisect(sizes, False, 1, key=is_too_many)
        if self._recipe or not self._request.may_split_rows:
            return best
        # Calls keep their shapes with batch_size, which only some models can take.
        split = self.outcome(changes | {"batch_size": best.arguments[ROWS]})
        return split if split and split.fits else best
