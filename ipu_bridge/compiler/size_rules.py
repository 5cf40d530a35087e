"""Find how the sizes of a model's outputs follow one dimension of its inputs.

The model is asked for its output shapes at a few sizes. Every rule that agrees with the answers so
far is kept, and the next size is the one at which those rules disagree most.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.interface.buckets import SAME_SIZE, SizeRule

MAX_STRIDE = 2048
_MAX_RATIO_TERM = 20  # the divisor of a resizing by a fraction
_MAX_PROBES, _MAX_FAILURES = 32, 6
_RULES_COMPARED = 128
_SHORT_SIZES = (1, 4, 16, 64)

Sizes = Sequence[int]  # of every axis of every output


def find_rules(
    known: Mapping[int, Sizes], sizes_at: Callable[[int], Sizes | None]
) -> dict[int, SizeRule | None]:
    """A rule for each axis that changes, by its place in `Sizes`, or None where no rule fits.

    `known` has the buckets. `sizes_at` gives None for a size that the model cannot take.
    """
    samples, failed = dict(known), set[int]()
    smallest, largest = min(known), max(known)

    def probe(size: int) -> bool:
        if size > 0 and size not in samples and size not in failed:
            found = sizes_at(size)
            if found is None or (
                size < smallest // 2 and found.count(0) > known[smallest].count(0)
            ):
                failed.add(size)
            else:
                samples[size] = found
        return size in samples and size not in known

    # An axis may be the same in all buckets and still be shorter for a shorter input.
    any(map(probe, (smallest // 2 | 1, smallest // 2, smallest - 1, largest - 1, 2 * largest)))
    fitting: dict[int, Array] = {}
    settled = set[int]()  # axes seen at two sizes besides their least, which fix the candidates

    def narrow(shortest: int) -> None:
        # Two strides are enough to tell any two rules apart.
        sizes = np.arange(max(1, shortest, largest - 2 * MAX_STRIDE), largest + 1)
        most_failures = len(failed) + _MAX_FAILURES
        for attempt in range(_MAX_PROBES + 1):
            for place, column in enumerate(zip(*samples.values(), strict=True)):
                if len(set(column)) > 1:
                    seen = dict(zip(samples, column, strict=True))
                    rules = fitting[place] if place in settled else _candidates(seen, largest)
                    fitting[place] = _agreeing(rules, seen)
                    if len(set(column)) > 2:
                        settled.add(place)
            untried = sizes[~np.isin(sizes, list(failed))]
            disputed = next(filter(None, (_most_disputed(r, untried) for r in fitting.values())), 0)
            if not disputed or len(failed) >= most_failures or attempt == _MAX_PROBES:
                break
            probe(disputed)

    narrow(smallest // 2)
    # Very short inputs come last, since they often fail or leave a window with nothing to read.
    # They choose among the rules that are left, and show the axes that only they shorten.
    of_long_inputs = dict(fitting)
    any(probe(size) or size in samples for size in _SHORT_SIZES if size < smallest // 2)
    too_short = max((size for size in failed if size < min(samples)), default=0)
    while min(samples) - too_short > 1:
        if not probe(middle := (too_short + min(samples)) // 2):
            too_short = middle
    shortest = min(samples)
    for place, rules in of_long_inputs.items():
        fitting[place] = _with_least(rules, samples[shortest][place])
    narrow(shortest)
    # Sizes that fail may lie between sizes that work, as where they must be even.
    narrow(1)

    def rule_for(place: int) -> SizeRule | None:
        limit = samples[largest][place]

        def is_truncated() -> bool:
            return all(sizes[place] == min(size, limit) for size, sizes in samples.items())

        if limit < largest and is_truncated():
            probe(limit)
            if limit in samples and is_truncated():
                return SAME_SIZE._replace(limit=limit)
        rules = fitting[place] if fitting[place].size else of_long_inputs.get(place, fitting[place])
        return SizeRule(*rules[:, 0].tolist()) if rules.size else None

    return {place: rule_for(place) for place in fitting}


def _candidates(seen: Mapping[int, int], largest: int) -> Array:
    """Rules as columns, the simplest first. Each comes with and without a least size."""
    at_low = seen[min(seen)]
    # The smallest samples may be at that least size already, and so off the line of the others.
    last_at_low = max(n for n, size in seen.items() if size == at_low)
    starts = sorted({min(seen), last_at_low, last_at_low + 1})
    tails = [{n: size for n, size in seen.items() if n >= start} for start in starts]
    rules = np.hstack([_rules_through(t, largest) for t in tails if len(set(t.values())) > 1])
    return _with_least(np.vstack([rules, np.zeros_like(rules[0])]), at_low)


def _with_least(rules: Array, least: int) -> Array:
    """The rules as they are, and then again with this least size."""
    return np.hstack([rules, np.vstack([rules[:-1], np.full_like(rules[-1], least)])])


def _rules_through(seen: Mapping[int, int], largest: int) -> Array:
    """Candidates that fit the smallest and the largest sample, as columns, the simplest first."""
    (low, at_low), (high, at_high) = min(seen.items()), max(seen.items())
    rise = at_high - at_low
    divisor, offset = np.tril_indices(min(MAX_STRIDE, max(largest, _MAX_RATIO_TERM)))
    divisor += 1
    # Strided windows, then enlarged by a whole number.
    steps = (high + offset) // divisor - (low + offset) // divisor
    whole = np.flatnonzero((steps > 0) & (rise % np.maximum(steps, 1) == 0) & (rise > 0))
    parts = [(rise // steps[whole], np.ones_like(whole), offset[whole], divisor[whole])]
    # Resized by a fraction.
    small = divisor <= _MAX_RATIO_TERM
    for extra in range(-1, 3):
        factor = np.maximum(1, rise * divisor[small] // (high - low) + extra)
        parts.append((np.ones_like(factor), factor, offset[small], divisor[small]))
    scale, factor, offset, divisor = np.concatenate(parts, axis=1)
    shift = at_high - scale * ((factor * high + offset) // divisor)
    return np.stack([scale, factor, offset, divisor, shift])[:, np.argsort(divisor, kind="stable")]


def _sizes(rules: Array, sizes: Array) -> Array:
    """What each rule gives, as a row, for each of these input sizes."""
    scale, factor, offset, divisor, shift, least = rules[:, :, np.newaxis]
    return np.maximum(least, scale * ((factor * sizes + offset) // divisor) + shift)


def _agreeing(rules: Array, seen: Mapping[int, int]) -> Array:
    for size, result in seen.items():
        rules = rules[:, _sizes(rules, np.array([size]))[:, 0] == result]
    return rules


def _most_disputed(rules: Array, sizes: Array) -> int | None:
    """The size at which the fewest of these rules agree, or None if all agree everywhere."""
    if not rules.size or not sizes.size:
        return None
    compared = np.linspace(0, rules.shape[1] - 1, _RULES_COMPARED, dtype=int)
    results = np.sort(_sizes(rules[:, np.unique(compared)], sizes), axis=0)
    agreeing = (results == results[len(results) // 2]).sum(axis=0)
    if agreeing.min() == len(results):
        return None
    return int(sizes[np.flatnonzero(agreeing == agreeing.min())[-1]])
