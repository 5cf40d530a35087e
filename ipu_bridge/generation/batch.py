"""The rows that generate together. Each has its own position, so they come and go freely."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ipu_bridge.base.dtypes import I32, Array
from ipu_bridge.errors import DeviceError, Error, StoppedOnData
from ipu_bridge.generation.decoder import Chunks, Decoder
from ipu_bridge.generation.sampling import require_numbers


class Chooser(Protocol):
    """How one text picks its next token, and when it ends."""

    needs_all_logits: bool  # known beforehand, as for sampling without a top_k

    def from_candidates(self, logits: Array, tokens: Array) -> int | None:
        """The token, or None if one outside these highest logits could have been chosen."""

    def from_logits(self, logits: Array) -> int: ...

    def finish_reason(self) -> str | None:
        """After a token was chosen: "stop", "length", or None if the text goes on."""


@dataclass(frozen=True)
class Blank:
    """A token of a prompt that the model has yet to choose, as Whisper does the language."""

    position: int
    allowed: Sequence[int]

    def from_candidates(self, logits: Array, tokens: Array) -> int | None:
        is_allowed = np.isin(tokens, self.allowed) & (logits > logits.min())
        return _best(logits[is_allowed], tokens[is_allowed]) if is_allowed.any() else None

    def from_logits(self, logits: Array) -> int:
        tokens = np.array(self.allowed)
        return _best(logits[tokens], tokens)


def _best(logits: Array, tokens: Array) -> int:
    require_numbers(logits)
    return int(tokens[logits == logits.max()].min())


@dataclass(eq=False)
class Text:
    """A prompt and what has been generated after it."""

    tokens: list[int]  # without padding
    chooser: Chooser
    encoder_inputs: Mapping[str, Array] = field(default_factory=dict)  # of one row
    blank: Blank | None = None
    cached: int = 0  # how many of the tokens the device has seen
    finish_reason: str | None = None
    has_failed: bool = False  # no token could be chosen for it

    @property
    def known(self) -> int:
        """How many of the tokens the device can be given."""
        return self.blank.position if self.blank else len(self.tokens)

    @property
    def next_chooser(self) -> Chooser | Blank:
        return self.blank or self.chooser


class RunningBatch:
    """Gives each text a row of the decoder's cache for as long as it runs.

    A row is not cleared for a new text. Each position is written before the mask shows it.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._rows: list[Text | None] = [None] * decoder.sizes.rows
        # Each change of graph reloads an IPU, so the texts that have needed all logits keep them.
        self._needing_all: set[Text] = set()

    @property
    def free_rows(self) -> int:
        return self._rows.count(None)

    @property
    def is_empty(self) -> bool:
        return self.free_rows == len(self._rows)

    def admit(self, texts: Sequence[Text]) -> None:
        """There must be a free row for each."""
        for text in texts:
            self._rows[self._rows.index(None)] = text
            if text.chooser.needs_all_logits:
                self._needing_all.add(text)

    def release(self, text: Text) -> None:
        self._rows[self._rows.index(text)] = None
        self._needing_all.discard(text)

    def advance(self) -> list[Text]:
        """Run one step, and return the texts that got a token. Finished ones leave their rows.

        After an error, no text has grown. If one `has_failed`, the others can go on without it.
        """
        try:
            self._encode_new_texts()
            return self._step()
        except StoppedOnData:  # the device is fine
            raise
        except DeviceError:
            # The cache may be lost. Texts that go on give the device their tokens again.
            for text in filter(None, self._rows):
                text.cached = 0
            self._decoder.reset()
            raise

    def _encode_new_texts(self) -> None:
        """All that were admitted since the last step go together, as an IPU reloads for them."""
        if encoder := self._decoder.encoder:
            rows = enumerate(self._rows)
            if new := {row: text.encoder_inputs for row, text in rows if text and not text.cached}:
                encoder.encode(new)

    def _step(self) -> list[Text]:
        chunks = self._chunks()
        running = {row: text for row, text in enumerate(self._rows) if text}
        seen = (chunks.starts + chunks.lasts + 1).tolist()
        waiting = {row: text for row, text in running.items() if seen[row] == text.known}
        grown = [text for text in waiting.values() if not text.blank]
        for row, token in self._chosen(chunks, waiting).items():
            text = waiting[row]
            if text.blank:
                text.tokens[text.blank.position], text.blank = token, None
                continue
            text.tokens.append(token)
            text.finish_reason = text.chooser.finish_reason()
            if text.finish_reason:
                self.release(text)
        for row, text in running.items():
            text.cached = seen[row]
        return grown

    def _chunks(self) -> Chunks:
        """A chunk may not pass the cache's end, so there it begins with tokens already seen."""
        rows, size, max_length = self._decoder.sizes
        chunks = Chunks(np.zeros((rows, size), I32), np.zeros(rows, I32), np.zeros(rows, I32))
        for row, text in enumerate(self._rows):
            if text:
                start = min(text.cached, max_length - size)
                own = text.tokens[start : min(start + size, text.known)]
                chunks.tokens[row, : len(own)] = own
                chunks.starts[row], chunks.lasts[row] = start, len(own) - 1
        return chunks

    def _chosen(self, chunks: Chunks, waiting: Mapping[int, Text]) -> dict[int, int]:
        """Where the candidates leave a doubt, the step is repeated for all the logits."""
        chosen = {}
        if not self._needing_all:
            logits, tokens = self._decoder.candidates(chunks)
            for row, text in waiting.items():
                with _blaming(text):
                    token = text.next_chooser.from_candidates(logits[row], tokens[row])
                if token is None:
                    self._needing_all.add(text)
                else:
                    chosen[row] = token
        if self._needing_all:
            logits = self._decoder.logits(chunks)
            for row, text in waiting.items():
                if row not in chosen:
                    with _blaming(text):
                        chosen[row] = text.next_chooser.from_logits(logits[row])
        return chosen


@contextlib.contextmanager
def _blaming(text: Text) -> Iterator[None]:
    try:
        yield
    except Error:
        text.has_failed = True
        raise
