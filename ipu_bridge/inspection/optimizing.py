"""Search the batch, the batches per step, the IPUs and the replicas for speed."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ipu_bridge.base.options import MAX_REPLICAS
from ipu_bridge.base.quiet import quietly
from ipu_bridge.compiler.building import largest_variant
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import Error
from ipu_bridge.executable.executable import Variant
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.auto_precision import settle_precision
from ipu_bridge.planner.plan import Plan
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.advice import as_keywords
from ipu_bridge.planner.sharding import handed_out
from ipu_bridge.planner.streaming import choose_streaming

MAX_SECONDS = 20.0  # after which no further batch is tried
# A call is padded to whole steps, so a step is kept within these for each replica.
_MOST_BATCHES_PER_STEP = 128
_MOST_ROWS_PER_STEP = 2**14
_MOST_BYTES_PER_STEP = 2**28
_WORTHWHILE = 1.02  # the gain for which a larger step, or more IPUs, is taken
_MOST_VERIFIED = 3
_log = logging.getLogger("ipu_bridge")


class _Choice(NamedTuple):
    """Values of the options of these names."""

    batch_size: int | None
    batches_per_step: int
    num_ipus: int
    replicas: int


def settle(source: Source, request: Request) -> Request:
    """Replace `precision="auto"` and `optimize` by what they choose."""
    request = settle_precision(source, request)
    if not (goal := request.options.optimize):
        return request
    request = request.with_options(optimize=None)
    plain = replace(request, dump=None)
    with quietly():
        choice = _Search(source, plain, goal, True).best() if request.may_split_rows else None
        if is_whole := choice is None:
            choice = _Search(source, plain, goal, False).best()
    if choice is None:
        _log.warning('optimize="%s" found no plan that fits, and changed nothing.', goal)
        return request
    chosen = {name: value for name, value in choice._asdict().items() if value}
    why = " Calls cannot be split by row, so only the IPUs were searched." if is_whole else ""
    _log.warning('optimize="%s" chose %s.%s', goal, as_keywords(chosen), why)
    return replace(_with_choice(request, choice), chosen=chosen)


def _with_choice(request: Request, choice: _Choice) -> Request:
    request = request.with_options(**choice._asdict())
    return request.with_batch_size(choice.batch_size) if choice.batch_size else request


class _Search:
    """With `splits_rows`, calls take any number of rows. Without, their shapes must stay."""

    def __init__(self, source: Source, request: Request, goal: str, splits_rows: bool) -> None:
        self._source, self._request, self._options = source, request, request.options
        self._for_latency, self._splits_rows = goal == "latency", splits_rows
        self._budget = self._options.max_ipus
        self._deadline = time.monotonic() + MAX_SECONDS
        self._seconds: dict[_Choice, float] = {}  # of a call or of a row, for each plan that fits
        self._variants: dict[int | None, Variant] = {}  # only the latest, since each has weights
        self._tried: set[int | None] = set()
        options = request.options
        given = request.common_rows(request.given_shapes)
        declared = request.common_rows({s.name: s.shape for s in request.batching.inputs})
        self._first_batch = options.batch_size or given or declared or 1
        if options.batch_size:
            self._call_rows = given or options.batch_size * options.micro_batches
        else:
            self._call_rows = self._first_batch * options.micro_batches

    def best(self) -> _Choice | None:
        """None if nothing fits, or if the rows turn out to depend on each other."""
        if not self._splits_rows:
            self._try_batch(self._options.batch_size)
        else:
            self._try_batch(self._first_batch)
            if self._request.has_free_batch and not self._options.batch_size:
                self._try_other_batches()
        for choice in self._ranked()[:_MOST_VERIFIED]:
            choice = self._with_shorter_step(choice)
            try:
                if largest_variant(self._source, _with_choice(self._request, choice)).report.fits:
                    return choice
            except Error:
                return None
        return None

    def _try_other_batches(self) -> None:
        if self._for_latency:  # divide the call ever more finely, until that no longer helps
            halvings = range(1, (self._call_rows - 1).bit_length() + 1)
            self._climb([self._call_rows])
            self._climb([math.ceil(self._call_rows / 2**n) for n in halvings])
            return
        powers = [4**n for n in range(8)]
        self._climb([size for size in powers if size > self._first_batch])
        if not self._seconds or self._ranked()[0].batch_size == self._first_batch:
            self._climb([size for size in reversed(powers) if size < self._first_batch])
        if self._seconds:
            batch = self._ranked()[0].batch_size or 1
            self._climb([min(2 * batch, _MOST_ROWS_PER_STEP)])
            self._climb([max(batch // 2, 1)])

    def _climb(self, batches: list[int]) -> None:
        """Try these in turn, until two in a row gain nothing, or one is too large to fit."""
        misses = 0
        for batch in batches:
            if misses == 2 or (self._seconds and time.monotonic() >= self._deadline):
                return
            before, known = min(self._seconds.values(), default=math.inf), len(self._seconds)
            self._try_batch(batch)
            if len(self._seconds) == known and batch > self._first_batch:
                return
            if self._seconds:
                misses = 0 if min(self._seconds.values()) * _WORTHWHILE < before else misses + 1

    def _try_batch(self, batch: int | None) -> None:
        if batch in self._tried:
            return
        self._tried.add(batch)
        try:
            fewest = self._variant(batch).report
        except Error:
            if not self._splits_rows:
                raise
            return  # the source cannot take this batch
        if self._budget is None:  # the IPUs that the model takes without a search
            self._budget = handed_out(fewest.num_ipus) * self._options.replicas
        if not fewest.fits:
            return
        best = math.inf
        for count in self._ipu_counts(fewest.num_ipus):
            choices = self._choices(batch, count, fewest)
            seconds = min(map(self._score, choices))
            if math.isfinite(best) and seconds >= best:
                break
            best = seconds

    def _ipu_counts(self, fewest: int) -> list[int]:
        if self._options.ipus_asked_for != "auto":
            return [fewest]
        most = min((self._budget or 1) // self._options.replicas, self._options.most_ipus)
        powers = (min(handed_out(fewest) << n, most) for n in range(7))
        return [count for count in dict.fromkeys(powers) if count >= fewest]

    def _choices(self, batch: int | None, ipus: int, sample: Report) -> Iterator[_Choice]:
        options = self._options
        if batch is None or not self._splits_rows:
            yield _Choice(batch, options.batches_per_step, ipus, options.replicas)
            return
        room = min(max((self._budget or 1) // handed_out(ipus), 1), MAX_REPLICAS)
        replicas = 1 << (room.bit_length() - 1)
        in_call = math.ceil(self._call_rows / batch)
        if options.fixes("replicas"):
            replicas = options.replicas
        elif self._for_latency:
            replicas = min(replicas, handed_out(in_call))
        if options.fixes("batches_per_step"):
            yield _Choice(batch, options.batches_per_step, ipus, replicas)
        elif self._for_latency:
            yield _Choice(batch, math.ceil(in_call / replicas), ipus, replicas)
        else:
            by_bytes = _MOST_BYTES_PER_STEP // max(sample.transfer_bytes or 0, 1)
            most = max(min(_MOST_BATCHES_PER_STEP, _MOST_ROWS_PER_STEP // batch, by_bytes), 1)
            yield _Choice(batch, most, ipus, replicas)
            yield _Choice(batch, 1, ipus, replicas)  # a pipeline needs more memory

    def _ranked(self) -> list[_Choice]:
        """The fastest first. Of those that are nearly as fast, the one that takes least."""
        near = min(self._seconds.values(), default=0) * _WORTHWHILE

        def order(choice: _Choice) -> tuple[float, ...]:
            step = (choice.batch_size or 1) * choice.batches_per_step
            ipus = choice.num_ipus * choice.replicas
            return max(self._seconds[choice], near), ipus, step, self._seconds[choice]

        return sorted(self._seconds, key=order)

    def _with_shorter_step(self, choice: _Choice) -> _Choice:
        """Halve the batches per step while that costs next to nothing."""
        if self._for_latency or not self._splits_rows or self._options.fixes("batches_per_step"):
            return choice
        allowed = self._seconds[choice] * _WORTHWHILE
        while choice.batches_per_step > 1:
            shorter = choice._replace(batches_per_step=handed_out(choice.batches_per_step) // 2)
            if self._score(shorter) > allowed:
                break
            choice = shorter
        return choice

    def _score(self, choice: _Choice) -> float:
        """The seconds of the user's call, or of one row; infinite if the plan does not fit."""
        if choice not in self._seconds:
            report = self._report(choice)
            if not report.fits or report.large_streams or report.num_ipus != choice.num_ipus:
                return math.inf
            steps = math.ceil(self._call_rows / max(report.samples_per_step, 1))
            per_call = report.latency_s * (steps if self._splits_rows else 1)
            per_row = report.latency_s / max(report.samples_per_step, 1)
            self._seconds[choice] = per_call if self._for_latency else per_row
        return self._seconds[choice]

    def _report(self, choice: _Choice) -> Report:
        variant = self._variant(choice.batch_size)
        request = _with_choice(self._request, choice).with_options(batch_size=None)
        if variant.uses_host or variant.device_segments[0].state:
            return largest_variant(self._source, request).report
        graph, options = variant.device_segments[0].model.graph, request.options
        return choose_streaming(graph, {}, options, Plan(graph, options).report())[0]

    def _variant(self, batch: int | None) -> Variant:
        """The model on the fewest IPUs. Whether its rows can be split is asked only at the end."""
        if batch not in self._variants:
            self._variants.clear()
            request = self._request.with_batch_size(batch) if batch else self._request
            request = request.with_options(batch_size=None, batches_per_step=1)
            self._variants[batch] = largest_variant(
                self._source, request.with_options(max_ipus=self._budget)
            )
        return self._variants[batch]
