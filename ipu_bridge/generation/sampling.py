"""Choose a text's next token from logits, as transformers' processors do, with NumPy alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.errors import InputError, StoppedOnData
from ipu_bridge.generation.decoder import CANDIDATES
from ipu_bridge.generation.settings import Settings


class Sampler:
    """The `Chooser` of one text. It reads the text's own list of tokens, which its batch extends.

    Choosing changes nothing here: the draw depends on the seed and the position alone. So a step
    can be repeated, and a text does not depend on the others in its batch.
    """

    def __init__(
        self,
        settings: Settings,
        tokens: list[int],
        padding: Sequence[int],
        max_new_tokens: int,
        seed: Sequence[int],
        vocabulary_size: int,
    ) -> None:
        """transformers counts the `padding` before a prompt, in lengths and in n-grams."""
        self._settings, self._tokens, self._padding = settings, tokens, list(padding)
        self._seed, self._vocabulary_size = seed, vocabulary_size
        self._prompt_length = self._length
        self._max_length = self._prompt_length + max_new_tokens
        self._min_length = settings.min_length
        if settings.min_new_tokens is not None:
            self._min_length = self._prompt_length + settings.min_new_tokens
        begins_forced = self._prompt_length == 1 and settings.forced_bos_token_id is not None
        self._first_free_position = self._prompt_length + begins_forced
        self.needs_all_logits = (
            settings.do_sample
            and vocabulary_size > CANDIDATES
            and not 0 < settings.top_k < CANDIDATES
            and not self._min_p_can_decide
        )

    def from_candidates(self, logits: Array, tokens: Array) -> int | None:
        order = np.argsort(tokens)  # ties and draws go by token, as among all the logits
        logits, tokens = logits[order].astype(F32), tokens[order]
        require_numbers(logits)
        if self._forced():
            return self._forced_token()
        scores = self._scores(logits, tokens)
        outside = self._best_score_outside(logits.min(), tokens)
        if outside > -np.inf and outside >= self._lowest_score_that_matters(scores):
            return None
        return self._pick(scores, tokens)

    def from_logits(self, logits: Array) -> int:
        require_numbers(logits)
        if self._forced():
            return self._forced_token()
        tokens = np.arange(len(logits))
        return self._pick(self._scores(logits.astype(F32), tokens), tokens)

    def finish_reason(self) -> str | None:
        if self._tokens[-1] in self._settings.eos_token_id:
            return "stop"
        return "length" if self._length >= self._max_length else None

    @property
    def _length(self) -> int:
        return len(self._padding) + len(self._tokens)

    @property
    def _min_p_can_decide(self) -> bool:
        """top_p comes first, and depends on every token's probability."""
        return self._settings.min_p > 0 and self._settings.top_p == 1

    def _forced(self) -> tuple[int, ...]:
        settings = self._settings
        if settings.forced_eos_token_id and self._length == self._max_length - 1:
            return settings.forced_eos_token_id
        if settings.forced_bos_token_id is not None and self._length == 1:
            return (settings.forced_bos_token_id,)
        return ()

    def _forced_token(self) -> int:
        tokens = np.unique(self._forced())
        return self._pick(np.where(np.isin(tokens, self._suppressed()), -np.inf, 0.0), tokens)

    def _suppressed(self) -> list[int]:
        """The tokens that cannot come even if forced."""
        is_first = self._length == self._first_free_position
        at_first = self._settings.begin_suppress_tokens if is_first else ()
        return [*self._settings.suppress_tokens, *at_first]

    def _banned(self) -> list[int]:
        settings, text = self._settings, self._padding + self._tokens
        banned = self._suppressed()
        if len(text) < self._min_length:
            banned += settings.eos_token_id
        for *beginning, last in settings.bad_words_ids:
            if not beginning and last in settings.eos_token_id:
                continue
            if not beginning or text[-len(beginning) :] == beginning:
                banned.append(last)
        if 0 < (size := settings.no_repeat_ngram_size) <= len(text):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
            banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
        return banned

    def _scores(self, logits: Array, tokens: Array) -> Array:
        """The logits after penalties, bans and the temperature."""
        if self._settings.repetition_penalty != 1:
            is_repeated = np.isin(tokens, self._tokens)
            logits = np.where(is_repeated, self._penalized(logits), logits)
        if banned := self._banned():
            logits = np.where(np.isin(tokens, banned), np.float32(-np.inf), logits)
        return self._tempered(logits)

    def _penalized(self, logits: Array) -> Array:
        penalty = np.float32(self._settings.repetition_penalty)
        with np.errstate(over="ignore"):
            return np.where(logits < 0, logits * penalty, logits / penalty)

    def _tempered(self, logits: Array) -> Array:
        """In float64, where no usable temperature overflows a score or makes two equal."""
        temperature = self._settings.temperature if self._settings.do_sample else 1.0
        return np.asarray(logits, np.float64) / max(temperature, np.finfo(F32).tiny.item())

    def _best_score_outside(self, lowest_logit: Array, candidates: Array) -> float:
        """The highest score that a token can have which is not a candidate."""
        if len(candidates) == self._vocabulary_size:
            return -np.inf
        if self._settings.repetition_penalty < 1:  # which favours repeating
            repeated = set(self._tokens)
            if repeated.difference(candidates.tolist(), self._banned()):
                lowest_logit = self._penalized(lowest_logit)
        return float(self._tempered(lowest_logit))

    def _lowest_score_that_matters(self, scores: Array) -> float:
        if not self._settings.do_sample:
            return float(scores.max())
        lowest = _kth_highest(scores, self._settings.top_k)
        return max(lowest, self._min_p_score(scores)) if self._min_p_can_decide else lowest

    def _min_p_score(self, scores: Array) -> float:
        return float(scores.max() + np.log(self._settings.min_p))

    def _pick(self, scores: Array, tokens: Array) -> int:
        if scores.max() == -np.inf:
            raise InputError(
                f"No token can follow the first {self._length}: the settings forbid them all. "
                "Suppress fewer, or allow more repeating."
            )
        if not self._settings.do_sample or scores.max() == np.inf:
            return int(tokens[scores.argmax()])
        kept = self._kept(scores)
        cumulative = np.cumsum(np.exp(scores[kept] - scores.max()))
        return int(
            tokens[kept[np.searchsorted(cumulative, self._draw() * cumulative[-1], "right")]]
        )

    def _kept(self, scores: Array) -> Array:
        """The places of the scores that top_k, then top_p and then min_p leave."""
        settings = self._settings
        kept = np.flatnonzero((scores >= _kth_highest(scores, settings.top_k)) & (scores > -np.inf))
        if settings.top_p < 1:
            kept = kept[_in_nucleus(scores[kept], settings.top_p)]
        if settings.min_p > 0:
            kept = kept[scores[kept] >= self._min_p_score(scores)]
        return kept

    def _draw(self) -> float:
        return np.random.default_rng([*self._seed, self._length - self._prompt_length]).random()


def require_numbers(logits: Array) -> None:
    if not logits.max() < np.inf:  # NaN fails this too
        raise StoppedOnData(
            "The model's logits are NaN or infinite, so no token can be chosen. If the precision "
            'is "fp16", a value has overflowed: use keep_fp32, or precision="fp32".'
        )


def _kth_highest(scores: Array, k: int) -> float:
    return float(np.partition(scores, -k)[-k]) if 0 < k <= len(scores) else -np.inf


def _in_nucleus(scores: Array, top_p: float) -> Array:
    """Marks the fewest high scores whose probabilities reach top_p. Of ties, the last stay."""
    ascending = np.sort(scores)  # several times faster than an argsort of a whole vocabulary
    cumulative = np.cumsum(np.exp(ascending - ascending[-1]))
    dropped = np.searchsorted(cumulative[:-1], (1 - top_p) * cumulative[-1], "right")
    lowest = ascending[dropped]
    is_kept: Array = scores >= lowest
    is_kept[np.flatnonzero(scores == lowest)[: dropped - np.searchsorted(ascending, lowest)]] = (
        False
    )
    return is_kept
