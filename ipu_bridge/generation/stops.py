"""End a text at a stop string, which may span any number of tokens."""

from __future__ import annotations

from collections.abc import Sequence


class StopFilter:
    """Passes on the text before the first stop string. What may begin one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._longest = max(map(len, stops), default=0)
        self.has_stopped = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.has_stopped = "", True
            return text[: min(found)]
        starts = range(max(len(text) - self._longest, 0), len(text))
        safe = next((i for i in starts if self._may_begin_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back, when the text has ended for another reason."""
        held, self._held = self._held, ""
        return held

    def _may_begin_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
