"""What the planner's estimates of a generator's graphs mean for a text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ipu_bridge.base.checks import whole
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import STEP
from ipu_bridge.generation.encoder import ENCODE
from ipu_bridge.planner.report import Report, text
from ipu_bridge.planner.targets import TARGETS

_USUAL_PROMPT_LENGTH = 32
_FIGURES = (
    "fits", "num_ipus", "batch_size", "max_length", "prompt_length", "tokens_per_second",
    "tokens_per_second_per_row", "time_to_first_token_s", "prompt_steps", "reload_s", "cache_bytes",
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class GenerationReport:
    """Estimates of a generator's speed and memory, which print as a summary.

    `step` and `encoder` are the planner's reports on the two graphs.
    """

    step: Report
    encoder: Report | None
    batch_size: int
    max_length: int
    prompt_length: int  # the tokens that the decoder begins with
    prompt_steps: int
    cache_bytes: int  # for all rows, with what the encoder gave them

    @property
    def fits(self) -> bool:
        return all(report.fits for report in self._graphs)

    @property
    def num_ipus(self) -> int:
        return max(report.num_ipus for report in self._graphs)

    @property
    def tokens_per_second_per_row(self) -> float:
        return 1 / self.step.latency_s

    @property
    def tokens_per_second(self) -> float:
        """With every row in use."""
        return self.batch_size * self.tokens_per_second_per_row

    @property
    def reload_s(self) -> float:
        """Changing to the encoder's graph and back, at the full rate of the host's link.

        Each graph's code and weights go in, and the cache comes out and goes back. It is a lower
        bound, which no measurement has checked.
        """
        if self.encoder is None:
            return 0.0
        ipus = (ipu for report in self._graphs for ipu in report.ipus)
        moved = sum(ipu.weight_bytes + ipu.code_bytes for ipu in ipus) + 2 * self.cache_bytes
        return moved / TARGETS[self.step.target].host_bytes_per_second

    @property
    def time_to_first_token_s(self) -> float:
        """For one text, on a generator that is loaded and idle."""
        encoding_s = self.encoder.latency_s if self.encoder else 0.0
        return encoding_s + self.reload_s + self.prompt_steps * self.step.latency_s

    def to_json(self) -> dict[str, Any]:
        return {
            "estimate": True,
            **{name: getattr(self, name) for name in _FIGURES},
            "step": self.step.to_json(),
            "encoder": self.encoder.to_json() if self.encoder else None,
        }

    def __repr__(self) -> str:
        rows = [
            ["Tokens per second, each row", f"{self.tokens_per_second_per_row:,.1f}"],
            [f"Tokens per second, batch of {self.batch_size:,}", f"{self.tokens_per_second:,.1f}"],
            [
                f"Time to the first token, prompt of {self.prompt_length:,}",
                _in_ms(self.time_to_first_token_s),
            ],
        ]
        if self.encoder:
            rows.append(["  Encoder in it", _in_ms(self.encoder.latency_s)])
            rows.append(["  Reloading in it, at least", _in_ms(self.reload_s)])
        cache = f"Cache, {self.batch_size:,} x {self.max_length:,} tokens"
        sections = [
            "Estimates for generating, without the host's time to choose each token:",
            text.table([*rows, [cache, text.in_bytes(self.cache_bytes)]]),
            f"One step of the decoder. {self.step!r}",
        ]
        if self.encoder:
            sections.append(f"The encoder. {self.encoder!r}")
        return "\n\n".join(sections)

    @property
    def _graphs(self) -> list[Report]:
        return [self.step, self.encoder] if self.encoder else [self.step]


def estimate(compiled: CompiledGenerator, prompt_length: int | None = None) -> GenerationReport:
    """By default a prompt has 32 tokens, or as many as fit. After an encoder it has one."""
    entries, sizes = compiled.executable.entries, compiled.sizes
    (step,) = entries[STEP].variants
    (segment,) = step.device_segments
    encoder = entries[ENCODE].variants[0].report if ENCODE in entries else None
    longest = max(sizes.max_length - 1, 1)
    if prompt_length is None:
        prompt_length = 1 if encoder else min(_USUAL_PROMPT_LENGTH, longest)
    prompt_length = whole("prompt_length", prompt_length, 1, longest)
    cache = (value for value, _ in segment.carried.values())
    return GenerationReport(
        step=step.report,
        encoder=encoder,
        batch_size=sizes.rows,
        max_length=sizes.max_length,
        prompt_length=prompt_length,
        prompt_steps=math.ceil(prompt_length / sizes.chunk_size),
        cache_bytes=sum(math.prod(dims(value)) * dtype(value).itemsize for value in cache),
    )


def _in_ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms"
