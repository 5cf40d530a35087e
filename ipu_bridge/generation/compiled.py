"""What building a generator gives, and what its file holds. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipu_bridge.executable.executable import Executable
from ipu_bridge.generation.decoder import Sizes


@dataclass(frozen=True)
class CompiledGenerator:
    executable: Executable
    sizes: Sizes
    vocabulary_size: int
    generation_config: Mapping[str, Any]  # the model's own, as its JSON file has it
    tokenizer_files: Mapping[str, bytes]  # by file name; empty if the model came without any

    @property
    def has_encoder(self) -> bool:
        return len(self.executable.entries) > 1

    @property
    def reads_features(self) -> bool:
        """Whether the encoder takes a spectrogram, and not tokens."""
        inputs = (x for entry in self.executable.entries.values() for x in entry.signature.inputs)
        return any(spec.name == "input_features" for spec in inputs)
