"""`Generator`: transformers' `generate`, with the model and its cache on the device."""

from __future__ import annotations

import functools
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NoReturn

import numpy as np

from ipu_bridge.api.compiling import loading_options, with_overrides
from ipu_bridge.base.checks import count, one_of, whole
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath
from ipu_bridge.base.options import DEFAULT_TIMEOUT, options_for, with_option_keywords
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.errors import InputError, NotCopyable, OptionError, reporting_host_faults
from ipu_bridge.generation import archive
from ipu_bridge.generation.batch import RunningBatch, Text
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import Sizes
from ipu_bridge.generation.engine import Engine
from ipu_bridge.generation.prompts import TENSOR_NAMES
from ipu_bridge.generation.report import GenerationReport, estimate
from ipu_bridge.generation.settings import Settings
from ipu_bridge.generation.speech import SpeechSettings, transcripts
from ipu_bridge.generation.tokenizer import Tokenizer
from ipu_bridge.runtime import devices

DEFAULT_MAX_LENGTH = 512
DEFAULT_CHUNK_SIZE = 4
# The generator decides these for itself, or they need whole batches or example inputs.
_OPTIONS_NOT_TAKEN = (
    *("batch_size", "batches_per_step", "replicas", "pipelining", "buckets", "pad_values"),
    *("state", "outputs", "host_fallback", "tolerance", "optimize"),
)


class Generator:
    """A model of transformers, compiled to generate text. It holds its device until `close`."""

    @with_option_keywords(without=_OPTIONS_NOT_TAKEN)
    @reporting_host_faults
    def __init__(
        self,
        model: Any,
        max_length: int | None = None,
        batch_size: int = 1,
        *,
        chunk_size: int | None = None,
        tokenizer: Any = None,
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        cache_dir: StrPath | None = None,
        **options: Any,
    ) -> None:
        """Compile the model. The precision is "fp32" or "fp16".

        Args:
            model: a model of transformers, its folder, or its name on the Hub.
            max_length: the most tokens of one text, its prompt included. By default it is 512, or
                the model's positions if it has fewer.
            batch_size: the texts that are generated at once. A call may bring any number.
            chunk_size: the tokens that a step takes for each row. A larger one reads a prompt
                sooner, and makes each new token slower.
            tokenizer: the tokenizer to keep with the generator; by default the model's own.
            device: "auto", "ipu", "ipu_model" or "simulator"; or "offline", which only compiles.
            timeout: seconds to wait for IPUs that are busy.
            cache_dir: where Poplar keeps what it compiled, for the next run.
        """
        checked = options_for(Generator.__init__, options)
        one_of("A generator's precision", checked.precision, ("fp32", "fp16"))
        sizes = _sizes(
            batch_size, chunk_size, DEFAULT_MAX_LENGTH if max_length is None else max_length
        )
        chosen = devices.choose(device, timeout, cache_dir)

        # Imported late, because a saved generator runs without torch.
        from ipu_bridge.frontends.transformers.pretrained import open_pretrained

        model, tokenizer_files = open_pretrained(model, tokenizer)

        from ipu_bridge.frontends.transformers.working_copy import position_limit
        from ipu_bridge.generation.building import build_generator

        if max_length is None and (limit := position_limit(model)):
            sizes = _sizes(batch_size, chunk_size, min(DEFAULT_MAX_LENGTH, limit.positions))
        self._open(build_generator(model, sizes, checked, tokenizer_files), chosen)

    @classmethod
    @reporting_host_faults
    def load(
        cls,
        path: StrPath,
        *,
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        cache_dir: StrPath | None = None,
        popart_options: Mapping[str, Any] | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> Generator:
        """Open a file that `save` wrote, without torch. The arguments are `ipu_bridge.load`'s."""
        given = loading_options(popart_options, engine_options)
        chosen = devices.choose(device, timeout, cache_dir)
        compiled = archive.load(path)
        executable = with_overrides(compiled.executable, given)
        return cls._from_compiled(replace(compiled, executable=executable), chosen)

    @classmethod
    def _from_compiled(cls, compiled: CompiledGenerator, device: devices.Device) -> Generator:
        generator = cls.__new__(cls)
        generator._open(compiled, device)
        return generator

    def _open(self, compiled: CompiledGenerator, device: devices.Device) -> None:
        self._engine = Engine(compiled, device)
        device.announce()

    @property
    def device(self) -> devices.Device:
        return self._engine.device

    @property
    def max_length(self) -> int:
        return self._engine.compiled.sizes.max_length

    @property
    def batch_size(self) -> int:
        return self._engine.compiled.sizes.rows

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which needs neither torch nor transformers."""
        compiled = self._engine.compiled
        return Tokenizer(compiled.tokenizer_files, pads_on_left=not compiled.has_encoder)

    @reporting_host_faults
    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *,
        streamer: Any = None,
        seed: int | None = None,
        **arguments: Any,
    ) -> Any:
        """Continue each prompt, as transformers' `generate` does. Calls take turns.

        Returns a row of int64 tokens for each prompt: the prompt (for a model with an encoder,
        the decoder's), the new tokens, and padding. A speech model's rows have neither the prompt
        nor the token that ends a text. It is a torch tensor if the input is.

        Args:
            inputs: `input_ids`, or the `input_features` of a speech model.
            generation_config: settings that come before the model's own.
            streamer: its `put` gets the prompts and then each column of new tokens. Its `end` is
                called after the last, but not after an error.
            seed: makes sampling repeatable. By default it is drawn from torch, if that is imported.
            arguments: a tokenizer's or processor's outputs, and settings by transformers' names.
                A speech model also takes `language`, which it otherwise detects, and `task`.
        """
        tensors = _take_tensors(inputs, arguments)
        settings = self._engine.settings(arguments, generation_config)
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise OptionError(f"streamer must have put and end; got {type(streamer).__name__}.")
        prompts = self._engine.prompts(tensors, settings)
        seed = _seed(seed, settings)
        texts = [self._engine.text(p, settings, (seed, row)) for row, p in enumerate(prompts)]
        as_given = from_numpy_like(tensors.get("input_ids", tensors.get("input_features")))
        begun = list(zip(prompts, texts, strict=True))
        parts = []
        with self._engine.turn() as batch:
            columns = _columns(batch, texts, settings.padding_token)
            # A language is detected on the way to the first token, and belongs to the prompt.
            first = list(islice(columns, 1 if any(text.blank for text in texts) else 0))
            rows = [prompt.padding + text.tokens[: len(prompt.tokens)] for prompt, text in begun]
            for part in chain([np.array(rows, np.int64)], first, columns):
                parts.append(part)
                if streamer is not None:
                    streamer.put(as_given(part.copy()))
        if streamer is not None:
            streamer.end()
        if isinstance(settings, SpeechSettings):
            new_tokens = [text.tokens[len(prompt.tokens) :] for prompt, text in begun]
            return as_given(transcripts(new_tokens, settings))
        return as_given(np.column_stack(parts))

    def report(self, prompt_length: int | None = None) -> GenerationReport:
        """Estimates of speed and memory on the target. The decoder's prompt has this length."""
        return estimate(self._engine.compiled, prompt_length)

    @reporting_host_faults
    def save(self, path: StrPath) -> None:
        """Write an `.ipub` file, with the tokenizer and with nothing of any text."""
        archive.save(self._engine.compiled, path)

    def close(self) -> None:
        """Release the IPUs and the loaded graphs, once a running `generate` has ended."""
        self._engine.close()

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = f"max_length={self.max_length}, batch_size={self.batch_size}"
        return f"<ipu_bridge.Generator on {self.device.kind}: {sizes}>"

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            "A Generator cannot be pickled or copied, since it holds a device. Write it with "
            "save(), and open that file with Generator.load."
        )


def _sizes(batch_size: Any, chunk_size: Any, max_length: Any) -> Sizes:
    max_length = whole("max_length", max_length, 2, 2**20)
    if chunk_size is None:
        chunk_size = min(DEFAULT_CHUNK_SIZE, max_length)
    rows = count("batch_size", batch_size, 2**12)
    return Sizes(rows, count("chunk_size", chunk_size, max_length), max_length)


def _take_tensors(inputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the tensors from the arguments, and give `inputs` its name."""
    named = {name: arguments.pop(name, None) for name in TENSOR_NAMES}
    tensors = {name: tensor for name, tensor in named.items() if tensor is not None}
    if inputs is not None:
        for name in tensors.keys() & {"input_ids", "input_features"}:
            raise InputError(f"generate got both inputs and {name}. Pass one of them.")
        tensors["input_features" if getattr(inputs, "ndim", 2) == 3 else "input_ids"] = inputs
    return tensors


def _seed(given: Any, settings: Settings) -> int:
    if given is not None:
        return whole("seed", given, 0, 2**64 - 1)
    if settings.do_sample and (torch := sys.modules.get("torch")):
        return int(torch.randint(2**62, ()))  # so that torch.manual_seed repeats a text
    return secrets.randbits(64)


def _columns(batch: RunningBatch, texts: Sequence[Text], padding: int | None) -> Iterator[Array]:
    """The next token of every text, as soon as all have it. A finished text gets padding."""
    waiting = deque(texts)
    new_tokens: dict[Text, deque[int]] = {text: deque() for text in texts}
    while waiting or not batch.is_empty:
        if admitted := [waiting.popleft() for _ in range(min(batch.free_rows, len(waiting)))]:
            batch.admit(admitted)
        for text in batch.advance():
            new_tokens[text].append(text.tokens[-1])
        while (
            not waiting
            and all(new or text.finish_reason for text, new in new_tokens.items())
            and any(new_tokens.values())
        ):
            yield np.array(
                [new.popleft() if new else padding for new in new_tokens.values()], np.int64
            )
