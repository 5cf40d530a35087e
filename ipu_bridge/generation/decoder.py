"""A compiled decoder on its device: chunks of tokens in, scores for the next token out."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dims, operands
from ipu_bridge.executable.executable import Executable, Variant
from ipu_bridge.executable.exposing import with_more_outputs
from ipu_bridge.generation.encoder import ENCODE, Encoder
from ipu_bridge.generation.single_tokens import load_step
from ipu_bridge.interface.rows import Step
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.runner import open_session

STEP = "step"  # the entry of a generator's executable
CANDIDATES = 64  # more than transformers' default top_k of 50, and half a kilobyte for each row


class Sizes(NamedTuple):
    rows: int
    chunk_size: int  # the tokens that a step takes for each row
    max_length: int


class Chunks(NamedTuple):
    """The inputs of a step, as int32."""

    tokens: Array  # [rows, chunk_size]
    starts: Array  # the position of each row's first token
    lasts: Array  # where in its chunk each row has the token whose successor is scored


class Candidates(NamedTuple):
    """Each row's highest logits, in any order, and their tokens."""

    logits: Array
    tokens: Array


class Decoder:
    """Owns the session that holds the cache. Steps must take turns.

    A step writes the same positions whenever it is given the same chunks, so it can be repeated.
    """

    def __init__(self, executable: Executable, sizes: Sizes, device: Device) -> None:
        device.check_target(executable.options["target"])
        self.executable, self.sizes, self.device = executable, sizes, device
        (self.variant,) = executable.entries[STEP].variants
        self._session = open_session(device, executable.options)
        self._session.write(executable.variables)
        self._reducing = load_step(self._session, self.variant, device)
        self._whole: Step | None = None
        self.encoder: Encoder | None = None
        if entry := executable.entries.get(ENCODE):
            self.encoder = Encoder(self._session, entry.variants[0], self.variant)

    def candidates(self, chunks: Chunks) -> Candidates:
        return Candidates(*self._reducing(list(map(IArray, chunks))))

    def logits(self, chunks: Chunks) -> Array:
        """All the logits. PopART fixes what a graph returns, so an IPU loads another for this."""
        if self._whole is None:
            self._whole = load_step(self._session, _unreduced(self.variant), self.device)
        return self._whole(list(map(IArray, chunks)))[-1]

    def reset(self) -> None:
        """Give the device an empty cache, in place of one that went with a fault."""
        self._session.write(self.executable.variables)

    def close(self) -> None:
        self._session.close()


def _unreduced(variant: Variant) -> Variant:
    """The same graph, which returns the logits after the candidates."""
    (segment,) = variant.device_segments
    ranking = next(n for n in reversed(segment.model.graph) if n.op_type in ("TopK", "Sort"))
    logits = operands(ranking)[0]
    exposed = with_more_outputs(segment, {logits: TensorSpec("logits", dims(logits), F32)})
    return replace(variant, segments=(exposed,))
