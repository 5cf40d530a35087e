"""Names that are unique within a graph."""

from collections import Counter


class UniqueNames:
    """Hands out each name once. A name that is asked for again gets a numbered suffix."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def __call__(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._repeats[wish] += 1
            name = f"{wish}.{self._repeats[wish]}"
        self._taken.add(name)
        return name
