"""A compiled generator on its device, as `Generator` and other packages of ours drive it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.errors import DeviceError, InputError
from ipu_bridge.generation.batch import Blank, RunningBatch, Text
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import Decoder
from ipu_bridge.generation.encoder import ENCODE, fitted_inputs
from ipu_bridge.generation.prompts import Prompt, decoder_prompts, encoder_decoder_prompts
from ipu_bridge.generation.sampling import Sampler
from ipu_bridge.generation.settings import Settings, settings_for
from ipu_bridge.generation.speech import SpeechSettings, speech_prompts, speech_settings
from ipu_bridge.runtime.devices import Device

DEFAULT_NEW_TOKENS = 20  # as in transformers


class Engine:
    """Makes texts from prompts and settings, and lends the cache's rows to one user at a time.

    `settings`, `prompts` and `text` do all the checking. They need no turn, so any thread may
    call them.
    """

    def __init__(self, compiled: CompiledGenerator, device: Device) -> None:
        self.compiled, self.device = compiled, device
        self._decoder: Decoder | None = self._open_decoder()
        self._lock = threading.RLock()
        self._is_running = self._is_closed = False
        in_forked_child(self, Engine._after_fork)

    def settings(self, arguments: Mapping[str, Any], generation_config: Any = None) -> Settings:
        own, vocabulary_size = self.compiled.generation_config, self.compiled.vocabulary_size
        read = speech_settings if self.compiled.reads_features else settings_for
        return read(arguments, own, vocabulary_size, generation_config)

    def prompts(self, tensors: Mapping[str, Any], settings: Settings) -> list[Prompt]:
        if isinstance(settings, SpeechSettings):
            return speech_prompts(tensors, settings, self.compiled.vocabulary_size)
        read = encoder_decoder_prompts if self.compiled.has_encoder else decoder_prompts
        return read(tensors, settings, self.compiled.vocabulary_size)

    def text(self, prompt: Prompt, settings: Settings, seed: Sequence[int]) -> Text:
        """A text to admit to a batch. `seed` is any number of whole numbers, none negative."""
        tokens, new_tokens = list(prompt.tokens), self._new_tokens(prompt, settings)
        vocabulary_size = self.compiled.vocabulary_size
        sampler = Sampler(settings, tokens, prompt.padding, new_tokens, seed, vocabulary_size)
        inputs = prompt.encoder_inputs
        if encoder := self.compiled.executable.entries.get(ENCODE):
            inputs = fitted_inputs(encoder.variants[0], inputs)
        return Text(
            tokens, sampler, inputs, Blank(1, prompt.languages) if prompt.languages else None
        )

    @contextlib.contextmanager
    def turn(self) -> Iterator[RunningBatch]:
        """Wait for the rows, and have them all. What an earlier turn left in them is forgotten."""
        with self._lock:
            self._refuse_if_running()
            if self._is_closed:
                raise DeviceError("The generator is closed.")
            self._decoder = self._decoder or self._open_decoder()
            try:
                self._is_running = True
                yield RunningBatch(self._decoder)
            finally:
                self._is_running = False

    def close(self) -> None:
        """Waits for the turn that is running."""
        with self._lock:
            self._refuse_if_running()
            decoder, self._decoder, self._is_closed = self._decoder, None, True
            if decoder:
                decoder.close()

    def _open_decoder(self) -> Decoder:
        return Decoder(self.compiled.executable, self.compiled.sizes, self.device)

    def _refuse_if_running(self) -> None:
        """Only the thread whose turn it is gets the lock twice, as from a streamer."""
        if self._is_running:
            raise DeviceError(
                "A generator cannot be called or closed from within its own generate. "
                "To stop generating, raise an exception in the streamer."
            )

    def _after_fork(self) -> None:
        """The loaded graphs have lost their threads, so a child loads its own."""
        self._lock, self._is_running, self._decoder = threading.RLock(), False, None

    def _new_tokens(self, prompt: Prompt, settings: Settings) -> int:
        """The most that this prompt gets. A limit that the cache cannot hold is refused."""
        held, length = self.compiled.sizes.max_length, len(prompt.tokens)
        if (room := held - length) < 1:
            raise InputError(
                f"A prompt has {length:,} tokens, which leaves no room in the generator's "
                f"max_length of {held:,}. Shorten it, or make a Generator with a larger max_length."
            )
        width = length + len(prompt.padding)
        if settings.max_new_tokens is not None:
            wanted, source = settings.max_new_tokens, self._described("max_new_tokens", settings)
        elif (total := settings.total_length(width)) is not None:
            wanted, source = total - width, self._described("max_length", settings)
            if wanted < 1:
                raise InputError(
                    f"The prompts have {width:,} tokens, so {source} allows no new "
                    "one. Pass max_new_tokens."
                )
        else:
            return min(DEFAULT_NEW_TOKENS, room)
        if wanted > room:
            raise InputError(
                f"With {source}, a prompt of {length:,} tokens grows to "
                f"{length + wanted:,}, past the generator's max_length of {held:,}. Pass "
                f"max_new_tokens={room} or fewer, or make a Generator with a larger max_length."
            )
        return wanted

    def _described(self, name: str, settings: Settings) -> str:
        value = getattr(settings, name)
        if value == self.compiled.generation_config.get(name):
            return f"{name}={value} of the model's generation_config"
        return f"{name}={value}"
