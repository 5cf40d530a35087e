"""Compile a model of transformers for generating. Only this needs torch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ipu_bridge.base.options import Options
from ipu_bridge.compiler.building import build
from ipu_bridge.compiler.request import make_request
from ipu_bridge.dialect.values import source_origins
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import MAIN, Executable
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.source import Source
from ipu_bridge.frontends.transformers.checking import checked_step
from ipu_bridge.frontends.transformers.encoder import (
    EncoderPass,
    checked_attending_step,
    language_codes,
)
from ipu_bridge.frontends.transformers.working_copy import working_copy
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import CANDIDATES, STEP, Candidates, Sizes
from ipu_bridge.generation.encoder import ENCODE, encoded_variable
from ipu_bridge.generation.speech import LANGUAGE_CODES, POSITIONS


def build_generator(
    model: Any, sizes: Sizes, options: Options, tokenizer_files: Mapping[str, bytes]
) -> CompiledGenerator:
    model = working_copy(model, sizes.max_length)
    builder = build_encoder_decoder if model.config.is_encoder_decoder else build_decoder
    executable = builder(model, sizes, options)
    vocabulary_size = model.get_output_embeddings().weight.shape[0]
    generation_config = _generation_config(model)
    return CompiledGenerator(executable, sizes, vocabulary_size, generation_config, tokenizer_files)


def _generation_config(model: Any) -> dict[str, Any]:
    """With what transformers' `generate` finds elsewhere for a speech model."""
    config: dict[str, Any] = json.loads(model.generation_config.to_json_string())
    if model.main_input_name == "input_features":
        config |= {LANGUAGE_CODES: language_codes(), POSITIONS: model.config.max_target_positions}
        if config.get("forced_decoder_ids") is None:
            config["forced_decoder_ids"] = getattr(model.config, "forced_decoder_ids", None)
    return config


def build_decoder(model: Any, sizes: Sizes, options: Options) -> Executable:
    module, examples = checked_step(
        model, sizes.max_length, sizes.rows, sizes.chunk_size, CANDIDATES
    )
    state = [f"cache.{index}" for index in range(len(examples["cache"]))]
    source = open_source(module, examples, None, ())
    return _compiled(STEP, source, state, options, ConstantPool())


def build_encoder_decoder(model: Any, sizes: Sizes, options: Options) -> Executable:
    encoder, pool = EncoderPass(model, sizes.max_length), ConstantPool()
    module, examples = checked_attending_step(
        encoder, sizes.max_length, sizes.rows, sizes.chunk_size, CANDIDATES
    )
    state = [f"cache.{index}" for index in range(len(examples["cache"]))]
    state += map(encoded_variable, range(len(examples["encoded"])))
    sources = [
        open_source(module, examples, None, ()),
        open_source(encoder, encoder.examples(), None, ()),
    ]
    for_step, for_encoder = _options_for_each(sources, options)
    step = _compiled(STEP, sources[0], state, for_step, pool)
    encoding = _compiled(ENCODE, sources[1], [], for_encoder, pool)
    recorded = {**step.options, "keep_fp32": options.keep_fp32}
    return replace(step, entries={**step.entries, **encoding.entries}, options=recorded)


def _options_for_each(sources: Sequence[Source], options: Options) -> list[Options]:
    """A graph refuses a name in keep_fp32 that it lacks, so none gets those of another."""
    kept = set(options.keep_fp32)
    found = [
        kept.intersection(
            part for node in source.graph({}).graph for o in source_origins(node) for part in o
        )
        for source in sources
    ]
    elsewhere = kept.difference(*found)  # the dialect's operator types, and mistakes
    return [replace(options, keep_fp32=tuple(sorted(own | elsewhere))) for own in found]


def _compiled(
    entry: str, source: Source, state: Sequence[str], options: Options, pool: ConstantPool
) -> Executable:
    """The results that follow a step's candidates feed the inputs in `state`."""
    feeding = {name: index for index, name in enumerate(state, len(Candidates._fields))}
    request = make_request(source, replace(options, state=feeding, host_fallback=False))
    built = build(source, request, request.batching.required_shapes(), pool)
    return replace(built, entries={entry: built.entries[MAIN]})
