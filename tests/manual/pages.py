"""The code blocks of a Markdown page, with the marks that docs/architecture.md describes."""

import re
import textwrap
from dataclasses import dataclass

DOWNLOAD, NOT_RUN = "needs a download", "not run"
_BLOCK = re.compile(
    rf"(?:<!-- (?P<mark>{DOWNLOAD}|{NOT_RUN}): \w(?:(?!-->).)*-->\s*?)?"
    r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)
_OTHER_SPELLINGS = {"bash", "console", "py", "pycon", "python3", "shell"}


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int
    mark: str | None = None


def blocks(text):
    found = []
    for match in _BLOCK.finditer(text):
        language, line = match["language"], text.count("\n", 0, match.start("code")) + 1
        assert language not in _OTHER_SPELLINGS, f"line {line}: write python or sh, not {language}"
        if language in ("python", "sh"):
            found.append(Block(language, textwrap.dedent(match["code"]), line, match["mark"]))
    return found


def links(text):
    """The targets of the links that stay inside the repository."""
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", _BLOCK.sub("", text)))


def anchors(text):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
